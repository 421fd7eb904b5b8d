"""The rows that a table of hashed n-gram embeddings holds for each token."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray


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
