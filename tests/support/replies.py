"""transformers as the judge of a whole reply, and an engine that a test steps by hand."""

from dataclasses import replace

import numpy as np
import torch
import transformers

import nybble
from nybble.engine.loop import Engine
from support.accuracy import in_bf16
from support.models import arrays_of, oracle_logits, random_model


def adjusted(logits, tokens, prompt_length, options):
    """What the next token is drawn from, divided by the temperature: by transformers, and OpenAI's formula."""
    scores, ids = torch.tensor(logits[None].copy()), torch.tensor([tokens])
    for token, bias in options.get("logit_bias", {}).items():
        scores[0, token] += bias
    scores = transformers.RepetitionPenaltyLogitsProcessor(float(options.get("repetition_penalty", 1)))(ids, scores)
    counts = torch.bincount(ids[0, prompt_length:], minlength=len(logits))
    scores -= counts * options.get("frequency_penalty", 0) + (counts > 0) * options.get("presence_penalty", 0)
    return scores[0].numpy()


def check_reply(oracle, prompt, options, reply, device="cpu"):
    """Each token wins by the oracle's logits, and the log-probabilities are the oracle's.

    On a GPU, a logit may have 1.5 times the largest error of transformers' own bf16, and a difference twice that.
    """
    tokens = [*prompt, *reply.tokens]
    logits = oracle_logits(oracle, tokens)
    tolerance = 2e-3 if device == "cpu" else 3 * np.abs(oracle_logits(in_bf16(oracle), tokens) - logits).max()
    if len(prompt) <= (short := getattr(oracle.config, "original_max_position_embeddings", 0)):  # LongRoPE's
        logits[:short] = oracle_logits(oracle, tokens[:short])
    for position in range(len(prompt), len(tokens)):
        scores = adjusted(logits[position - 1], tokens[:position], len(prompt), options)
        if temperature := options.get("temperature"):
            scores = scores + temperature * noise(options["seed"], position, len(scores))
        assert scores[tokens[position]] >= scores.max() - tolerance, (position - len(prompt), options)

    expected = torch.tensor(logits).log_softmax(-1).numpy()
    for name, first in (("logprobs", len(prompt)), ("prompt_logprobs", 0)):
        entries, count = getattr(reply, name), options.get(name)
        assert (entries is None) == (count is None)
        if entries is not None and reply.tokens:
            assert len(entries) == (len(reply.tokens) if first else len(prompt))
            assert first or entries[0] is None
            for position, entry in list(enumerate(entries, first))[not first :]:
                row = expected[position - 1]
                assert entry.token == tokens[position]
                np.testing.assert_allclose(entry.logprob, row[entry.token], atol=tolerance)
                np.testing.assert_allclose(list(entry.top.values()), row[list(entry.top)], atol=tolerance)
                np.testing.assert_allclose(list(entry.top.values()), -np.sort(-row)[:count], atol=tolerance)


def noise(seed, position, size):
    """The Gumbel noise of docs/sampling.md, in Python's integers."""

    def splitmix(state, index):
        z = (state + 0x9E3779B97F4A7C15 * (index + 1)) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    key = splitmix(seed, position)
    uniform = (np.array([splitmix(key, token) >> 32 for token in range(size)]) + 0.5) / 2**32
    return -np.log(-np.log1p(-uniform))


class SteppedEngine(Engine):
    """It has no thread, so that a test decides what happens between any two steps."""

    def _enqueue(self, requests):
        self._arrivals.extend(requests)

    def step(self):
        """Whether there was work."""
        if has_work := self._read_mail():
            self._turn()
        return has_work


def load(config, device="cpu", change=lambda arrays: None, **options):
    """The model, and its oracle."""
    oracle = random_model(config)
    change(arrays := {name: array.clone() for name, array in arrays_of(oracle).items()})
    return nybble.Model.from_arrays(config, arrays, device=device, **options), oracle


def run_together(model, asked):
    requests = [model._request(prompt, options) for prompt, options in asked]
    streams = [nybble.Stream(request) for request in requests]
    model._engine.submit(requests)
    for stream in streams:
        list(stream)
    return [stream.reply for stream in streams]


def check_in_a_batch(case, lengths):
    """Prompts of these lengths are read together, and then take a step together. Their next tokens are the case's."""
    model, rows, steps = case.model(speculate=None), [], []
    forward, vocabulary = model._backend.forward, range(case.logits.shape[1])
    model._backend.forward = lambda segments, *rest: steps.append(segments) or forward(segments, *rest)
    options = {"max_tokens": 2, "logprobs": len(vocabulary), "stop_tokens": ()}
    asked = [(case.tokens[:n], options | {"logit_bias": {case.tokens[n]: 100.0}}) for n in lengths]
    for reply in run_together(model, asked):
        rows += [[each.top[token] for token in vocabulary] for each in reply.logprobs]
    assert {(segment.start, segment.end) for segment in steps[-1]} == {(n, n + 1) for n in lengths}
    expected = case.logits[[position for n in lengths for position in (n - 1, n)]]
    replace(case, logits=expected).check(np.array(rows) + np.logaddexp.reduce(expected, 1, keepdims=True))
