"""Caches in pages. An index out of range reads nothing and writes nothing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.reference.attention import attend, turned
from nybble.reference.encoding import encode_scaled, exponents
from nybble.reference.types import Floats

Indices = NDArray[np.integer[Any]]

_LATENT_GROUP, _LEAST_LATENT_SCALE = 64, 2.0**-22  # the power of two above a peak of 1e-4 over 448


def look_up(table: NDArray[Any], positions: Indices) -> tuple[Floats, NDArray[np.bool_]]:
    """The rows of a rotary table as ``[T, 1, R]``, and whether each position has one."""
    known = (positions >= 0) & (positions < len(table))
    rows = np.zeros((len(positions), 1, table.shape[1]), np.float32)
    rows[known, 0] = table[positions[known]]
    return rows, known


def turn_halves(x: Floats, angles: Floats) -> Floats:
    return turned(x, *np.split(angles, 2, axis=-1))


def turn_pairs(x: Floats, angles: Floats) -> Floats:
    """Turn adjacent pairs of the last dimensions."""
    y, first, (cos, sin) = x.copy(), x.shape[-1] - angles.shape[-1], np.split(angles, 2, axis=-1)
    a, b = x[..., first::2], x[..., first + 1 :: 2]
    y[..., first::2], y[..., first + 1 :: 2] = a * cos - b * sin, b * cos + a * sin
    return y


def stored(cache: NDArray[Any], slots: Indices, rows: NDArray[Any]) -> NDArray[Any]:
    """A copy of ``cache [pages, B, ...]`` with each row in its slot."""
    cache, valid = cache.copy(), (slots >= 0) & (slots < len(cache) * cache.shape[1])
    cache[np.divmod(slots[valid], cache.shape[1])] = rows[valid]
    return cache


def stored_latents(
    cache: NDArray[np.uint8], page_size: int, slots: Indices, latents: NDArray[Any], turning: int
) -> NDArray[np.uint8]:
    """A copy of ``cache [pages, bytes]`` with the 16-bit `latents`, of which all but the last `turning` become E4M3."""
    plain, kept = np.split(latents, [latents.shape[1] - turning], axis=1)
    codes, scales = encode_scaled(
        plain.astype(np.float32), "fp8", _LATENT_GROUP, power_of_two=True, least=_LEAST_LATENT_SCALE
    )
    cache, start = cache.copy(), 0
    for rows in np.hstack([codes, np.ascontiguousarray(kept).view(np.uint8)]), exponents(scales, 8):
        part = cache[:, start : start + page_size * rows.shape[1]]
        part[...] = stored(part.reshape(len(cache), page_size, rows.shape[1]), slots, rows).reshape(part.shape)
        start += part.shape[1]
    return cache


def attention(
    q: Floats,
    keys: NDArray[Any],
    values: NDArray[Any],
    table: Indices,
    lengths: Indices,
    offsets: Indices,
    scale: float,
) -> Floats:
    """Request ``n`` has the queries ``offsets[n]:offsets[n + 1]``, which are the last of its tokens."""
    y, size, offsets = np.zeros_like(q), keys.shape[1], offsets.clip(0, len(q))
    for pages, length, start, stop in zip(table, lengths.tolist(), offsets[:-1], offsets[1:], strict=True):
        length = min(max(length, 0), len(pages) * size)
        page_of = pages.repeat(size)[:length]
        tokens = np.flatnonzero((page_of >= 0) & (page_of < len(keys)))
        k, v = (cache[page_of[tokens], tokens % size].astype(np.float32) for cache in (keys, values))
        seen = np.searchsorted(tokens, np.arange(length - (stop - start), length), "right")
        y[start:stop] = attend(q[start:stop], k, v, seen, scale)
    return y
