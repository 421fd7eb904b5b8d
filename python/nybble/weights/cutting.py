"""Slicing and joining, with every code and scale kept as it is."""

from collections.abc import Sequence
from dataclasses import replace
from math import lcm

import numpy as np

from nybble._checks import integer
from nybble.weights.fields import Fields, Kind, ceil_div


def sliced(fields: Fields, axis: int, start: int, stop: int) -> Fields:
    rank = len(fields.shape)
    axis = integer("axis", axis, -rank, rank - 1) % rank
    size = fields.shape[axis]
    start = integer("start", start, 0, size - 1)
    stop = integer("stop", stop, start + 1, size)
    shape = (*fields.shape[:axis], stop - start, *fields.shape[axis + 1 :])
    if axis < rank - 1:
        index = (*[slice(None)] * axis, slice(start, stop))
        codes, records, multipliers = (array[index] for array in (fields.codes, fields.records, fields.multipliers))
        return Fields(fields.kind, shape, codes, records, multipliers, fields.g_idx)

    # With a g_idx, or with one scale for the row, every column keeps its scale wherever the cut falls.
    kind, g_idx = fields.kind, fields.g_idx
    group = kind.group if g_idx is None else 0
    step = lcm(kind.packing, group or 1)
    if start % step or (stop % step and stop != size):
        raise ValueError(f"columns {start} to {stop} cut a group of this {kind.format} weight; use multiples of {step}")
    width = size // fields.codes.shape[-1]
    return replace(
        fields,
        shape=shape,
        codes=fields.codes[..., start // width : stop // width],
        records=fields.records[..., start // group : ceil_div(stop, group), :] if group else fields.records,
        g_idx=None if g_idx is None else g_idx[start:stop],
    )


def joined(parts: Sequence[Fields], axis: int) -> Fields:
    if integer("axis", axis, -3, 2) == -3:
        parts = [part if len(part.shape) == 3 else _as_stack(part) for part in parts]
    first, rank = parts[0], len(parts[0].shape)
    axis = integer("axis", axis, -rank, rank - 1) % rank
    if axis == rank - 1:
        raise ValueError("axis is that of the columns, but weights join along their rows (-2) or as a stack (-3)")
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for i, part in enumerate(parts):
        if part.kind != first.kind:
            raise ValueError(f"weights[{i}] is {_describe(part.kind)}, but weights[0] is {_describe(first.kind)}")
        if (part.shape[:axis], part.shape[axis + 1 :]) != (before, after):
            raise ValueError(f"weights[{i}] has shape {part.shape}, but must match {first.shape} except on axis {axis}")
        if not np.array_equal(np.asarray(part.g_idx), np.asarray(first.g_idx)):
            raise ValueError(f"weights[{i}] has another g_idx than weights[0], but a Weight has one order of columns")
    return replace(
        first,
        shape=(*before, sum(part.shape[axis] for part in parts), *after),
        codes=np.concatenate([part.codes for part in parts], axis),
        records=np.concatenate([part.records for part in parts], axis),
        multipliers=np.concatenate([part.multipliers for part in parts], axis),
    )


def _as_stack(part: Fields) -> Fields:
    return Fields(part.kind, (1, *part.shape), part.codes[None], part.records[None], part.multipliers[None], part.g_idx)


def _describe(kind: Kind) -> str:
    options = [f"groups of {kind.group}" if kind.group else "", kind.scale_dtype and f"{kind.scale_dtype} scales"]
    options += [f"{32 // kind.packing} bits, version {kind.version}"] if kind.format == "gptq" else []
    return f"{kind.format} ({', '.join(filter(None, options))})" if any(options) else kind.format
