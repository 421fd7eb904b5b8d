"""The reader and the writer of each format. What a writer returns are the keywords of its reader."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from nybble._checks import show
from nybble.frameworks import Array
from nybble.weights import cutting, dense, fp8, gguf, integers, minifloats
from nybble.weights.arguments import choice, either, on_host
from nybble.weights.fields import Export, Fields
from nybble.weights.gguf_types import block_types

_TILED = ("nvfp4", "mxfp4", "mxfp8")


@cache
def _formats() -> dict[str, tuple[Callable[..., Fields], Callable[[Fields], Export]]]:
    return {
        **dict.fromkeys(dense.DTYPES, (dense.read, dense.write)),
        "nvfp4": (minifloats.read_nvfp4, minifloats.write_scaled_by_bytes),
        "mxfp4": (minifloats.read_mxfp4, minifloats.write_scaled_by_bytes),
        "mxfp8": (minifloats.read_mxfp8, minifloats.write_scaled_by_bytes),
        "fp4": (minifloats.read_fp4, minifloats.write_fp4),
        "fp8": (fp8.read, fp8.write),
        "awq": (integers.read_awq, integers.write_awq),
        "gptq": (integers.read_gptq, integers.write_gptq),
        **dict.fromkeys(("int4", "int8"), (integers.read_packed, integers.write_packed)),
        **{name: (partial(_read_blocks, type=name), _write_blocks) for name in block_types()},
    }


def _write_blocks(fields: Fields) -> Export:
    """Of a cut weight, each group fills a block with copies of itself, and "columns" says which of those count."""
    if fields.used is None:
        return gguf.write(fields)
    block, group, groups = block_types()[fields.kind.format].columns, fields.kind.group, fields.records.shape[:-1]
    codes = fields.codes.reshape(*groups, -1).repeat(block // group, axis=-2).reshape(*groups[:-1], -1)
    records, shape = fields.records.repeat(block // group, axis=-2), (*groups[:-1], groups[-1] * block)
    export = gguf.write(replace(fields, shape=shape, codes=codes, records=records))
    return export | {"columns": fields.used // group * block + fields.used % group}


def _read_blocks(blocks: Array, type: object, scale: object = None, columns: Array | None = None) -> Fields:
    fields = gguf.read(blocks, type, scale)
    if columns is None:
        return fields
    places = on_host("columns", columns, ("int32",))
    if places.ndim != 1 or not places.size or (np.diff([-1, *places, fields.shape[-1]]) <= 0).any():
        raise ValueError(f"columns is {show(places)}, but must list some of {fields.shape[-1]} in ascending order")
    return cutting.taken(fields, len(fields.shape) - 1, places)


def write(fields: Fields, scale_layout: str) -> Export:
    format = fields.kind.format
    if choice("scale_layout", scale_layout, minifloats.SCALE_LAYOUTS) == "rows":
        entries = _formats()[format][1](fields)
    elif format in _TILED:
        entries = minifloats.write_scaled_by_bytes(fields, scale_layout)
    else:
        raise ValueError(f"scale_layout is {scale_layout!r}, which needs {either(_TILED)}, but the weight is {format}")
    return {"format": format, "shape": list(fields.shape), **entries}


def read(export: Mapping[str, Any]) -> Fields:
    if not isinstance(export, Mapping):
        raise TypeError(f"export is a {type(export).__name__}, but must be a dict from Weight.export")
    entries = dict(export)
    format, shape = choice("the export's format", entries.pop("format", None), _formats()), entries.pop("shape", None)
    reader = _formats()[format][0]
    try:
        inspect.signature(reader).bind(**entries)
    except TypeError as error:
        raise ValueError(f"export has the entries {show(list(entries))}, which do not make {format}: {error}") from None
    fields = reader(**entries)
    if fields.kind.format != format or not isinstance(shape, list | tuple) or tuple(shape) != fields.shape:
        found = f"{fields.kind.format} of shape {fields.shape}"
        raise ValueError(f"export says {format} of shape {show(shape)}, but its arrays hold {found}")
    return fields
