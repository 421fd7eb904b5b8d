"""Rows by their numbers: an embedding lookup, or the hidden states of each sequence's last token."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import number
from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Shape, Traits
from nybble.dispatch.options import DTYPES, checked, dtype_code, float_bits, float_from
from nybble.frameworks import Array
from nybble.weights import Weight

_LARGEST_SCALE = 1e30


def gather_rows(
    table: Array | Weight,
    ids: Array,
    *,
    scale: float = 1.0,
    out_dtype: Any = None,
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """Compute ``scale * table[ids]``, which is ``[T, K]``. Of a `Weight`, only those rows are dequantized.

    Args:
        table: An ``[N, K]`` weight of any format, or an array in bfloat16, float16 or float32 with any strides.
        ids: int32 or int64 ``[T]``. An id out of range gives a row of zeros.
        scale: Multiplies the rows in float32, before they are rounded.
        out_dtype: By default that of ``out``, or else of ``table``, which for a weight is float32.
        out, stream: As for `linear`.
    """
    return call(*gather_arguments(table, ids, scale=scale, out_dtype=out_dtype, out=out), out=out, stream=stream)[0]


def gather_arguments(
    table: Array | Weight, ids: Array, *, scale: object = 1.0, out_dtype: Any = None, out: Array | None = None
) -> tuple[str, list[Array], tuple[int, ...]]:
    """The name, the arrays and the integers of the native op."""
    op, bits = "gather_rows", float_bits(number("gather_rows: scale", scale, -_LARGEST_SCALE, _LARGEST_SCALE))
    if not isinstance(table, Weight):
        return op, checked(op, ids=ids, table=table), (dtype_code(op, out_dtype, out, table), bits)
    dtype = dtype_code(op, "float32" if out_dtype is None and out is None else out_dtype, out, ids)
    return "gather_weight_rows", [*checked(op, ids=ids), *table._native], (dtype, bits, *table._integers)


def _gather_rows(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    ids, table = arrays
    y, exists = np.zeros((len(ids), table.shape[1]), np.float32), (ids >= 0) & (ids < len(table))
    y[exists] = table[ids[exists]]
    return (y * np.float32(float_from(integers[1])),)


def _sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    columns = shapes[1][-1:] if len(integers) == 2 else (integers[4],)
    return [((*shapes[0][:1], *columns), DTYPES[integers[0]])]


TRAITS["gather_rows"] = Traits(sizes=_sizes, reference=_gather_rows)
TRAITS["gather_weight_rows"] = Traits(sizes=_sizes)
