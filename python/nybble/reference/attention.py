"""Rotary positions and grouped-query attention."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nybble.reference.types import Floats

_QUERIES = 256  # at a time, so that the scores take memory in proportion to the keys


def rotary(x: Floats, positions: ArrayLike, frequencies: ArrayLike) -> Floats:
    """Turn dimension ``i`` of ``x [T, heads, dim]`` with ``i + len(frequencies)``. Later dimensions stay."""
    angles = np.outer(np.asarray(positions, np.float64), np.asarray(frequencies))[:, None]  # float32 drifts far out
    return turned(x, np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32))


def turned(x: Floats, cos: Floats, sin: Floats) -> Floats:
    half = cos.shape[-1]
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)


def attention(q: Floats, k: Floats, v: Floats, *, scale: float, causal: bool = True) -> Floats:
    """Attend from ``q [T, heads, dim]``, the last T positions, to ``k`` and ``v [S, kv_heads, dim]``.

    Query head ``h`` reads key and value head ``h // (heads // kv_heads)``. A query that sees no key gives zeros.
    """
    return attend(q, k, v, np.arange(len(k) - len(q), len(k)) + 1 if causal else np.full(len(q), len(k)), scale)


def attend(q: Floats, k: Floats, v: Floats, seen: NDArray[np.intp], scale: float) -> Floats:
    """Query ``t`` sees the first ``seen[t]`` keys, and no fewer than the query before it."""
    y = np.zeros((*q.shape[:2], v.shape[2]), np.float32)
    for start in range(np.count_nonzero(seen <= 0), len(q) if y.size else 0, _QUERIES):
        rows = slice(start, start + _QUERIES)
        most = seen[rows][-1]
        y[rows] = _attend(q[rows], k[:most], v[:most], seen[rows], scale)
    return y


def _attend(q: Floats, k: Floats, v: Floats, seen: NDArray[np.intp], scale: float) -> Floats:
    (count, heads, dim), (length, kv_heads, _) = q.shape, k.shape
    grouped = q.transpose(1, 0, 2).reshape(kv_heads, -1, dim)
    scores = (grouped * scale @ k.transpose(1, 2, 0)).reshape(heads, count, length)
    np.copyto(scores, -np.inf, where=np.arange(length) >= seen[:, None])
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    y: Floats = weights.reshape(kv_heads, -1, length) @ v.transpose(1, 0, 2)
    return y.reshape(heads, count, -1).transpose(1, 0, 2)
