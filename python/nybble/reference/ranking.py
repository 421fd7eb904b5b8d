"""The best of many values, and the logits of a head.

A ranking goes by falling value, with NaN below minus infinity, and then by rising id.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.reference.types import Floats

Ids = NDArray[np.integer[Any]]

ID_LIMIT = 2**31 - 1


def best_columns(values: Floats, ids: Ids, k: int) -> NDArray[np.intp]:
    """Where the best `k` of each row of ``values [M, V]`` are, and -1 once the entries with a valid id run out."""
    ids = np.broadcast_to(ids, values.shape)
    dropped = (ids < 0) | (ids >= ID_LIMIT)
    order = np.lexsort((ids, -values, dropped))[:, :k]  # NumPy sorts NaN last
    columns = np.full((len(values), k), -1)
    columns[:, : order.shape[1]] = np.where(np.take_along_axis(dropped, order, 1), -1, order)
    return columns


def take(array: NDArray[Any], columns: Ids, missing: float) -> NDArray[Any]:
    """``array[t, columns[t, j]]``, or `missing` for a column out of range. A vector serves every row."""
    rows = np.broadcast_to(array, (len(columns), array.shape[-1]))
    inside = (columns >= 0) & (columns < rows.shape[1])
    taken = np.full(columns.shape, missing, array.dtype)
    taken[inside] = rows[np.nonzero(inside)[0], columns[inside]]
    return taken


def topk(values: Floats, ids: Ids, k: int) -> tuple[Floats, Ids, NDArray[np.intp]]:
    """The best values, their ids and their columns."""
    columns = best_columns(values, ids, k)
    return np.fmax(take(values, columns, -np.inf), -np.inf), take(ids, columns, -1), columns


def logits(x: Floats, matrix: Floats) -> Floats:
    """``x @ matrix.T``. BLAS sums some rows in another order than the rest, and so would break exact ties."""
    y: Floats = np.einsum("mk,vk->mv", np.ascontiguousarray(x), np.ascontiguousarray(matrix))
    return y


def head_topk(x: Floats, matrix: Floats, k: int, first_id: int) -> tuple[Floats, Ids]:
    return topk(logits(x, matrix), first_id + np.arange(len(matrix)), k)[:2]


def indexed_logits(x: Floats, matrix: Floats, ids: Ids, first_id: int) -> Floats:
    y = np.zeros((len(x), ids.shape[-1]), np.float32)
    for t, rows in enumerate(np.broadcast_to(rows_of(ids, first_id, len(matrix)), y.shape)):
        y[t, rows >= 0] = logits(x[t : t + 1], matrix[rows[rows >= 0]].astype(np.float32))[0]
    return y


def rows_of(ids: Ids, first_id: int, count: int) -> Ids:
    """The place of each id in a shard of `count` rows, or -1."""
    return np.where((ids >= first_id) & (ids < first_id + count), ids.astype(np.int64) - first_id, -1)
