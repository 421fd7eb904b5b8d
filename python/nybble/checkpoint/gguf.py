"""GGUF files, whole or split, as lazy mappings."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import show
from nybble.checkpoint.files import on_loan
from nybble.checkpoint.gguf_header import Header, Record
from nybble.checkpoint.tensors import Tensors, naming
from nybble.runtime.dtypes import dtype_named
from nybble.weights import Weight
from nybble.weights.arguments import float_scales, row_multipliers
from nybble.weights.gguf import DENSE
from nybble.weights.gguf_types import block_types

_PLAIN = DENSE | {"F64": "float64"} | {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}


class Gguf(Tensors[Any]):
    def __init__(self, path: Path) -> None:
        parts = _parts(Header(path))
        self.path, self.metadata = parts[0].path, parts[0].metadata
        self._entries = {}
        for part in parts:
            for name, record in part.records:
                if self._entries.setdefault(name, record) is not record:
                    raise ValueError(f"{part.path} lists tensor {show(name)}, which the model has already")
        if (promised := parts[0].numbers.get("split.tensors.count", len(self))) != len(self):
            raise ValueError(f"{parts[0].path} promises {promised} tensors, but the model's parts hold {len(self)}")

        # NVFP4's global scale is a tensor of its own.
        self._scales: dict[str, Record] = {}
        for name in [name for name, record in self._entries.items() if record.type == "NVFP4"]:
            for scale in (f"{name.removesuffix('.weight')}.scale", f"{name}.scale"):
                if scale in self._entries and name not in self._scales:
                    self._scales[name] = self._entries.pop(scale)

    def __getitem__(self, name: str) -> Any:
        return self.read(name)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._entries[name].shape)

    def read(self, name: str, rows: slice | NDArray[np.intp] | None = None) -> Any:
        """A tensor, or these rows or experts. No block spans two rows, so they are picked before any is parsed."""
        record = self._entries[name]
        record = record if record.data is None else record._replace(data=on_loan(record.data))
        with naming(name):
            scale = _value(self._scales[name]) if name in self._scales else None
            if rows is not None and len(record.shape) == 1 and record.type in _PLAIN:
                return _value(record)[rows]
            if rows is not None and record.data is not None:
                if scale is not None:
                    scale = row_multipliers("scale", float_scales("scale", scale), record.shape)[rows]
                data = record.data[rows]
                record = Record(record.type, (len(data), *record.shape[1:]), data)
            return _value(record, scale)


def _value(record: Record, scale: Any = None) -> Any:
    if record.data is not None and record.type in _PLAIN:
        return record.data.view(dtype_named(_PLAIN[record.type])).reshape(record.shape)
    if record.type not in block_types():
        raise ValueError(f"its GGUF type is {record.type}, which nybble does not read")
    return Weight.from_gguf(record.data, record.type, scale=scale)


def _parts(opened: Header) -> list[Header]:
    count = opened.numbers.get("split.count", 1)
    if count in (0, 1):
        return [opened]
    match = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", opened.path.name)
    if not match or int(match[2]) != count:
        raise ValueError(f"{opened.path} is one of {count} parts, so its name must end like -00001-of-{count:05}.gguf")
    parts = []
    for number in range(int(count)):
        path = opened.path.with_name(f"{match[1]}-{number + 1:05}-of-{match[2]}.gguf")
        if not path.is_file():
            raise ValueError(f"{path} is missing; the model has {count} parts")
        parts.append(opened if path == opened.path else Header(path))
        found = parts[-1].numbers.get("split.no"), parts[-1].numbers.get("split.count")
        if found != (number, count):
            raise ValueError(f"{path} has (split.no, split.count) = {found}, but its name says {(number, count)}")
    return parts
