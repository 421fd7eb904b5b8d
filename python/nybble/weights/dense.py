"""Unquantized matrices."""

import numpy as np

from nybble.frameworks import Array
from nybble.runtime.dtypes import dtype_named
from nybble.weights.arguments import check_matrices, on_host
from nybble.weights.fields import Export, Fields, Kind, ones

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def read(matrix: Array) -> Fields:
    array = on_host("matrix", matrix, DTYPES.values())
    check_matrices("matrix", array.shape)
    name = next(name for name, dtype in DTYPES.items() if dtype == array.dtype.name)
    records = np.empty((*array.shape[:-1], 1, 0), np.uint8)
    return Fields(Kind(name, name), array.shape, array.view(f"u{array.itemsize}"), records, ones(array.shape))


def write(fields: Fields) -> Export:
    return {"matrix": fields.codes.view(dtype_named(DTYPES[fields.kind.format]))}
