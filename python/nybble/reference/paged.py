"""Caches in pages. An index out of range reads nothing and writes nothing."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.reference.attention import Scoring, attend, attend_one, turned
from nybble.reference.encoding import encode_scaled, exponents
from nybble.reference.types import Floats

Indices = NDArray[np.integer[Any]]

_LATENT_GROUP, _LEAST_LATENT_SCALE = 64, 2.0**-22  # the power of two above a peak of 1e-4 over 448


def look_up(table: NDArray[Any], positions: Indices) -> tuple[Floats, NDArray[np.bool_]]:
    """Cosines and then sines, ``[T, 1, R]``, and whether each position has them. `table` may be frequencies."""
    if table.ndim == 1:
        angles = positions[:, None, None] * table.astype(np.float64)  # float32 drifts far out
        rows = np.concatenate([np.cos(angles), np.sin(angles)], axis=-1).astype(np.float32)
        return rows, positions.astype(np.uint64) < 2**31 - 1
    known = (positions >= 0) & (positions < len(table))
    rows = np.zeros((len(positions), 1, table.shape[1]), np.float32)
    rows[known, 0] = table[positions[known]]
    return rows, known


def turn_halves(x: Floats, angles: Floats) -> Floats:
    half = angles.shape[-1] // 2
    return turned(x, angles[..., :half], angles[..., half:])


def turn_pairs(x: Floats, angles: Floats) -> Floats:
    """Turn adjacent pairs of the last dimensions."""
    y, first, (cos, sin) = x.copy(), x.shape[-1] - angles.shape[-1], np.split(angles, 2, axis=-1)
    a, b = x[..., first::2], x[..., first + 1 :: 2]
    y[..., first::2], y[..., first + 1 :: 2] = a * cos - b * sin, b * cos + a * sin
    return y


def store(caches: list[NDArray[Any]], slots: Indices, rows: list[NDArray[Any]]) -> None:
    """Put each row in its slot of its ``cache [pages, B, ...]``."""
    pages, size = caches[0].shape[:2]
    for token, slot in enumerate(slots.tolist()):
        if 0 <= slot < pages * size:
            for cache, values in zip(caches, rows, strict=True):
                cache[divmod(slot, size)] = values[token]


def store_latents(
    cache: NDArray[np.uint8], page_size: int, slots: Indices, latents: NDArray[Any], turning: int
) -> None:
    """Put the 16-bit `latents` in ``cache [pages, bytes]``. All but their last `turning` values become E4M3."""
    plain, kept = np.split(latents, [latents.shape[1] - turning], axis=1)
    codes, scales = encode_scaled(
        plain.astype(np.float32), "fp8", _LATENT_GROUP, power_of_two=True, least=_LEAST_LATENT_SCALE
    )
    start = 0
    for rows in np.hstack([codes, np.ascontiguousarray(kept).view(np.uint8)]), exponents(scales, 8):
        part = cache[:, start : start + page_size * rows.shape[1]]
        store([part.reshape(len(cache), page_size, rows.shape[1])], slots, [rows])  # splitting an axis never copies
        start += part.shape[1]


def attention(
    q: Floats,
    keys: NDArray[Any],
    values: NDArray[Any],
    table: Indices,
    lengths: Indices,
    offsets: Indices,
    scoring: Scoring,
    window: int = 0,
) -> Floats:
    """Request ``n`` has the queries ``offsets[n]:offsets[n + 1]``, which are the last of its tokens. 0 is no window."""
    y, size = np.zeros(q.shape, np.float32), keys.shape[1]
    bounds = pairwise(min(max(offset, 0), len(q)) for offset in offsets.tolist())
    for pages, length, (start, stop) in zip(table, lengths.tolist(), bounds, strict=True):
        length = min(max(length, 0), len(pages) * size)
        skipped = max(length - (stop - start) + 1 - window, 0) // size if window else 0  # pages that no query sees
        length -= skipped * size
        tokens, k, v = _cached(keys, values, pages[skipped:][: -(-length // size)], length)
        k, v = k.astype(np.float32, copy=False), v.astype(np.float32, copy=False)
        if stop - start == 1:
            first = tokens.searchsorted(length - window) if window else 0
            if first < len(k) and y.size:
                y[start] = attend_one(q[start], k[first:], v[first:], scoring)
            continue
        own = np.arange(length - (stop - start), length)
        ends = tokens.searchsorted(own, "right")
        starts = tokens.searchsorted(own - window, "right") if window else np.zeros_like(ends)
        y[start:stop] = attend(q[start:stop], k, v, starts, ends, scoring)
    return y


def _cached(keys: NDArray[Any], values: NDArray[Any], pages: Indices, length: int) -> tuple[NDArray[Any], ...]:
    """The positions, keys and values of a request's tokens. Pages that follow each other are not copied."""
    size, listed = keys.shape[1], pages.tolist()
    if (
        listed
        and listed[0] >= 0
        and listed[-1] < len(keys)
        and listed == list(range(listed[0], listed[0] + len(listed)))
    ):
        runs = (cache[listed[0] : listed[-1] + 1].reshape(-1, *cache.shape[2:])[:length] for cache in (keys, values))
        return np.arange(length), *runs
    page_of = pages.repeat(size)[:length]
    tokens = np.flatnonzero((page_of >= 0) & (page_of < len(keys)))
    return tokens, *(cache[page_of[tokens], tokens % size] for cache in (keys, values))
