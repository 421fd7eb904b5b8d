"""Rotary positions and grouped-query attention."""

import numpy as np
from numpy.typing import ArrayLike

from nybble.reference.types import Floats

_QUERIES = 256  # at a time, so that the scores take memory in proportion to the keys


def rotary(x: Floats, positions: ArrayLike, frequencies: ArrayLike) -> Floats:
    """Turn dimension ``i`` of ``x [T, heads, dim]`` with ``i + len(frequencies)``. Later dimensions stay."""
    angles = np.outer(np.asarray(positions, np.float64), np.asarray(frequencies))[:, None]  # float32 drifts far out
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    half = angles.shape[-1]
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)


def attention(q: Floats, k: Floats, v: Floats, *, scale: float, causal: bool = True) -> Floats:
    """Attend from ``q [T, heads, dim]``, the last T positions, to ``k`` and ``v [S, kv_heads, dim]``.

    Query head ``h`` reads key and value head ``h // (heads // kv_heads)``. A query that sees no key gives zeros.
    """
    y = np.zeros((*q.shape[:2], v.shape[2]), np.float32)
    earlier = len(k) - len(q)
    for start in range(max(-earlier, 0) if causal else 0, len(q) if len(k) else 0, _QUERIES):
        stop = min(start + _QUERIES, len(q))
        seen = earlier + stop if causal else len(k)
        y[start:stop] = _attend(q[start:stop], k[:seen], v[:seen], scale, causal)
    return y


def _attend(q: Floats, k: Floats, v: Floats, scale: float, causal: bool) -> Floats:
    (count, heads, dim), (length, kv_heads, _) = q.shape, k.shape
    grouped = q.transpose(1, 0, 2).reshape(kv_heads, -1, dim)
    scores = (grouped * scale @ k.transpose(1, 2, 0)).reshape(heads, count, length)
    if causal:
        np.copyto(scores, -np.inf, where=np.arange(length) > np.arange(length - count, length)[:, None])
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    y: Floats = weights.reshape(kv_heads, -1, length) @ v.transpose(1, 0, 2)
    return y.reshape(heads, count, -1).transpose(1, 0, 2)
