"""Slicing and joining, with every code and scale kept as it is."""

from collections.abc import Sequence
from dataclasses import replace
from math import lcm
from typing import Any

import numpy as np

from nybble._checks import integer
from nybble.weights import marks
from nybble.weights.fields import Fields, Host, Kind, take
from nybble.weights.gguf_types import block_types
from nybble.weights.packing import Meta, check_arrays, layouts

_TILE_ROWS = 8


def sliced(fields: Fields, axis: int, start: int, stop: int) -> Fields:
    rank = len(fields.shape)
    axis = integer("axis", axis, -rank, rank - 1) % rank
    size = fields.shape[axis]
    start = integer("start", start, 0, size - 1)
    stop = integer("stop", stop, start + 1, size)
    # With a g_idx, or with one scale for the row, every column keeps its scale wherever the cut falls.
    kind = fields.kind
    step = lcm(kind.packing, kind.group if kind.group and fields.g_idx is None else 1)
    if axis == rank - 1 and kind.format not in block_types() and (start % step or (stop % step and stop != size)):
        raise ValueError(f"columns {start} to {stop} cut a group of this {kind.format} weight; use multiples of {step}")
    return taken(fields, axis, np.arange(start, stop))


def taken(fields: Fields, axis: int, indices: Host) -> Fields:
    """These entries of an axis. Columns must ascend, and may cut groups, which only GGUF's export can then hold."""
    shape = (*fields.shape[:axis], len(indices), *fields.shape[axis + 1 :])
    if axis < len(shape) - 1:
        codes, records, multipliers = (
            take(x, indices, axis) for x in (fields.codes, fields.records, fields.multipliers)
        )
        return replace(fields, shape=shape, codes=codes, records=records, multipliers=multipliers)
    if fields.kind.format in block_types():
        return _of_blocks(fields, shape, indices)
    groups = fields.g_idx
    if groups is None and fields.kind.group:  # packing drops them again if the cuts fall between groups
        groups = np.arange(fields.shape[-1], dtype=np.int32) // fields.kind.group
    codes = take(fields.codes, indices, axis)
    return replace(fields, shape=shape, codes=codes, g_idx=None if groups is None else groups[indices])


def _of_blocks(fields: Fields, shape: tuple[int, ...], columns: Host) -> Fields:
    """A code may stand for several columns, and a record has scales by position, so groups stay whole."""
    kind, places = fields.kind, columns if fields.used is None else fields.used[columns]
    groups, group_of_each = np.unique(places // kind.group, return_inverse=True)
    codes = take(fields.codes.reshape(*fields.records.shape[:-1], -1), groups, len(shape) - 1)
    records = take(fields.records, groups, len(shape) - 1)
    kept = replace(fields, shape=shape, codes=codes.reshape(*shape[:-1], -1), records=records)
    if not kind.is_cut and len(np.unique(places // kind.packing)) * kind.packing == len(places):
        return kept
    used = (group_of_each * kind.group + places % kind.group).astype(np.int32)
    return replace(kept, kind=kind._replace(packing=1, is_cut=True), used=used)


def taken_packed(meta: Meta, arrays: Sequence[Host], axis: int, indices: Host) -> tuple[Meta, list[Host]] | None:
    """As `taken`, if they are whole tiles or blocks. Those are packed each on its own, so this only copies bytes."""
    (data, factors, *order), width, kind = arrays, layouts()[meta.layout].columns, meta.kind
    if axis == len(meta.shape) - 2:
        unit = _TILE_ROWS
    elif axis == len(meta.shape) - 1 and not (order or kind.is_cut):
        unit = lcm(width, kind.group or 1, kind.packing)
    else:
        return None
    if not np.array_equal(indices, (indices[::unit, None] // unit * unit + np.arange(unit)).ravel()):
        return None
    step = _TILE_ROWS if axis == len(meta.shape) - 2 else width
    meta = meta._replace(shape=(*meta.shape[:axis], len(indices), *meta.shape[axis + 1 :]))
    factors = factors.take(indices, axis) if axis == len(meta.shape) - 2 else factors
    return meta, [data.take(indices[::step] // step, axis), marks.marked(factors, meta.mark), *order]


def joined(parts: Sequence[Fields], axis: int) -> Fields:
    first, rank = parts[0], len(parts[0].shape)
    axis = integer("axis", axis, -rank, rank - 1) % rank
    if axis == rank - 1:
        raise ValueError("axis is that of the columns, but weights join along their rows (-2) or as a stack (-3)")
    return replace(
        first,
        shape=_joined_shape([(part.kind, part.shape, part.placement) for part in parts], axis),
        codes=np.concatenate([part.codes for part in parts], axis),
        records=np.concatenate([part.records for part in parts], axis),
        multipliers=np.concatenate([part.multipliers for part in parts], axis),
    )


def stacked(parts: Sequence[tuple[Meta, Sequence[Host]]]) -> tuple[Meta, list[Host]]:
    """Each matrix of a stack is packed on its own, so matrices and stacks join without being unpacked."""
    for meta, arrays in parts:
        check_arrays(meta, arrays)
    outlines = [(meta.kind, (1, *meta.shape)[-3:], arrays[3] if meta.ordered else None) for meta, arrays in parts]
    shape, (meta, first) = _joined_shape(outlines, 0), parts[0]
    data = np.concatenate([np.array(arrays[0], copy=None, ndmin=4) for _, arrays in parts])
    factors = np.concatenate([np.array(arrays[1], copy=None, ndmin=3) for _, arrays in parts])
    return meta._replace(shape=shape), [data, factors, *map(np.array, first[2:])]


def _joined_shape(parts: Sequence[tuple[Kind, tuple[int, ...], Any]], axis: int) -> tuple[int, ...]:
    """Of weights with these kinds, shapes and g_idx, if they can be joined."""
    first_kind, first_shape, first_g_idx = parts[0]
    before, after = first_shape[:axis], first_shape[axis + 1 :]
    for i, (kind, shape, g_idx) in enumerate(parts):
        if kind != first_kind:
            raise ValueError(f"weights[{i}] is {describe(kind)}, but weights[0] is {describe(first_kind)}")
        if (shape[:axis], shape[axis + 1 :]) != (before, after):
            raise ValueError(f"weights[{i}] has shape {shape}, but must match {first_shape} except on axis {axis}")
        if not np.array_equal(g_idx, first_g_idx):
            raise ValueError(f"weights[{i}] has another g_idx than weights[0], but a Weight has one order of columns")
    return (*before, sum(shape[axis] for _, shape, _ in parts), *after)


def describe(kind: Kind) -> str:
    options = [f"groups of {kind.group}" if kind.group else "", kind.scale_dtype and f"{kind.scale_dtype} scales"]
    options += [f"{32 // kind.packing} bits, version {kind.version}"] if kind.format == "gptq" else []
    options += ["cut inside its blocks"] if kind.is_cut else []
    return f"{kind.format} ({', '.join(filter(None, options))})" if any(options) else kind.format
