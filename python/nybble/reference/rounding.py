"""Activations in low-bit formats. Each is float32 values, and a scale for each row that multiplies a GEMM's sums."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.reference.types import Floats
from nybble.runtime.dtypes import dtype_named

_E2M1_MAX, _E4M3_MAX, _INT8_MAX = np.float32(6), np.float32(448), np.float32(127)
_SMALLEST, _LARGEST = np.float32(2.0**-100), np.float32(2.0**100)  # of a scale, and of a peak that gets one
_ONE = np.ones((), np.float32)


def rounded(x: Floats, dtype: str) -> Floats:
    return x.astype(dtype_named(dtype), copy=False).astype(np.float32, copy=False)


def saturated(x: Floats, dtype: str) -> Floats:
    import ml_dtypes

    finfo: Any = ml_dtypes.finfo  # which has no annotations
    largest = np.float32(finfo(dtype_named(dtype)).max)
    return np.asarray(x.clip(-largest, largest))


def usable(scale: Floats) -> Floats:
    """Checkpoints hold zero or infinity for experts that no calibration token reached."""
    return np.where((scale >= _SMALLEST) & (scale <= _LARGEST), scale, _ONE)


def round_input(x: Floats, format: str | None, scale: Floats | None = None) -> tuple[Floats, Floats]:
    """Without a `scale`, a row of "fp8", "int8" or "nvfp4" gets the one that puts its peak at the top level."""
    if format is None:
        return x, _ONE
    if format == "fp16":  # the power of two that brings a row's peak into [2^14, 2^15)
        powers = np.ldexp(_ONE, np.maximum(np.frexp(peaks(x))[1] - 15, -60))
        return rounded(x / powers, "float16"), powers
    if format == "mxfp8":
        return joined(np.multiply(*mxfp8_parts(x)), x), _ONE
    if format == "q8_1":
        levels, steps = q8_1_parts(x)
        return joined(levels * rounded(steps, "float16"), x), _ONE
    scale = own_scales(x, format) if scale is None else usable(scale)
    z = x * np.reciprocal(scale)
    if format == "int8":
        return np.rint(z.clip(-_INT8_MAX, _INT8_MAX)), scale
    return e4m3(z) if format == "fp8" else joined(np.multiply(*nvfp4_parts(z)), x), scale


def mxfp8_parts(x: Floats) -> tuple[Floats, Floats]:
    """The levels ``[M, G, 32]``, and their scales ``[M, G, 1]``."""
    groups = in_groups(x, 32)
    least = np.maximum(peaks(groups) / _E4M3_MAX, np.float32(2.0**-126))
    powers = np.exp2(np.ceil(np.log2(np.where(least < np.inf, least, 1), dtype=np.float64))).astype(np.float32)
    return e4m3(groups / powers), powers


def nvfp4_parts(x: Floats) -> tuple[Floats, Floats]:
    """The levels ``[M, G, 16]``, and their scales ``[M, G, 1]``."""
    groups = in_groups(x, 16)
    steps = e4m3(peaks(groups) / _E2M1_MAX)
    levels = (groups / np.where(steps == 0, np.inf, steps)).clip(-_E2M1_MAX, _E2M1_MAX)
    return rounded(levels, "float4_e2m1fn"), steps


def q8_1_parts(x: Floats) -> tuple[Floats, Floats]:
    """The levels ``[M, G, 32]``, and their steps ``[M, G, 1]``, which saturate in float16 unless they are infinite."""
    groups = in_groups(x, 32)
    steps = np.where(peaks(groups) < np.inf, saturated(peaks(groups) / _INT8_MAX, "float16"), peaks(groups))
    z = (groups * np.reciprocal(steps, out=np.zeros_like(steps), where=steps != 0)).astype(np.float64)
    return np.trunc(z + np.copysign(0.5, z)).clip(-_INT8_MAX, _INT8_MAX).astype(np.float32), steps


def round_output(y: Floats) -> Floats:
    """To E4M3, with a scale for each 128 columns of a row."""
    values, scales = round_input(in_groups(y, 128), "fp8")
    return joined(values * scales, y)


def unpack_input(
    format: str, codes: NDArray[np.uint8], scales: NDArray[Any], global_scale: Floats | None, *, tiled: bool
) -> tuple[Floats, Floats]:
    """The values of a packed input, and the scales of its rows or of all."""
    if format == "fp8":
        return decoded(codes, "float8_e4m3fn"), scales
    if format == "int8":
        return decoded(codes, "int8"), scales
    if format == "q8_1":
        blocks = np.ascontiguousarray(codes).reshape(len(codes), codes.shape[1] // 36, 36)
        values = decoded(blocks[..., 4:], "int8") * decoded(blocks[..., :2], "float16")
        return values.reshape(len(codes), 32 * blocks.shape[1]), _ONE[None]
    return unpack(format, codes, scales, tiled=tiled), _ONE[None] if global_scale is None else usable(global_scale)


def unpack(format: str, codes: NDArray[np.uint8], scales: NDArray[np.uint8], *, tiled: bool) -> Floats:
    """The values of "nvfp4", short of its global scale, or of "mxfp8"."""
    if format == "nvfp4":
        nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), 2 * codes.shape[1])
        values, group, scale_dtype = decoded(nibbles, "float4_e2m1fn"), 16, "float8_e4m3fn"
    else:
        values, group, scale_dtype = decoded(codes, "float8_e4m3fn"), 32, "float8_e8m0fnu"
    groups = in_groups(values, group)
    rows, count, _ = groups.shape
    if tiled:
        tiles = -(-count // 4)
        scales = scales.reshape(-1, tiles, 32, 4, 4).swapaxes(1, 3).reshape(-1, 4 * tiles)[:rows, :count]
    return joined(groups * decoded(scales, scale_dtype)[..., None], values)


def decoded(codes: NDArray[np.uint8], dtype: str) -> Floats:
    return codes.view(dtype_named(dtype)).astype(np.float32)


def e4m3(x: Floats) -> Floats:
    return rounded(x.clip(-_E4M3_MAX, _E4M3_MAX), "float8_e4m3fn")


def peaks(x: Floats) -> Floats:
    largest: Floats = np.abs(x).max(axis=-1, keepdims=True, initial=0)
    return largest


def own_scales(x: Floats, format: str) -> Floats:
    largest, top = peaks(x), {"fp8": _E4M3_MAX, "int8": _INT8_MAX, "nvfp4": _E4M3_MAX * _E2M1_MAX}[format]
    return np.where(largest < _SMALLEST, _ONE, largest / top)


def in_groups(x: Floats, size: int) -> Floats:
    count = -(-x.shape[1] // size)
    return np.pad(x, [(0, 0), (0, count * size - x.shape[1])]).reshape(len(x), count, size)


def joined(groups: NDArray[Any], like: Floats) -> NDArray[Any]:
    return groups.reshape(len(like), groups.shape[1] * groups.shape[2])[:, : like.shape[1]]
