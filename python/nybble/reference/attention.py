"""Rotary positions and grouped-query attention."""

from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.reference.activations import soft_cap
from nybble.reference.types import Floats

_QUERIES = 64  # at a time, so that the scores stay in the cache, and few of them are masked
_BLOCK_VALUES = 1 << 17  # of keys or values, which stay in the cache while each head reads them

_Bounds = NDArray[np.intp]


class Scoring(NamedTuple):
    scale: float
    cap: float = 0.0  # soft, if it is not 0
    sinks: Floats | None = None  # a further score for each head


def turned(x: Floats, cos: Floats, sin: Floats) -> Floats:
    """Turn dimension ``i`` of ``x [T, heads, dim]`` with ``i + half``. Later dimensions stay."""
    half = cos.shape[-1]
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)


def attention(q: Floats, k: Floats, v: Floats, *, scale: float, causal: bool = True) -> Floats:
    """Attend from ``q [T, heads, dim]``, the last T positions, to ``k`` and ``v [S, kv_heads, dim]``.

    Query head ``h`` reads key and value head ``h // (heads // kv_heads)``. A query that sees no key gives zeros.
    """
    ends = np.arange(len(k) - len(q), len(k)) + 1 if causal else np.full(len(q), len(k))
    return attend(q, k, v, np.zeros_like(ends), ends, Scoring(scale))


def attend(q: Floats, k: Floats, v: Floats, starts: _Bounds, ends: _Bounds, scoring: Scoring) -> Floats:
    """Query ``t`` sees the keys ``starts[t]:ends[t]``. Neither bound ever falls from one query to the next."""
    y, seeing = np.zeros((*q.shape[:2], v.shape[2]), np.float32), np.flatnonzero(ends > starts)
    for at in range(0, len(seeing) if y.size else 0, _QUERIES):
        rows = seeing[at : at + _QUERIES]
        first, end = starts[rows[0]], ends[rows[-1]]
        y[rows] = _attend(q[rows], k[first:end], v[first:end], starts[rows] - first, ends[rows] - first, scoring)
    return y


def attend_one(q: Floats, k: Floats, v: Floats, scoring: Scoring) -> Floats:
    """One query ``[heads, dim]`` sees all of the keys. Each head has its own GEMVs, since a GEMM would repack them."""
    (length, kv_heads, dim), step = k.shape, max(_BLOCK_VALUES // k[0].size, 1)
    blocks = [slice(start, start + step) for start in range(0, length, step)]
    grouped = (q * scoring.scale).reshape(kv_heads, -1, 1, dim)
    keys, values = k.transpose(1, 2, 0)[:, None], v.transpose(1, 0, 2)[:, None]
    scores = np.concatenate([grouped @ keys[..., block] for block in blocks], axis=-1)
    weights, totals = _exponentials(soft_cap(scores, scoring.cap) if scoring.cap else scores, scoring)
    y: Floats = reduce(np.add, [weights[..., block] @ values[:, :, block] for block in blocks]) / totals
    return y.reshape(len(q), -1)


def _attend(q: Floats, k: Floats, v: Floats, starts: _Bounds, ends: _Bounds, scoring: Scoring) -> Floats:
    (count, heads, dim), (length, kv_heads, _) = q.shape, k.shape
    grouped = q.transpose(1, 0, 2).reshape(kv_heads, -1, dim)
    scores = (grouped * scoring.scale @ k.transpose(1, 2, 0)).reshape(heads, count, length)
    if scoring.cap:
        scores = soft_cap(scores, scoring.cap)
    if (fewest := ends[0]) < length:
        np.copyto(scores[..., fewest:], -np.inf, where=np.arange(fewest, length) >= ends[:, None])
    if latest := starts[-1]:
        np.copyto(scores[..., :latest], -np.inf, where=np.arange(latest) < starts[:, None])
    weights, totals = _exponentials(scores, scoring)
    y: Floats = (weights.reshape(kv_heads, -1, length) @ v.transpose(1, 0, 2)).reshape(heads, count, -1)
    y /= totals
    return y.transpose(1, 0, 2)


def _exponentials(scores: Floats, scoring: Scoring) -> tuple[Floats, Floats]:
    """The softmax's numerators, in place, and its denominators. The heads are the axes before the last two."""
    scores -= (peaks := scores.max(axis=-1, keepdims=True))
    totals = np.exp(scores, out=scores).sum(axis=-1, keepdims=True)
    if scoring.sinks is not None:
        totals += np.exp(scoring.sinks.reshape(*scores.shape[:-2], 1, 1) - peaks)
    return scores, totals
