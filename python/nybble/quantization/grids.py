"""The values that each format can hold, and the search for the scales that suit a matrix best.

Matrices are transposed here, ``[K, N]``, so that a column is contiguous, and a sum over a group runs across vectors.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from nybble.checkpoint.compressed import Scheme
from nybble.reference.types import Floats
from nybble.weights import Weight
from nybble.weights.fields import join_nibbles
from nybble.weights.integers import pack_signed

_SEARCHED_AT_ONCE = 1 << 16  # weights, which then stay in the cache for all candidates
_TINY = np.finfo(np.float32).tiny


class Packed(NamedTuple):
    """A quantized matrix, or a stack of them. Each array has the rows of the original, and is cut as that is."""

    codes: NDArray[Any]
    scales: NDArray[Any]
    multipliers: Floats  # one for each row


class Grid:
    """A weight is ``level * scale * multiplier``. A group of columns shares a scale, and a matrix the multiplier."""

    scale_dtype: Any

    def __init__(self, scheme: Scheme) -> None:
        self.group_size, self.bits = scheme.group_size, 8 if scheme.format.endswith("8") else 4

    @staticmethod
    def of(scheme: Scheme) -> "Grid":
        grids = {"nvfp4": _Nvfp4, "mxfp4": _Mx, "mxfp8": _Mx, "fp8": _Fp8, "int4": _Integers, "int8": _Integers}
        return grids[scheme.format](scheme)

    def multiplier(self, peak: float) -> np.float32:
        return np.float32(1)

    def nearest(self, x: Floats) -> Floats:
        """Rounds to levels, in place."""
        raise NotImplementedError

    def weight(self, packed: Packed, columns: int) -> Weight:
        raise NotImplementedError

    def search(self, matrix: Floats, importance: Floats) -> Floats:
        """The ``[groups, N]`` scales with the least squared error, in which column k counts ``importance[k]`` times."""
        size = self.group_size or len(matrix)
        groups = matrix.reshape(-1, size, matrix.shape[1])
        importance = importance.reshape(-1, 1, size)
        scales = np.empty((len(groups), matrix.shape[1]), np.float32)
        width = min(matrix.shape[1], max(_SEARCHED_AT_ONCE // size, 1))
        height = max(_SEARCHED_AT_ONCE // (size * width), 1)
        for top in range(0, len(groups), height):
            for left in range(0, matrix.shape[1], width):
                down, across = slice(top, top + height), slice(left, left + width)
                scales[down, across] = self._best(np.ascontiguousarray(groups[down, :, across]), importance[down])
        return scales

    def pack(self, levels: Floats, scales: Floats, multiplier: np.float32) -> Packed:
        stored = scales.T.astype(self.scale_dtype, order="C")
        stored = stored.view(np.uint8) if stored.itemsize == 1 else stored
        return Packed(self._codes(levels.T), stored, np.full(len(stored), multiplier))

    def _candidates(self, extremes: Floats) -> Iterator[Floats]:
        """Scales that can be stored exactly, for groups whose values of the largest magnitude are these."""
        raise NotImplementedError

    def _codes(self, levels: Floats) -> NDArray[Any]:
        raise NotImplementedError

    def _best(self, groups: Floats, importance: Floats) -> Floats:
        highs, lows = groups.max(axis=1, keepdims=True), groups.min(axis=1, keepdims=True)
        candidates = self._candidates(np.where(highs > -lows, highs, lows))
        best = next(candidates)

        def error_of(scales: Floats) -> Floats:
            """In units of the first candidate, so that squares stay finite."""
            x = groups / scales
            x -= self.nearest(x.copy())
            error: Floats = importance @ np.square(x, out=x) * np.square(scales / unit)
            return error

        unit = best
        least = error_of(best)
        for scales in candidates:
            error = error_of(scales)
            best, least = np.where(error < least, scales, best), np.minimum(error, least)
        return best[:, 0]


class _Integers(Grid):
    """There is one more level below zero than above. A scale takes the sign that gives it to the group's extreme."""

    scale_dtype = ml_dtypes.bfloat16

    def nearest(self, x: Floats) -> Floats:
        half = 1 << self.bits - 1
        np.minimum(np.maximum(np.rint(x, out=x), -half, out=x), half - 1, out=x)
        return x

    def weight(self, packed: Packed, columns: int) -> Weight:
        size = self.group_size or -1
        return Weight.from_integers(packed.codes, packed.scales, bits=self.bits, group_size=size, columns=columns)

    def _candidates(self, extremes: Floats) -> Iterator[Floats]:
        half = 1 << self.bits - 1
        for shift in (0, -1, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1, 1.5, 2) if self.bits == 4 else (0, -1):
            scales = (extremes / np.float32(-half - shift)).astype(self.scale_dtype).astype(np.float32)
            yield np.where(np.abs(scales) < _TINY, _TINY, scales)

    def _codes(self, levels: Floats) -> NDArray[Any]:
        return pack_signed(levels.astype(np.int8, order="C"), self.bits)


