"""Drawing a token from logits.

The draw is a Gumbel race whose noise is a hash of the seed, the position and the token. It needs no running generator
and no ordered sum, so the kernel draws the same token however it divides the vocabulary or the launches.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.reference.ranking import Ids, take, topk
from nybble.reference.types import Floats

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Options(NamedTuple):
    """Each is ``[M, 1]``."""

    top_p: Floats
    temperature: Floats
    min_p: Floats

    def floor(self, peaks: Floats) -> Floats:
        """The least logit that min-p keeps."""
        is_on = (self.min_p > 0) & (self.temperature > 0)
        return np.where(is_on, peaks + self.temperature * np.log(np.where(is_on, np.fmin(self.min_p, 1), 1)), -np.inf)


def penalized(
    logits: Floats, history: Ids, prompt_lengths: Ids | None, repetition: Floats, presence: Floats, frequency: Floats
) -> Floats:
    """The repetition penalty applies once to each token of `history`. The other two count only the reply's tokens."""
    logits, size = logits.copy(), logits.shape[1]
    for t, (row, tokens) in enumerate(zip(logits, history, strict=True)):
        reply = tokens[0 if prompt_lengths is None else max(prompt_lengths[t], 0) :]
        seen = tokens[(tokens >= 0) & (tokens < size)]
        row[seen] = np.where(row[seen] > 0, row[seen] / repetition[t], row[seen] * repetition[t])
        said, counts = np.unique(reply[(reply >= 0) & (reply < size)], return_counts=True)
        row[said] -= frequency[t] * counts.astype(np.float32) + presence[t]
    return logits


def masked(logits: Floats, mask: NDArray[np.int32]) -> Floats:
    ids = np.arange(logits.shape[1])
    return np.where(mask[:, ids // 32] >> ids % 32 & 1, logits, -np.inf)


def draw(logits: Floats, top_k: Ids, options: Options, seeds: Sequence[int], positions: Sequence[int]) -> Ids:
    """A token from each whole row, or -1 if its best logit is not finite. The lowest id wins a tie."""
    tokens, peaks = np.full(len(logits), -1), logits.max(axis=1, keepdims=True, initial=-np.inf)
    floors = options.floor(peaks)
    for t in np.flatnonzero(np.isfinite(peaks)).tolist():
        row, temperature = logits[t], float(options.temperature[t, 0])
        if temperature > 0:
            ids = candidates(row, floors[t, 0], int(top_k[t]), float(options.top_p[t, 0]), temperature)
            tokens[t] = ids[np.argmax(row[ids] + temperature * gumbel(seeds[t], positions[t], ids))]
        else:
            tokens[t] = row.argmax()
    return tokens


def candidates(values: Floats, floor: float, top_k: int, top_p: float, temperature: float) -> NDArray[np.intp]:
    """The ids that reach `floor` and pass top-k and then top-p, in rising order. Equal values stay or go together."""
    floor = max(floor, float(np.finfo(np.float32).min))
    if 0 < top_k < len(values):
        floor = max(floor, np.partition(values, -top_k)[-top_k])
    if not top_p >= 1:
        ranked = np.sort(values[values >= floor])[::-1]
        mass = np.cumsum(np.exp((ranked.astype(np.float64) - ranked[0]) / temperature))
        floor = ranked[np.count_nonzero(mass < top_p * mass[-1])]  # the value that brings the mass up to top_p
    return np.flatnonzero(values >= floor)


def logprobs(logits: Floats, tokens: Ids, count: int) -> tuple[Ids, Floats]:
    """The ids of each row's token and of its `count` likeliest, and their log-softmax."""
    ids = np.hstack([tokens[:, None], topk(logits, np.arange(logits.shape[1]), count)[1]])
    gaps = logits - logits.max(axis=1, keepdims=True, initial=-np.inf)
    return ids, take(gaps - np.log(np.exp(gaps).sum(axis=1, keepdims=True)), ids, -np.inf)


def shortlist(
    logits: Floats, ids: Ids, top_k: int, options: Options
) -> tuple[Ids, NDArray[np.intp], NDArray[np.float64]]:
    """The ids, columns and probabilities of the best `top_k` in each row.

    Unlike in `candidates`, a cut may fall between equal values, since the list has a fixed length.
    """
    top_p, temperature, _ = options
    values, ids, columns = topk(np.where(np.isnan(logits), np.inf, logits), ids, top_k)
    is_drawable = np.isfinite(values) & np.isfinite(values[:, :1]) & ~(values < options.floor(values[:, :1]))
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


def seeded_noise(seeds: Sequence[int], positions: Sequence[int], ids: Ids) -> NDArray[np.float64]:
    """The noise with which `race` has the winner of `draw`."""
    noise = np.empty(ids.shape)
    for t, (seed, position) in enumerate(zip(seeds, positions, strict=True)):
        noise[t] = np.exp(-gumbel(seed, position, ids[t]))
    return noise


def gumbel(seed: int, position: int, ids: Ids) -> NDArray[np.float64]:
    """Standard Gumbel noise for each of `ids`."""
    key = _mix(np.uint64(seed % 2**64) + _GOLDEN * np.array([(position + 1) % 2**64], np.uint64))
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
