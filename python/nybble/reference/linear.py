"""Multiplication by a weight matrix, in float32."""

import numpy as np

from nybble.reference.types import Floats

_FEW_ROWS, _BLOCK_VALUES = 8, 1 << 16


def linear(x: Floats, scale: Floats | None, matrices: list[Floats], bias: Floats | None) -> Floats:
    """`x @ concatenate(matrices).T * scale + bias`."""
    rows = x.reshape(-1, x.shape[-1])
    products = _times(rows, matrices[0]) if len(matrices) == 1 else np.hstack([_times(rows, each) for each in matrices])
    h: Floats = products.reshape(*x.shape[:-1], products.shape[-1])
    if scale is not None:
        h *= scale
    if bias is not None:
        h += bias
    return h


def _times(rows: Floats, matrix: Floats) -> Floats:
    """BLAS repacks a large matrix, which for a few rows takes longer than multiplying. A block is read as it lies."""
    if not 1 < len(rows) <= _FEW_ROWS or matrix.size <= _BLOCK_VALUES:
        return rows @ matrix.T
    step = max(_BLOCK_VALUES // matrix.shape[1], 1)
    return np.hstack([rows @ matrix[start : start + step].T for start in range(0, len(matrix), step)])
