"""The reader and the writer of each format. What a writer returns are the keywords of its reader."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from nybble._checks import show
from nybble.weights import dense, fp8, gguf, integers, minifloats
from nybble.weights.arguments import choice, either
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
        **{name: (partial(gguf.read, type=name), gguf.write) for name in block_types()},
    }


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
