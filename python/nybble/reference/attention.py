"""Rotary positions and grouped-query attention."""

import numpy as np
from numpy.typing import NDArray

from nybble.reference.types import Floats

_QUERIES = 64  # at a time, so that the scores stay in the cache, and few of them are masked


def turned(x: Floats, cos: Floats, sin: Floats) -> Floats:
    """Turn dimension ``i`` of ``x [T, heads, dim]`` with ``i + half``. Later dimensions stay."""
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
    if q.size and v.size and len(q) <= _QUERIES and seen[0] > 0:
        return _attend(q, k[: seen[-1]], v[: seen[-1]], seen, scale)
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
    if (fewest := seen[0]) < length:
        np.copyto(scores[..., fewest:], -np.inf, where=np.arange(fewest, length) >= seen[:, None])
    scores -= scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores, out=scores)
    y: Floats = (weights.reshape(kv_heads, -1, length) @ v.transpose(1, 0, 2)).reshape(heads, count, -1)
    y /= weights.sum(axis=-1, keepdims=True)
    return y.transpose(1, 0, 2)
