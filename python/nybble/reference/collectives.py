"""Collectives, in float32. Each takes a list with one array of every rank, in the order of the ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.reference.types import Floats

BLOCK = 32


def coded(x: Floats, bits: int) -> Floats:
    """What is left of `x` once it was sent as integers of so many bits, with a scale for each block of flat values."""
    blocks = np.pad(x.ravel(), (0, -x.size % BLOCK)).reshape(-1, BLOCK)
    peaks, largest = np.abs(blocks).max(axis=1, keepdims=True), np.float32(2 ** (bits - 1) - 1)
    codes = np.rint(blocks / np.where(peaks > 0, peaks, 1) * largest)
    values: Floats = np.multiply(codes, peaks / largest)
    return values.ravel()[: x.size].reshape(x.shape)


def all_reduce(xs: Sequence[Floats]) -> Floats:
    return sum(xs[1:], start=xs[0])


def sum_of_squares(x: Floats) -> Floats:
    squares: Floats = np.sum(x * x, axis=-1, keepdims=True)
    return squares


def sharded_rms_norm(
    x: Floats, weight: Floats | None, squares: Sequence[Floats], widths: Sequence[int], *, eps: float, offset: float
) -> Floats:
    """One rank's columns, given the `sum_of_squares` and the number of columns of each."""
    mean = (all_reduce(squares) / sum(widths)).astype(np.float32)
    y: Floats = np.divide(x, np.sqrt(mean + eps))
    return y if weight is None else y * (offset + weight)


def all_argmax(values: Sequence[Floats], ids: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """The id of each row's highest value. NaN loses to any number, and of equals the lowest id wins. A negative id does
    not count, and a row with no other gives -1."""
    value, candidates = np.stack(values), np.stack(ids)
    is_nan, is_absent = np.isnan(value), candidates < 0
    order = np.lexsort((candidates, np.where(is_nan, 0, -value), is_nan, is_absent), axis=0)
    winners: NDArray[Any] = np.maximum(np.take_along_axis(candidates, order[:1], axis=0)[0], -1)
    return winners
