"""The levels that each format can hold, and the search for the scales that suit a matrix best.

Matrices are transposed here, ``[K, N]``, so that a column is contiguous, and a sum over a group runs across vectors.
"""

from collections.abc import Iterator

import ml_dtypes
import numpy as np

from nybble.reference.types import Floats

FORMATS = ("nvfp4", "mxfp4", "mxfp8", "fp8", "int4", "int8")

_SEARCHED_AT_ONCE = 1 << 16  # weights, which then stay in the cache for all candidates
_TINY = np.finfo(np.float32).tiny
_E4M3 = np.arange(0x7F, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def nearest(format: str, x: Floats) -> Floats:
    """Rounds to levels, in place: to integers, E2M1 or E4M3."""
    if format.startswith("int"):
        half = 8 if format == "int4" else 128
        np.minimum(np.maximum(np.rint(x, out=x), -half, out=x), half - 1, out=x)
        return x
    # Adding a number whose last place is the levels' spacing rounds several times as fast as a cast.
    fraction_bits, least_normal, top = (1, 1.0, 6.0) if format.endswith("4") else (3, 2.0**-6, 448.0)
    np.minimum(np.maximum(x, -top, out=x), top, out=x)
    large = (x.view(np.uint32) & 0x7F800000).view(np.float32)
    np.maximum(large, least_normal, out=large)
    large *= 1.5 * 2 ** (23 - fraction_bits)
    x += large
    x -= large
    return x


def search_scales(format: str, weights: Floats, importance: Floats, group_size: int) -> Floats:
    """The ``[groups, N]`` scales with the least squared error, in which input k counts ``importance[k]`` times."""
    groups = weights.reshape(-1, group_size, weights.shape[1])
    importance = importance.reshape(-1, 1, group_size)
    scales = np.empty((len(groups), weights.shape[1]), np.float32)
    width = min(weights.shape[1], max(_SEARCHED_AT_ONCE // group_size, 1))
    height = max(_SEARCHED_AT_ONCE // (group_size * width), 1)
    for top in range(0, len(groups), height):
        for left in range(0, weights.shape[1], width):
            down, across = slice(top, top + height), slice(left, left + width)
            scales[down, across] = _best(format, np.ascontiguousarray(groups[down, :, across]), importance[down])
    return scales


def _best(format: str, groups: Floats, importance: Floats) -> Floats:
    highs, lows = groups.max(axis=1, keepdims=True), groups.min(axis=1, keepdims=True)
    candidates = _candidates(format, np.where(highs > -lows, highs, lows))
    best = unit = next(candidates)

    def error_of(scales: Floats) -> Floats:
        """In units of the first candidate, so that squares stay finite."""
        x = groups / scales
        x -= nearest(format, x.copy())
        error: Floats = importance @ np.square(x, out=x) * np.square(scales / unit)
        return error

    least = error_of(best)
    for scales in candidates:
        error = error_of(scales)
        best, least = np.where(error < least, scales, best), np.minimum(error, least)
    return best[:, 0]


def _candidates(format: str, extremes: Floats) -> Iterator[Floats]:
    """Scales that can be stored exactly, for groups whose values of the largest magnitude are these."""
    match format:
        case "nvfp4":
            codes = np.minimum(np.abs(extremes) / 6, _E4M3[-1]).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
            for step in (0, -2, -1, 1, 2, 3, 4, 5, 6):
                yield _E4M3[1:].take(codes.astype(np.intp) + (step - 1), mode="clip")
        case "mxfp4" | "mxfp8":  # the least power of two that clips nothing, and half of it
            ratios = np.maximum(np.abs(extremes) / (6 if format == "mxfp4" else 448), 2 * _TINY)
            scales = (ratios.view(np.uint32) + 0x7FFFFF & 0x7F800000).view(np.float32)
            yield from (scales, scales / np.float32(2))
        case "fp8":  # none of these clips, but a row's most important weights fall closer to the levels of some
            for step in range(8):
                yield np.maximum(np.abs(extremes) / np.float32(448 * 2 ** (-step / 8)), _TINY)
        case _:  # there is one more level below zero than above, so a scale's sign puts the extreme there
            for level in (8, 7, 7.25, 7.5, 7.75, 8.25, 8.5, 8.75, 9, 9.5, 10) if format == "int4" else (128, 127):
                scales = (extremes / np.float32(-level)).astype(ml_dtypes.bfloat16).astype(np.float32)
                yield np.where(np.abs(scales) < _TINY, _TINY, scales)
