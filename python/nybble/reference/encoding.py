"""The codes and the scales of ``[M, K]`` activations in low-bit formats. A short last group is padded with zeros."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.reference.rounding import e4m3, in_groups, joined, mxfp8_parts, nvfp4_parts, peaks, q8_1_parts
from nybble.reference.types import Floats
from nybble.runtime.dtypes import dtype_named

Bytes = NDArray[np.uint8]

_LARGEST_CODES = {"fp8": np.float32(448), "int8": np.float32(127)}
_LEAST_SCALES = {"fp8": 1 / (448 * 512), "int8": 2.0**-23}


def encode_static(x: Floats, format: str, scale: Floats) -> NDArray[Any]:
    """For "fp8" and "int8"."""
    z = x * np.reciprocal(scale)
    return _bytes_of(e4m3(z), "float8_e4m3fn") if format == "fp8" else _int8(np.rint(z))


def encode_scaled(
    x: Floats, format: str, group: int, *, power_of_two: bool, limit: float = np.inf, least: float | None = None
) -> tuple[NDArray[Any], Floats]:
    """As `encode_static`, with the scale that puts each group's peak at the top of the range."""
    groups = in_groups(x, group)
    scales = np.maximum(np.minimum(peaks(groups) / _LARGEST_CODES[format], limit), least or _LEAST_SCALES[format])
    if power_of_two:
        scales = np.exp2(np.ceil(np.log2(scales, dtype=np.float64))).astype(np.float32)
    return joined(encode_static(groups, format, scales), x), scales[..., 0]


def encode_mxfp8(x: Floats) -> tuple[Bytes, Bytes]:
    levels, powers = mxfp8_parts(x)
    return joined(_bytes_of(levels, "float8_e4m3fn"), x), exponents(powers[..., 0])


def encode_nvfp4(x: Floats, scale: Floats) -> tuple[Bytes, Bytes]:
    levels, steps = nvfp4_parts(x * np.reciprocal(scale))
    nibbles = joined(_bytes_of(levels, "float4_e2m1fn"), x)
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4, _bytes_of(steps[..., 0], "float8_e4m3fn")


def encode_q8_1(x: Floats) -> Bytes:
    """Each 32 values become their step and their sum in float16, and their codes.

    The step and the sum saturate, unless one of the values is infinite.
    """
    groups = in_groups(x, 32)
    limit = np.where(peaks(groups) < np.inf, np.finfo(np.float16).max, np.float32(np.inf))
    sums = groups.sum(-1, np.float64, keepdims=True).clip(-limit, limit).astype(np.float32)
    levels, steps = q8_1_parts(x)
    header = _bytes_of(np.concatenate([steps, sums], -1), "float16")
    return np.concatenate([header, _int8(levels).view(np.uint8)], -1).reshape(len(x), 36 * groups.shape[1])


def exponents(powers: Floats, multiple: int = 1) -> Bytes:
    """Powers of two as E8M0, padded with zeros to a `multiple` of columns."""
    return _padded((powers.view(np.uint32) >> 23).astype(np.uint8), 1, multiple)


def in_tiles(scales: Bytes) -> Bytes:
    """The "128x4" layout of ``[..., rows, groups]``."""
    padded = _padded(scales, 128, 4)
    *batch, rows, groups = padded.shape
    return padded.reshape(*batch, rows // 128, 4, 32, groups // 4, 4).swapaxes(-4, -2).reshape(padded.shape)


def _padded(x: Bytes, rows: int, columns: int) -> Bytes:
    return np.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -x.shape[-2] % rows), (0, -x.shape[-1] % columns)])


def _bytes_of(x: Floats, dtype: str) -> Bytes:
    return x.astype(dtype_named(dtype), order="C").view(np.uint8)


def _int8(x: NDArray[Any]) -> NDArray[np.int8]:
    return np.where(np.isnan(x), 0, x.clip(-127, 127)).astype(np.int8)
