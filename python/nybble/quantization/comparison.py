"""How far some models' predictions are from an original's, on a text."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from nybble.checkpoint import Checkpoint, Source, find_gguf
from nybble.checkpoint.gguf import Gguf
from nybble.engine.model import Model
from nybble.quantization import samples
from nybble.quantization.documents import Document, encode
from nybble.reference.types import Floats

_WINDOW = 2048  # tokens that see each other; a longer text is read in several windows
_CHUNK = 256  # tokens whose logits are held at once
_OWN_DOCUMENTS, _OWN_TOKENS = 24, 128


class Comparison(NamedTuple):
    tokens: int
    divergence: float  # the mean of KL(original || other), in nats
    error: float | None  # its standard error across windows, if there are several
    percentile_99: float
    agreement: float  # the share of tokens after which both models find the same one likeliest


def tokenized(model: Model, documents: Sequence[Document]) -> list[list[int]]:
    text = model._need_text("comparing on a text")
    return [encode(document, text, model._architecture.vocab_size) for document in documents]


def own_text(model: Model) -> list[list[int]]:
    """Documents that the model writes."""
    prompts = list(islice(samples.prompts(model._text, model._architecture, np.random.default_rng(0)), _OWN_DOCUMENTS))
    replies = model.generate_batch(prompts, max_tokens=_OWN_TOKENS, temperature=1.0, seed=0)
    return [[*prompt, *reply.tokens] for prompt, reply in zip(prompts, replies, strict=True)]


def compare(
    original: Model,
    others: Sequence[Model],
    documents: Sequence[list[int]],
    advance: Callable[[int], None] = lambda _: None,
) -> list[Comparison]:
    """Feed all models the documents, and compare what they predict after each token. `advance` counts the tokens."""
    if not any(documents):
        raise ValueError("the text has no tokens to compare the models on")
    for other in others:
        _check_vocabularies(original, other, documents)
    models = [original, *others]
    capacity = min(_WINDOW, max(map(len, documents)), *(model._architecture.max_positions for model in models))
    contexts, added = [model.context(capacity) for model in models], original.tokenize("") if original._text else []
    losses, same, lengths = [list[Floats]() for _ in others], [0] * len(others), []
    for opening, window in (window for ids in documents if ids for window in _windows(ids, added, capacity)):
        lengths.append(len(window))
        for context in contexts:
            context.reset()
            if opening:
                context.prefill(opening)
        for at in range(0, len(window), _CHUNK):
            logits = (context.prefill(window[at : at + _CHUNK], all_logits=True) for context in contexts)
            expected = next(logits)
            for i, actual in enumerate(logits):
                losses[i].append(divergences(expected, actual))
                same[i] += int((expected.argmax(-1) == actual.argmax(-1)).sum())
            advance(len(expected))
    return [_summary(np.concatenate(own), count, lengths) for own, count in zip(losses, same, strict=True)]


def divergences(expected: Floats, actual: Floats) -> Floats:
    """KL(softmax(expected) || softmax(actual)) of each row. A row at a time stays in the cache."""
    result = np.empty(len(expected), np.float32)
    for i, rows in enumerate(zip(expected, actual, strict=True)):
        a, b = (row - row.max() for row in rows)
        weights = np.exp(a)
        total_a, total_b = weights.sum(dtype=np.float64), np.exp(b).sum(dtype=np.float64)
        result[i] = (weights * (a - b)).sum(dtype=np.float64) / total_a + np.log(total_b / total_a)
    return result


def stored_bytes(source: Source) -> int:
    """Of a model's tensors, without the headers of its files or its tokenizer."""
    if path := find_gguf(source):
        file = Gguf(path)
        records = [*file._entries.values(), *file._scales.values()]
        return sum(record.data.nbytes for record in records if record.data is not None)
    return sum(array.nbytes for array in Checkpoint(source).tensors().values())


def _summary(losses: Floats, same: int, lengths: list[int]) -> Comparison:
    """Tokens of one window are alike, so windows are the samples. The error is that of a ratio of their sums."""
    mean, count, error = float(losses.mean(dtype=np.float64)), len(lengths), None
    if count > 1:
        excess = np.add.reduceat(losses.astype(np.float64) - mean, np.cumsum([0, *lengths[:-1]]))
        error = float(np.sqrt(np.square(excess).sum() * count / (count - 1)) / len(losses))
    return Comparison(len(losses), mean, error, float(np.percentile(losses, 99)), same / len(losses))


def _check_vocabularies(original: Model, other: Model, documents: Sequence[list[int]]) -> None:
    sizes = [model._architecture.vocab_size for model in (original, other)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"the models have {sizes[0]:,} and {sizes[1]:,} tokens, but must have the same vocabulary")
    if original._text and other._text:
        # Writers of GGUF respell a few tokens, but another vocabulary differs in most.
        used = set().union(*documents)
        different = sorted(token for token in used if original._text.spelling(token) != other._text.spelling(token))
        if 2 * len(different) > len(used):
            first, second = (model.detokenize(different[-1:]) for model in (original, other))
            raise ValueError(f"the models' vocabularies differ: token {different[-1]} is {first!r} and {second!r}")


def _windows(ids: list[int], added: list[int], capacity: int) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
    """Each window's tokens, after those that only open it: a model that expects a BOS does badly without one."""
    opening = ids[:1] if added[:1] == ids[:1] and capacity > 1 else []
    yield [], ids[:capacity]
    step = capacity - len(opening)
    for start in range(capacity, len(ids), step):
        yield opening, ids[start : start + step]
