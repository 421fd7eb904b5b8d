"""E4M3 codes with a float scale for the tensor, for each row, or for each block."""

from collections.abc import Sequence

import numpy as np

from nybble import frameworks
from nybble._checks import integer, show
from nybble.frameworks import Array
from nybble.weights import arguments
from nybble.weights.fields import (
    Export,
    Fields,
    Host,
    Kind,
    as_records,
    ceil_div,
    from_records,
    ones,
    shared_multipliers,
)

FP8 = Kind("fp8", "e4m3_fp32_128")
_BLOCK = 128


def read(codes: Array, scales: object, block_size: Sequence[int] | None = None) -> Fields:
    elements, values = arguments.e4m3_bytes("codes", codes), _scale_values(scales)
    shape = elements.shape
    arguments.check_matrices("codes", shape)
    if block_size is None and values.shape in arguments.multiplier_shapes(shape):
        records = as_records(ones(shape)[..., None])
        return Fields(FP8, shape, elements, records, arguments.row_multipliers("scales", values, shape))
    height, width = (_BLOCK, _BLOCK) if block_size is None else _read_block_size(block_size)
    because = f"blocks of {height} x {width} in a weight of shape {shape}"
    because += "; or give one scale, one for each row, or another block_size" if block_size is None else ""
    grid = (*shape[:-2], ceil_div(shape[-2], height), ceil_div(shape[-1], width))
    arguments.check_shape("scales", values, grid, because)
    by_row = values.take(np.arange(shape[-2]) // height, axis=-2)
    return Fields(FP8._replace(group=width), shape, elements, as_records(by_row), ones(shape))


def write(fields: Fields) -> Export:
    if not fields.kind.group:
        return {"codes": fields.codes, "scales": shared_multipliers(fields.multipliers)}
    # Slicing or joining rows can leave the usual grid. Lower blocks then hold the same values.
    scales = from_records(fields.records, "float32")
    changes = np.nonzero((scales[..., 1:, :] != scales[..., :-1, :]).any(axis=-1))[-1] + 1
    height = int(np.gcd.reduce(changes, initial=_BLOCK))
    return {"codes": fields.codes, "scales": scales[..., ::height, :], "block_size": [height, fields.kind.group]}


def _scale_values(scales: object) -> Host:
    if frameworks.is_array(scales) and frameworks.dtype_name(scales) in ("float8_e8m0fnu", "uint8"):
        return np.asarray(np.ldexp(np.float32(1), arguments.e8m0_bytes("scales", scales).astype(np.int32) - 127))
    return arguments.float_scales("scales", scales)


def _read_block_size(block_size: object) -> tuple[int, int]:
    if not isinstance(block_size, tuple | list) or len(block_size) != 2:
        raise TypeError(f"block_size is {show(block_size)}, but must be (rows, columns)")
    height, width = (integer("block_size", size, 1, 2**30) for size in block_size)
    if width % _BLOCK:
        raise ValueError(f"block_size is {show(block_size)}, but its columns must be a multiple of {_BLOCK}")
    return height, width
