"""From a step's logits to its requests' next tokens, which stay on the device for the step after it."""

from array import array
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import NonFiniteLogitsError
from nybble.engine.batching import Drawn, Segment
from nybble.engine.requests import Logprob, Request
from nybble.engine.sequence import Backend
from nybble.frameworks import Array
from nybble.ops.sample import sample

_FILTERS = ("temperature", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


class Draws:
    """Making one launches the sampling. The requests' tokens must be up to date, and their rows sorted by group."""

    def __init__(self, backend: Backend, requests: list[Request], logits: Array) -> None:
        self.requests = requests
        self._groups = [list(group) for _, group in groupby(requests, attrgetter("options.group"))]
        self._drawn: list[Drawn] = []
        results, start = [], 0
        with backend.sampling():
            for group in self._groups:
                tokens, _, _, *logprobs = sample(logits[start : start + len(group)], **_arguments(backend, group))
                self._drawn.append(Drawn(start, tokens))
                results += [tokens, *logprobs]
                start += len(group)
            self._fetched = backend.fetch(results)

    def for_next_step(self, requests: list[Request]) -> list[Drawn]:
        """The tokens of a decode step's rows, as far as they were drawn here, in as few runs as possible."""
        if requests == self.requests:
            return self._drawn
        groups = zip(self._groups, self._drawn, strict=True)
        places = {request: (drawn.tokens, i) for group, drawn in groups for i, request in enumerate(group)}
        runs: list[tuple[int, Array, int, int]] = []
        for row, request in enumerate(requests):
            if place := places.get(request):
                tokens, i = place
                first_row, source, start, end = runs[-1] if runs else (0, None, 0, 0)
                if source is tokens and end == i and row == first_row + end - start:
                    runs[-1] = first_row, source, start, i + 1
                else:
                    runs.append((row, tokens, i, i + 1))
        return [Drawn(row, tokens[start:end]) for row, tokens, start, end in runs]

    def deliver(self) -> None:
        """Wait for the tokens, and add each to its request."""
        results = iter(self._fetched())
        for group in self._groups:
            tokens = next(results).tolist()
            logprobs = None if group[0].options.logprobs is None else _logprobs(next(results), next(results))
            for i, (request, token) in enumerate(zip(group, tokens, strict=True)):
                if request.finished:
                    continue
                if token < 0:
                    request.fail(_no_token(request))
                    continue
                if logprobs:
                    request.logprobs.append(logprobs[i])
                add(request, token)


class Scores:
    """The log-probability of the token after each of a step's tokens, which are all of prompts.

    A mask that allows only the true next token makes `sample` report just that one's.
    """

    def __init__(self, backend: Backend, requests: list[Request], segments: list[Segment], logits: Array) -> None:
        self.requests, self._segments = requests, segments
        targets = np.concatenate([r.tokens[s.start + 1 : s.end + 1] for r, s in zip(requests, segments, strict=True)])
        mask, most = _empty_mask(backend, len(targets)), max(r.options.prompt_logprobs or 0 for r in requests)
        mask.view(np.uint32)[np.arange(len(targets)), targets // 32] = 1 << (targets % 32).astype(np.uint32)
        with backend.sampling():
            greedy = {"temperature": 0.0, "seed": 0, "positions": backend.put(np.zeros(len(targets), np.int32))}
            results = sample(logits[: len(targets)], mask=backend.put(mask), logprobs=most, **greedy)
            self._fetched = backend.fetch(results[3:])

    def for_next_step(self, requests: list[Request]) -> list[Drawn]:
        return []

    def deliver(self) -> None:
        (ids, values), first = self._fetched(), 0
        for request, segment in zip(self.requests, self._segments, strict=True):
            own = np.s_[first : first + len(segment.tokens), : 1 + (request.options.prompt_logprobs or 0)]
            first += len(segment.tokens)
            if not np.isfinite(values[own][:, 0]).all():
                request.fail(NonFiniteLogitsError())
            elif not request.finished:
                request.prompt_logprobs[segment.start + 1 :] = _logprobs(ids[own], values[own])


def add(request: Request, token: int) -> None:
    """What goes wrong with one request's text or grammar is that request's alone."""
    try:
        request.add(token)
    except Exception as error:
        request.fail(error)


def draw_draft(backend: Backend, request: Request, logits: Array, drafts: list[int]) -> int:
    """The one after `drafts`, or -1. With the noise and the options of the true draw, it is likelier to equal that."""
    with backend.sampling():
        tokens, *_ = sample(logits, **_arguments(backend, [request], drafts))
        return int(backend.fetch([tokens])()[0][0])


def _arguments(backend: Backend, group: list[Request], drafts: Sequence[int] = ()) -> dict[str, Any]:
    """Of `sample`. A grammar cannot take back `drafts`, so it has no say in what follows them."""
    shared, samplings = group[0].options, [request.options.sampling for request in group]
    lengths, top_k = (
        [len(request.tokens) + len(drafts) for request in group],
        [sampling.top_k or 0 for sampling in samplings],
    )

    def put(values: list[Any], code: str, dtype: str) -> Array:
        return backend.put(np.frombuffer(array(code, values), dtype))

    def per_row(name: str, code: str, dtype: str) -> Any:
        values = list(map(attrgetter(name), samplings))
        return values[0] if len(set(values)) == 1 else put(values, code, dtype)

    names = _FILTERS + _PENALTIES if shared.sampling.has_penalty else _FILTERS
    arguments = {name: per_row(name, "f", "float32") for name in names}
    arguments |= {"seed": per_row("seed", "Q", "int64"), "positions": put(lengths, "i", "int32")}
    arguments |= {"top_k": put(top_k, "i", "int32") if any(top_k) else None, "logprobs": shared.logprobs}

    if shared.sampling.has_penalty:
        history = np.full((len(group), max(lengths)), -1, np.int32)
        for row, request in zip(history, group, strict=True):
            row[: len(request.tokens) + len(drafts)] = request.tokens + array("i", drafts)
        prompt_lengths = np.array([request.prompt_length for request in group], np.int32)
        arguments |= {"history": backend.put(history), "prompt_lengths": backend.put(prompt_lengths)}
    if shared.logit_bias:
        bias = np.zeros(backend.architecture.vocab_size, np.float32)
        bias[[token for token, _ in shared.logit_bias]] = [value for _, value in shared.logit_bias]
        arguments["bias"] = backend.put(bias)
    if shared.grammar and not drafts:
        mask = _empty_mask(backend, len(group))
        for row, request in zip(mask, group, strict=True):
            _allow(request, row)
        arguments["mask"] = backend.put(mask)
    return arguments


def _empty_mask(backend: Backend, rows: int) -> NDArray[np.int32]:
    return np.zeros((rows, -(-backend.architecture.vocab_size // 32)), np.int32)


def _allow(request: Request, mask: NDArray[np.int32]) -> None:
    try:
        if not request.finished:
            request.matcher.fill(mask)
    except Exception as error:
        request.fail(error)


def _logprobs(ids: NDArray[Any], values: NDArray[Any]) -> list[Logprob]:
    rows = zip(ids.tolist(), values.tolist(), strict=True)
    return [Logprob(own[0], scores[0], dict(zip(own[1:], scores[1:], strict=True))) for own, scores in rows]


def _no_token(request: Request) -> RuntimeError:
    if request.options.grammar or any(value == -np.inf for _, value in request.options.logit_bias):
        return RuntimeError("no token can be drawn: logit_bias and the schema allow none, or the logits are NaN")
    return NonFiniteLogitsError()