class _Minifloats(Grid):
    """Levels are E2M1 or E4M3."""

    def __init__(self, scheme: Scheme) -> None:
        super().__init__(scheme)
        self._dtype, self._fraction_bits, self._least_normal, self._top = (
            (ml_dtypes.float4_e2m1fn, 1, 1.0, 6.0) if self.bits == 4 else (ml_dtypes.float8_e4m3fn, 3, 2.0**-6, 448.0)
        )

    def nearest(self, x: Floats) -> Floats:
        """Adding a number whose last place is the levels' spacing rounds several times as fast as a cast."""
        np.minimum(np.maximum(x, -self._top, out=x), self._top, out=x)
        large = (x.view(np.uint32) & 0x7F800000).view(np.float32)
        np.maximum(large, self._least_normal, out=large)
        large *= 1.5 * 2 ** (23 - self._fraction_bits)
        x += large
        x -= large
        return x

    def _codes(self, levels: Floats) -> NDArray[Any]:
        codes = levels.astype(self._dtype, order="C").view(np.uint8)
        return join_nibbles(codes) if self.bits == 4 else codes


class _Nvfp4(_Minifloats):
    scale_dtype = ml_dtypes.float8_e4m3fn
    _SCALES = np.arange(0x7F, dtype=np.uint8).view(scale_dtype).astype(np.float32)

    def multiplier(self, peak: float) -> np.float32:
        return np.float32(max(peak / (self._top * float(self._SCALES[-1])), float(_TINY)))

    def weight(self, packed: Packed, columns: int) -> Weight:
        return Weight.from_nvfp4(packed.codes, packed.scales, float(packed.multipliers[0]))

    def _candidates(self, extremes: Floats) -> Iterator[Floats]:
        ratios = np.minimum(np.abs(extremes) / self._top, self._SCALES[-1])
        codes = ratios.astype(self.scale_dtype).view(np.uint8).astype(np.intp)
        for step in (0, -2, -1, 1, 2, 3, 4, 5, 6):
            yield self._SCALES[1:].take(codes + (step - 1), mode="clip")


class _Mx(_Minifloats):
    scale_dtype = ml_dtypes.float8_e8m0fnu

    def weight(self, packed: Packed, columns: int) -> Weight:
        return (Weight.from_mxfp4 if self.bits == 4 else Weight.from_mxfp8)(packed.codes, packed.scales)

    def _candidates(self, extremes: Floats) -> Iterator[Floats]:
        """The least power of two that clips nothing, and half of it."""
        ratios = np.maximum(np.abs(extremes) / self._top, 2 * _TINY)
        scales = (ratios.view(np.uint32) + 0x7FFFFF & 0x7F800000).view(np.float32)
        yield from (scales, scales / np.float32(2))


class _Fp8(_Minifloats):
    scale_dtype = np.float32

    def weight(self, packed: Packed, columns: int) -> Weight:
        return Weight.from_fp8(packed.codes, packed.scales)

    def _candidates(self, extremes: Floats) -> Iterator[Floats]:
        """Any of these clips nothing, but a row's most important weights fall closer to the levels of some."""
        for step in range(8):
            yield np.maximum(np.abs(extremes) / np.float32(self._top * 2 ** (-step / 8)), _TINY)
