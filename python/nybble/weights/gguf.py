"""GGUF's blocks."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum

import numpy as np

from nybble.frameworks import Array
from nybble.runtime.dtypes import dtype_named
from nybble.weights import arguments, dense
from nybble.weights.fields import Export, Fields, Host, Kind, ones, shared_multipliers
from nybble.weights.gguf_types import BlockType, block_types

DENSE = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_CHUNK = 1 << 18  # weights converted at a time, so that the passes over them stay in the cache


def read(blocks: Array, type: object, scale: object = None) -> Fields:
    name = arguments.choice("type", type.name if isinstance(type, Enum) else type, [*DENSE, *block_types()])
    data = np.ascontiguousarray(arguments.on_host("blocks", blocks, ("uint8",)))
    arguments.check_matrices("blocks", data.shape, "N, bytes per row")
    size = dtype_named(DENSE[name]).itemsize if name in DENSE else block_types()[name].size
    if data.shape[-1] % size:
        raise ValueError(f"blocks has rows of {data.shape[-1]} bytes, but {name} needs a multiple of {size}")
    if name in DENSE:
        if scale is not None:
            raise ValueError(f"scale is given, but only quantized types take one, and type is {name}")
        return dense.read(data.view(dtype_named(DENSE[name])))
    fields = _read_blocks(name, data)
    if scale is None:
        return fields
    multipliers = arguments.row_multipliers("scale", arguments.float_scales("scale", scale), fields.shape)
    return replace(fields, multipliers=multipliers)


def write(fields: Fields) -> Export:
    kind = block_types()[fields.kind.format]
    count = fields.multipliers.size * fields.shape[-1] // kind.columns
    blocks = np.zeros((count, kind.size), np.uint8)
    codes = np.ascontiguousarray(fields.codes).reshape(count, -1)
    records = fields.records.reshape(count, kind.columns // kind.group, -1)
    for chunk in _chunks(count, kind):
        kind.codes.write(blocks[chunk], codes[chunk])
    start = 0
    for member in kind.scales:
        sample = member.read(blocks[:1])
        stop = start + sample.nbytes // records.shape[1]
        member.write(blocks, np.ascontiguousarray(records[..., start:stop]).reshape(count, -1).view(sample.dtype))
        start = stop
    export = {"blocks": blocks.reshape(*fields.shape[:-1], -1)}
    return export if (fields.multipliers == 1).all() else export | {"scale": shared_multipliers(fields.multipliers)}


def _read_blocks(name: str, data: Host) -> Fields:
    kind, rows = block_types()[name], data.shape[:-1]
    blocks = data.reshape(-1, kind.size)
    shape = (*rows, data.shape[-1] // kind.size * kind.columns)
    members = [member.read(blocks).reshape(*rows, shape[-1] // kind.group, -1) for member in kind.scales]
    for member in members[: kind.halves]:
        bad = ~np.isfinite(member.view(f"f{member.itemsize}")).all(axis=-1)
        arguments.refuse("blocks", bad.any(axis=-1), "a scale of NaN or infinity in the row")
    if name == "MXFP4":
        arguments.refuse("blocks", (members[0] == 0xFF).any(axis=(-1, -2)), "a scale of NaN in the row")
    records = np.concatenate([member.view(np.uint8) for member in members], axis=-1)
    codes = np.concatenate([kind.codes.read(blocks[chunk]) for chunk in _chunks(len(blocks), kind)])
    return Fields(
        Kind(name, kind.layout, kind.group, kind.columns), shape, codes.reshape(*rows, -1), records, ones(shape)
    )


def _chunks(count: int, kind: BlockType) -> Iterator[slice]:
    step = _CHUNK // kind.columns
    return (slice(start, start + step) for start in range(0, count, step))
