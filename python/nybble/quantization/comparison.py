"""How far one model's predictions are from another's, on a text."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.engine.model import Model
from nybble.reference.types import Floats

_WINDOW = 2048  # tokens that see each other; a longer text is read in several windows
_CHUNK = 128  # tokens whose logits are held at once


class Comparison(NamedTuple):
    tokens: int
    divergence: float  # the mean of KL(original || other), in nats
    agreement: float  # the share of tokens after which both models find the same one likeliest


def compare(original: Model, other: Model, text: str, advance: Callable[[int], None] = lambda _: None) -> Comparison:
    """Feed both models the text, and compare what they predict after each token. `advance` counts the tokens."""
    ids = original.tokenize(text)
    if not ids:
        raise ValueError("the text has no tokens to compare the models on")
    capacity = min(_WINDOW, len(ids), original._architecture.max_positions)
    contexts = original.context(capacity), other.context(capacity)
    divergence, same = 0.0, 0
    for opening, window in _windows(ids, original.tokenize(""), capacity):
        for context in contexts:
            context.reset()
            if opening:
                context.prefill(opening)
        for at in range(0, len(window), _CHUNK):
            expected, actual = (context.prefill(window[at : at + _CHUNK], all_logits=True) for context in contexts)
            log_p, log_q = _log_softmax(expected), _log_softmax(actual)
            divergence += float((np.exp(log_p) * (log_p - log_q)).sum())
            same += int((expected.argmax(-1) == actual.argmax(-1)).sum())
            advance(len(expected))
    return Comparison(len(ids), divergence / len(ids), same / len(ids))


def _windows(ids: list[int], added: list[int], capacity: int) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
    """Each window's tokens, after those that only open it: a model that expects a BOS does badly without one."""
    opening = ids[:1] if added[:1] == ids[:1] and capacity > 1 else []
    yield [], ids[:capacity]
    step = capacity - len(opening)
    for start in range(capacity, len(ids), step):
        yield opening, ids[start : start + step]


def _log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted
