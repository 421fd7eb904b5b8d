"""compressed-tensors' "dense" format: floats beside their scales, which that library rounds at every use."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import integer, show
from nybble.checkpoint.schemes import Settings
from nybble.runtime.dtypes import dtype_named
from nybble.weights.arguments import FLOATS, check_dtype, check_shape, finite

_FLOAT_CODES = {4: ("float4_e2m1fn", 6), 8: ("float8_e4m3fn", 448)}  # with their largest values
_Array = NDArray[Any]


def rounded(
    matrix: _Array,
    scales: _Array,
    zeros: _Array | None,
    divisor: _Array | None,
    g_idx: _Array | None,
    settings: Settings,
) -> _Array:
    """The nearest values on the scales' grid. Each step has the library's dtype, since that decides near ties."""
    check_dtype("weight_scale", scales, FLOATS)
    if divisor is not None:
        scales = scales.astype(np.float32) / divisor.astype(np.float32)
    if not finite("weight_scale", scales).all():
        raise ValueError("weight_scale holds 0, but it divides the weights")
    dtype = matrix.dtype if matrix.dtype == scales.dtype else np.dtype(np.float32)

    def spread(name: str, values: _Array) -> _Array:
        return _spread(name, values.astype(dtype), matrix.shape, g_idx, settings)

    steps = spread("weight_scale", scales)
    offsets = spread("weight_zero_point", np.zeros(1) if zeros is None else zeros)
    codes = _nearest_codes((matrix.astype(dtype) / steps + offsets).astype(np.float32), settings)
    values: _Array = (codes.astype(dtype) - offsets) * steps
    return values.astype(matrix.dtype)


def _nearest_codes(values: _Array, settings: Settings) -> _Array:
    kind, bits = settings.get("type", "int"), integer("num_bits", settings.get("num_bits", 8), 2, 8)
    if kind == "int":
        return values.clip(-(1 << bits - 1), (1 << bits - 1) - 1).round()
    if kind != "float" or bits not in _FLOAT_CODES:
        raise ValueError(f"its type is {show(kind)} of {bits} bits, but must be int, or float of 4 or 8 bits")
    dtype, largest = _FLOAT_CODES[bits]
    return values.clip(-largest, largest).astype(dtype_named(dtype))


def _spread(name: str, values: _Array, shape: tuple[int, ...], g_idx: _Array | None, settings: Settings) -> _Array:
    """From a value for each row, group or block to an array that broadcasts against the matrix."""
    if values.size == 1:
        return values.reshape(())
    *stack, rows, columns = shape
    group = settings.get("group_size")
    block = settings.get("block_structure") or [1, columns if group in (None, -1) else group]
    height, width = (integer("the size of a group or block", size, 1) for size in block)
    check_shape(name, values, (*stack, -(-rows // height), -(-columns // width)), f"blocks of {height} x {width}")
    groups = np.arange(columns) // width
    if g_idx is not None and g_idx.max() >= 0:  # it is all -1 until calibration finds an order
        if not np.array_equal(np.sort(g_idx), groups):
            raise ValueError(f"weight_g_idx does not put the {columns} columns into groups of {width}")
        groups = g_idx
    return values.take(np.arange(rows) // height, axis=-2).take(groups, axis=-1)
