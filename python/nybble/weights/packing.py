"""Between `Fields` and the arrays that the kernels read."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from nybble import _core
from nybble.dispatch import call
from nybble.weights import marks
from nybble.weights.fields import Fields, Host, Kind, ceil_div, group_count, padded, round_up

# Bytes of a record, in the layouts where that is not all that a block has.
_RECORD_BYTES = {
    **dict.fromkeys(("e2m1_e4m3_16", "e2m1_e8m0_32", "e4m3_e8m0_32"), 1),
    **dict.fromkeys(("e2m1_fp16_16", "q2_0", "q5_0", "iq4_nl"), 2),
    **dict.fromkeys(("int4_32", "int4_zeros_32", "int8_32", "q4_1", "q5_1"), 4),
    **dict.fromkeys(("int4_fp32_32", "int8_fp32_32", "int4_fp32_128"), 5),
}
# The same codes with one record to a block.
_COARSER = {"int4_32": "int4_128", "int4_fp32_32": "int4_fp32_128", "e2m1_fp16_16": "e2m1_fp16_128"}
# A block of WideZeroPoints has its four scales first and then its four zero points.
_WIDE_BYTES = np.argsort(np.arange(20) % 5 == 4, kind="stable")


class Meta(NamedTuple):
    """All of a Weight but its arrays, which are data and factors and then, if `ordered`, order and placement."""

    kind: Kind
    shape: tuple[int, ...]
    layout: int
    ordered: bool = False

    @property
    def integers(self) -> tuple[int, ...]:
        return self.layout, self.shape[-2], self.shape[-1], int(self.ordered)

    @property
    def mark(self) -> int:
        return marks.mark_of(layouts()[self.layout], self.kind, self.shape)


@cache
def layouts() -> list[_core.Layout]:
    return _core.layouts()


def choose_layout(kind: Kind, g_idx: Host | None = None) -> int:
    """The kind's layout, or a smaller one where no run of 128 stored columns has two scales."""
    name = kind.layout
    if name in _COARSER and not np.any((kind.group if g_idx is None else np.bincount(g_idx)[:-1]) % 128):
        name = _COARSER[name]
    return [layout.name for layout in layouts()].index(name)


def pack(fields: Fields) -> tuple[Meta, tuple[Host, ...]]:
    fields = _with_plain_groups(fields)
    g_idx, codes = fields.g_idx, fields.codes
    has_gaps = fields.used is not None and fields.used[-1] >= len(fields.used)
    meta = Meta(fields.kind, fields.shape, choose_layout(fields.kind, g_idx), g_idx is not None or bool(has_gaps))
    layout = layouts()[meta.layout]
    groups = _group_of_each_slot(meta, g_idx, codes.shape[-1] * layout.code_width)
    slots = _slots_per_block(layout)
    blocks = ceil_div(len(groups), slots)
    extras: tuple[Host, ...] = ()
    if g_idx is not None:
        order = _order(g_idx, layout.columns // slots, blocks * layout.columns)
        codes, extras = codes.take(order, axis=-1) * (order >= 0), (order, g_idx)
    elif fields.used is not None and has_gaps:  # the other columns stay where their scales are, and meet zeros
        extras = np.full(blocks * layout.columns, -1, np.int32), fields.used
        extras[0][fields.used] = np.arange(len(fields.used))
    codes = padded(codes, blocks * layout.columns // layout.code_width)
    scales = padded(fields.records.take(groups, axis=-2), blocks * slots, axis=-2)
    scales = padded(scales.reshape(*meta.shape[:-1], blocks, -1), layout.scale_bytes)
    if layout.name.endswith("_fp32_32"):
        scales = scales[..., _WIDE_BYTES]
    arguments = [np.require(array, requirements=("C", "A")) for array in (codes, scales, fields.multipliers)]
    data, factors = call("pack", arguments, [meta.layout])
    return meta, (data, marks.marked(factors, meta.mark), *extras)


def check_arrays(meta: Meta, arrays: Sequence[Host]) -> None:
    """A framework can map a function over the arrays of a pytree."""
    if arrays[0].shape[:-3] != meta.shape[:-2]:
        raise ValueError(f"the arrays inside a Weight of shape {meta.shape} have been stacked or sliced")


def unpack(meta: Meta, arrays: Sequence[Host]) -> Fields:
    layout = layouts()[meta.layout]
    codes, scales = call("unpack", list(arrays[:3]), list(meta.integers))
    check_arrays(meta, arrays)
    rows, columns = meta.shape[-2:]
    g_idx, used = arrays[3] if meta.ordered else None, None
    if meta.kind.is_cut:
        g_idx, used = None, np.arange(columns, dtype=np.int32) if g_idx is None else g_idx
        columns = round_up(int(used[-1]) + 1, meta.kind.group)
    if g_idx is None:
        codes = codes[..., : columns // layout.code_width]
    else:
        codes = codes.take(np.argsort(arrays[2])[-columns:], axis=-1)
    slots = _slots_per_block(layout)
    if layout.name.endswith("_fp32_32"):
        scales = scales[..., np.argsort(_WIDE_BYTES)]
    records = scales.reshape(*meta.shape[:-1], scales.shape[-2] * slots, layout.scale_bytes // slots)
    records = records[..., : _RECORD_BYTES.get(layout.name)]
    _, first_slots = np.unique(_group_of_each_slot(meta, g_idx, columns), return_index=True)
    records = records.take(first_slots, axis=-2)
    return Fields(meta.kind, meta.shape, codes, records, arrays[1][..., :rows, 0], g_idx, used)


def _slots_per_block(layout: _core.Layout) -> int:
    """A slot is a run of stored columns with a record of its own. A wider group repeats its record."""
    return layout.scale_bytes // _RECORD_BYTES[layout.name] if layout.name in _RECORD_BYTES else 1


def _group_of_each_slot(meta: Meta, g_idx: Host | None, columns: int) -> Host:
    layout = layouts()[meta.layout]
    width = layout.columns // _slots_per_block(layout)
    if g_idx is None:
        return np.arange(0, columns, width) // (meta.kind.group or columns)
    sizes = np.bincount(g_idx)
    return np.repeat(np.arange(len(sizes)), -(-sizes // width))


def _order(g_idx: Host, width: int, stored_columns: int) -> Host:
    """The true column of each stored one. Each group starts a slot, and -1 fills the gaps."""
    sizes = np.bincount(g_idx)
    gaps = -sizes % width
    order = np.full(stored_columns, -1, np.int32)
    order[np.arange(len(g_idx)) + np.repeat(np.cumsum(gaps) - gaps, sizes)] = np.argsort(g_idx, kind="stable")
    return order


def _with_plain_groups(fields: Fields) -> Fields:
    """Without groups that no column uses, and without a g_idx that only counts off the columns."""
    if fields.g_idx is None:
        return fields
    used, g_idx = np.unique(fields.g_idx, return_inverse=True)
    columns, group = len(g_idx), fields.kind.group
    in_runs = len(used) == group_count(columns, group) and (g_idx == np.arange(columns) // (group or columns)).all()
    return replace(
        fields, records=fields.records.take(used, axis=-2), g_idx=None if in_runs else g_idx.astype(np.int32)
    )
