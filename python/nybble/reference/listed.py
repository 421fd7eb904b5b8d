"""Attention in which each query has a list of keys of its own. An index out of range is left out of the list."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.reference.attention import Scoring, attend
from nybble.reference.paged import Indices
from nybble.reference.rounding import decoded
from nybble.reference.types import Floats


class Pages(NamedTuple):
    pages: int
    size: int
    read: Callable[[Indices, Indices], NDArray[Any]]  # from pages and rows to [keys, kv_heads, dim]

    def at(self, slots: Indices) -> Floats:
        pages, rows = np.divmod(slots[(slots >= 0) & (slots < self.pages * self.size)], self.size)
        return self.read(pages, rows).astype(np.float32, copy=False)


def plain_pages(cache: NDArray[Any]) -> Pages:
    return Pages(len(cache), cache.shape[1], lambda pages, rows: cache[pages, rows])


def fp8_pages(cache: NDArray[np.uint8], size: int, dim: int, rotated: int, dtype: np.dtype[Any]) -> Pages:
    """Those that `store_latents` has filled with values of this 16-bit dtype."""
    codes = dim - rotated
    row_bytes, scale_bytes = codes + 2 * rotated, -(-codes // 512) * 8

    def read(pages: Indices, rows: Indices) -> NDArray[Any]:
        data = cache[pages[:, None], rows[:, None] * row_bytes + np.arange(row_bytes)]
        exponents = cache[pages[:, None], size * row_bytes + rows[:, None] * scale_bytes + np.arange(codes) // 64]
        levels = decoded(data[:, :codes], "float8_e4m3fn")
        return np.hstack([np.ldexp(levels, exponents.astype(int) - 127).astype(dtype), data[:, codes:].view(dtype)])[
            :, None
        ]

    return Pages(len(cache), size, read)


def mla_attention(
    q: Floats,
    cache: Pages,
    table: Indices,
    lengths: Indices,
    offsets: Indices,
    scoring: Scoring,
    value_dim: int,
    window: int,
    extra: tuple[Pages, Indices] | None,
) -> Floats:
    """Like `paged.attention`, where a key begins with its value, and each query also sees its own `extra` slots."""
    y = np.zeros((*q.shape[:2], value_dim), np.float32)
    for pages, length, (start, stop) in zip(table, lengths.tolist(), pairwise(offsets.clip(0, len(q))), strict=True):
        length = min(max(length, 0), len(pages) * cache.size)
        own = np.arange(length - (stop - start), length)
        tokens = np.arange(max(length - len(own) + 1 - window, 0) if window else 0, length)
        tokens = tokens[((pages >= 0) & (pages < cache.pages))[tokens // cache.size]]
        keys = cache.at(pages[tokens // cache.size].astype(np.int64) * cache.size + tokens % cache.size)
        ends = tokens.searchsorted(own, "right")
        starts = tokens.searchsorted(own - window, "right") if window else np.zeros_like(ends)
        if extra is None:
            y[start:stop] = attend(q[start:stop], keys, keys[..., :value_dim], starts, ends, scoring)
            continue
        for token, first, end in zip(range(start, stop), starts, ends, strict=True):
            both = np.concatenate([keys[first:end], extra[0].at(extra[1][token])])
            y[token] = _attend_to_all(q[token], both, both[..., :value_dim], scoring)
    return y


def sparse_attention(q: Floats, keys: Pages, values: Pages, slots: Indices, scoring: Scoring) -> Floats:
    y = np.empty(q.shape, np.float32)
    for token, own in enumerate(slots):
        y[token] = _attend_to_all(q[token], keys.at(own), values.at(own), scoring)
    return y


def _attend_to_all(q: Floats, k: Floats, v: Floats, scoring: Scoring) -> Floats:
    y: Floats = attend(q[None], k, v, np.zeros(1, np.intp), np.full(1, len(k)), scoring)[0]
    return y
