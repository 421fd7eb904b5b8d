"""The rows that a table of hashed n-gram embeddings holds for each token."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.reference.activations import sigmoid
from nybble.reference.norms import rms_norm
from nybble.reference.types import Floats


def ngram_ids(
    tokens: NDArray[Any],
    offsets: NDArray[Any],
    history: NDArray[Any],
    multipliers: Sequence[int],
    sizes: Sequence[int],
    eos: int,
) -> NDArray[np.int32]:
    """[T, heads]. Products wrap at 64 bits, and are read as signed."""
    context = len(multipliers) - 1
    hashes = np.zeros((context, len(tokens)), np.int64)  # of the n-grams of each length from 2 up
    for before, (start, stop) in zip(history, pairwise(offsets), strict=True):
        text = np.maximum(np.concatenate([before, tokens[start:stop]]), 0).astype(np.int64)
        mixed, ended = text[context:] * multipliers[0], np.zeros(stop - start, bool)
        for back in range(1, context + 1):
            earlier = text[context - back : -back]
            ended |= earlier == eos
            mixed ^= np.where(ended, eos, earlier) * multipliers[back]
            hashes[back - 1, start:stop] = mixed
    ids = hashes.T.repeat(len(sizes) // context, axis=1) % np.array(sizes) + np.cumsum([0, *sizes[:-1]])
    ids[offsets[-1] :] = 0
    return np.asarray(ids, np.int32)


def gated_values(
    streams: Floats, key: Floats, value: Floats, weights: Sequence[Floats], eps: float
) -> tuple[Floats, Floats]:
    """What each of the ``streams [M, n, D]`` gains, and the same after its norm. The weights are those of the keys, of
    the streams and of that result."""

    def norm(x: Floats, weight: Floats) -> Floats:
        return rms_norm(x, weight.reshape(streams.shape[1:]), eps=eps, offset=1.0)

    scores = (norm(key, weights[0]) * norm(streams, weights[1])).sum(axis=-1, keepdims=True) * streams.shape[-1] ** -0.5
    gated = sigmoid(np.sign(scores) * np.sqrt(np.maximum(np.abs(scores), 1e-6))) * value[:, None]
    return gated, norm(gated, weights[2])
