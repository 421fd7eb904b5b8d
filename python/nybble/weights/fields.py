"""The form in which importers, exporters and slices meet: a code for each column and a record for each group."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Host = NDArray[Any]
Export = dict[str, Any]


class Kind(NamedTuple):
    """A stored format with its options. Weights of one kind can be joined."""

    format: str
    layout: str  # of cuda/formats/layouts.h
    group: int = 0  # columns that share a record; 0 for the whole row
    packing: int = 1  # the format stores columns in runs of this many
    scale_dtype: str = ""  # where the format has a choice
    version: int = 0  # likewise
    is_cut: bool = False  # inside GGUF blocks, of which it has kept the groups that it uses


@dataclass(frozen=True)
class Fields:
    kind: Kind
    shape: tuple[int, ...]  # [..., N, K]
    codes: Host  # [..., N, K], or fewer where a code indexes a vector
    records: Host  # uint8 [..., N, groups, bytes]: a group's part of a struct of cuda/formats/scales.h
    multipliers: Host  # float32 [..., N]
    g_idx: Host | None = None  # int32 [K]: each column's group, where the groups are not runs of columns
    used: Host | None = None  # int32 [K], if the kind is cut: each column's place in the whole groups of `codes`

    @property
    def placement(self) -> Host | None:
        return self.used if self.kind.is_cut else self.g_idx


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def group_count(columns: int, group: int) -> int:
    return ceil_div(columns, group) if group else 1


def padded(array: Host, size: int, axis: int = -1) -> Host:
    """With zeros at the end of an axis."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return np.pad(array, widths) if size > array.shape[axis] else array


def take(array: Host, indices: Host, axis: int) -> Host:
    """As NumPy's, but a view if the indices are one run."""
    if (np.diff(indices) == 1).all():
        return array[(*[slice(None)] * axis, slice(indices[0], indices[-1] + 1))]
    return array.take(indices, axis)


def split_nibbles(pairs: Host) -> Host:
    """Two values for each byte of the last axis, the low nibble first."""
    wide = pairs.astype("<u2", order="C")
    wide |= wide << 4
    wide &= 0x0F0F
    return wide.view(np.uint8)


def join_nibbles(values: Host) -> Host:
    return np.asarray(values[..., ::2] | values[..., 1::2] << 4)


def as_records(scales: Host) -> Host:
    """The bytes of each element, along a new last axis."""
    return np.ascontiguousarray(scales)[..., None].view(np.uint8)


def from_records(records: Host, dtype: str) -> Host:
    return np.ascontiguousarray(records).view(dtype)[..., 0]


def ones(shape: tuple[int, ...]) -> Host:
    """The multipliers of a weight of this shape that has none."""
    return np.ones(shape[:-1], np.float32)


def shared_multipliers(multipliers: Host) -> Host:
    """In the smallest shape that holds them: [] for one value, [E] for one in each matrix, else [..., N, 1]."""
    if (multipliers == multipliers.flat[0]).all():
        return np.array(multipliers.flat[0])
    if (multipliers == multipliers[..., :1]).all():
        return multipliers[..., 0]
    return multipliers[..., None]
