"""Drawing a token from logits.

The draw is a Gumbel race whose noise is a hash of the seed, the position and the token. It needs no running generator
and no ordered sum, so the kernel draws the same token however it divides the vocabulary or the launches.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nybble.reference.ranking import Ids, take, topk
from nybble.reference.types import Floats

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def sample(
    logits: Floats,
    history: Sequence[int],
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    seed: int = 0,
) -> int:
    """The token that follows `history`, from finite ``logits [V]``. The lowest id wins a tie."""
    values = penalize(logits, history, repetition_penalty)
    if temperature == 0:
        return int(values.argmax())
    ids = candidates(values, temperature=temperature, top_k=top_k, top_p=top_p)
    return int(ids[np.argmax(values[ids] + temperature * gumbel(seed, len(history), ids))])


def penalize(logits: Floats, history: Sequence[int], penalty: float) -> Floats:
    """Lower the logit of each token in `history`, once however often it occurs."""
    values, seen = np.array(logits, np.float32), np.array(history, np.intp)
    values[seen] = np.where(values[seen] > 0, values[seen] / penalty, values[seen] * penalty)
    return values


def candidates(values: Floats, *, temperature: float, top_k: int | None, top_p: float) -> NDArray[np.intp]:
    """The ids that pass top-k and then top-p, in rising order. Equal values stay or go together."""
    floor = np.partition(values, -top_k)[-top_k] if top_k is not None and top_k < len(values) else values.min()
    if top_p < 1:
        ranked = np.sort(values[values >= floor])[::-1]
        mass = np.cumsum(np.exp((ranked.astype(np.float64) - ranked[0]) / temperature))
        floor = ranked[np.searchsorted(mass, top_p * mass[-1])]  # the value that brings the mass up to top_p
    return np.flatnonzero(values >= floor)


def shortlist(
    logits: Floats, ids: Ids, top_k: int, top_p: Floats, temperature: Floats
) -> tuple[Ids, NDArray[np.intp], NDArray[np.float64]]:
    """The ids, columns and probabilities of the best `top_k` in each row. `top_p` and `temperature` are ``[M, 1]``.

    Unlike in `candidates`, a cut may fall between equal values, since the list has a fixed length.
    """
    values, ids, columns = topk(np.where(np.isnan(logits), np.inf, logits), ids, top_k)
    is_drawable = np.isfinite(values) & np.isfinite(values[:, :1])
    gaps = values.astype(np.float64) - values[:, :1]
    weights = np.where(is_drawable, np.exp(gaps / np.where(temperature > 0, temperature, 1)), 0)
    before = np.cumsum(weights, axis=1)[:, :-1] / np.maximum(weights.sum(1, keepdims=True), 1)
    weights[:, 1:] *= (temperature > 0) & ((before < top_p) | (top_p >= 1))
    return ids, columns, weights / np.maximum(weights.sum(1, keepdims=True), 1)  # the first weighs 1, if it exists


def race(ids: Ids, probabilities: NDArray[np.float64], noise: NDArray[np.floating]) -> Ids:
    """Each row's id with the largest probability over its Exp(1) noise, or -1 if the row has no probability.

    The earliest wins a tie, and NaN scores 0.
    """
    with np.errstate(all="ignore"):
        scores = np.fmax(probabilities / noise, 0)
    return np.where(probabilities.any(1), take(ids, scores.argmax(1, keepdims=True), -1)[:, 0], -1)


def seeded_noise(seed: int, positions: Ids, ids: Ids) -> NDArray[np.float64]:
    """The noise with which `race` has the winner of `sample`."""
    noise = np.empty(ids.shape)
    for t, position in enumerate(positions.tolist()):
        noise[t] = np.exp(-gumbel(seed, position, ids[t]))
    return noise


def gumbel(seed: int, position: int, ids: Ids) -> NDArray[np.float64]:
    """Standard Gumbel noise for each of `ids`."""
    key = _mix(np.uint64(seed) + _GOLDEN * np.array([(position + 1) % 2**64], np.uint64))
    bits = _mix(key + _GOLDEN * (ids + 1).astype(np.uint64))
    uniform = ((bits >> 32).astype(np.float64) + 0.5) / 2**32
    # Winners come from small `uniform`, where floats are dense and log1p loses nothing.
    noise: NDArray[np.float64] = -np.log(-np.log1p(-uniform))
    return noise


def _mix(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finalizer of splitmix64."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))
