"""Multiplication by a weight matrix, in float32."""

from functools import cache

import numpy as np

from nybble.reference.types import Floats

_FEW_ROWS, _SOME_ROWS, _BLOCK_VALUES = 8, 64, 1 << 19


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
    """A GEMM repacks the matrix, which for a few rows takes longer than multiplying.

    So each row has a GEMV, of a block that stays in the cache, but that is large enough for BLAS to use its threads.
    For some more rows, the repacking is cheaper with the matrix on the left.
    """
    if _FEW_ROWS < len(rows) <= _SOME_ROWS:
        _warm_up()
        return np.ascontiguousarray((matrix @ rows.T).T)
    if not 1 < len(rows) <= _FEW_ROWS or not matrix.size:
        return rows @ matrix.T
    step = max(_BLOCK_VALUES // matrix.shape[1], 1)
    return np.hstack([matrix[start : start + step] @ rows[:, :, None] for start in range(0, len(matrix), step)])[..., 0]


@cache
def _warm_up() -> None:
    """OpenBLAS's narrow GEMMs take up to half as long again until a wide one has touched its buffers."""
    np.ones((_SOME_ROWS, 512), np.float32) @ np.ones((512, 2048), np.float32)
