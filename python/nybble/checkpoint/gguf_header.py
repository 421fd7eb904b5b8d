"""The header of a GGUF file.

The gguf package's reader trusts the counts in a header, so a damaged one can keep it busy until memory runs out. It
also refuses a whole file for one tensor of a type that it does not know.
"""

import struct
from collections.abc import Callable
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT
from numpy.typing import NDArray

from nybble._checks import show
from nybble.checkpoint.files import map_weights
from nybble.checkpoint.tensors import Tensors

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MAX_RANK, _MAX_NESTING = 4, 8
# By number: the name, and a block's columns and bytes. The gguf package lacks the newest.
_TYPES = {41: ("Q1_0", 128, 18), 42: ("Q2_0", 64, 18)}
_TYPES |= {int(kind): (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}


class Record(NamedTuple):
    type: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8] | None  # [..., bytes per row]; None if the type is unknown


class _Metadata(Tensors[Any]):
    def __init__(self, places: dict[str, tuple[int, int]], read: Callable[[int, int], Any]) -> None:
        self._entries, self._read = places, read

    def __getitem__(self, key: str) -> Any:
        return self._read(*self._entries[key])


class Header:
    """`numbers` are the keys whose value is a single number, and `metadata` has all, each parsed when asked for."""

    def __init__(self, path: Path) -> None:
        self.path, self._contents, self._at = path, map_weights(path), 4
        if self._contents[:4] != b"GGUF":
            hint = "" if path.suffix == ".gguf" else ", and its name does not end in .safetensors"
            raise ValueError(f"{path} is not a GGUF file{hint}")
        if (version := self._read("I")) not in (2, 3):
            found = "is big-endian" if version >> 24 in (2, 3) else f"has version {version}"
            raise ValueError(f"{path} {found}, but nybble reads little-endian GGUF of versions 2 and 3")
        tensors, keys = self._count("tensors", 24), self._count("keys", 13)
        self.numbers: dict[str, Any] = {}
        places = {}
        for _ in range(keys):
            key, kind = self._string(), self._read("I")
            places[key] = kind, self._at
            if kind in _SCALARS:
                self.numbers[key] = self._read(_SCALARS[kind])
            else:
                self._skip(kind, 1, _MAX_NESTING)
        self.metadata = _Metadata(places, self._value_at)
        listed = [(self._string(), self._shape(), self._read("I"), self._read("Q")) for _ in range(tensors)]
        alignment = self.numbers.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged(f"general.alignment is {alignment}, not a power of two")
        self._data = np.frombuffer(self._contents, np.uint8)[self._at + -self._at % alignment :]
        self.records = [(entry[0], self._record(*entry)) for entry in listed]
        self._check_offsets([offset for *_, offset in listed], alignment)

    def _check_offsets(self, offsets: list[int], alignment: int) -> None:
        """A tensor whose shape or type is wrong would otherwise be read from its neighbor's bytes."""
        end, previous = 0, ""
        for offset, (name, record) in sorted(zip(offsets, self.records, strict=True), key=lambda pair: pair[0]):
            if offset % alignment:
                raise self._damaged(f"tensor {show(name)} is at offset {offset}, not a multiple of {alignment}")
            if record.data is not None and record.data.size:
                if offset < end:
                    raise self._damaged(f"tensors {show(previous)} and {show(name)} overlap")
                end, previous = offset + record.data.size, name

    def _record(self, name: str, shape: tuple[int, ...], kind: int, offset: int) -> Record:
        if kind not in _TYPES:
            return Record(f"number {kind}", shape, None)
        type_name, columns, size = _TYPES[kind]
        blocks, spare = divmod(prod(shape[-1:]), columns)
        if spare:
            raise self._damaged(f"tensor {show(name)} has shape {shape}, but {type_name} comes in blocks of {columns}")
        layout = (*shape[:-1], blocks * size)
        if prod(filter(None, layout)) >= 2**62:  # even without elements, NumPy has no such array
            raise self._damaged(f"tensor {show(name)} of shape {shape} is too large to exist")
        if (end := offset + prod(layout)) > len(self._data):
            raise self._damaged(f"tensor {show(name)} of shape {shape} ends at byte {end} of {len(self._data)}")
        return Record(type_name, shape, self._data[offset:end].reshape(layout))

    def _damaged(self, cause: str) -> ValueError:
        return ValueError(f"{self.path} is truncated or damaged: {cause}")

    def _advance(self, size: int) -> int:
        start, self._at = self._at, self._at + size
        if self._at > len(self._contents):
            raise self._damaged(f"its header needs {self._at} bytes, but the file has {len(self._contents)}")
        return start

    def _read(self, code: str) -> Any:
        return struct.unpack_from("<" + code, self._contents, self._advance(struct.calcsize(code)))[0]

    def _count(self, what: str, least_size: int) -> int:
        count: int = self._read("Q")
        if count * least_size > len(self._contents) - self._at:
            raise self._damaged(f"its header claims {count} {what} in {len(self._contents)} bytes")
        return count

    def _string(self) -> str:
        start = self._advance(self._count("bytes of text", 1))
        return self._contents[start : self._at].decode(errors="replace")

    def _shape(self) -> tuple[int, ...]:
        if (rank := self._read("I")) > _MAX_RANK:
            raise self._damaged(f"its header claims a tensor with {rank} axes")
        return tuple(reversed([self._read("Q") for _ in range(rank)]))

    def _value_at(self, kind: int, at: int) -> Any:
        self._at = at
        return self._value(kind)

    def _value(self, kind: int) -> Any:
        """One that `_skip` has passed over, and so has checked."""
        if kind == _ARRAY:
            element, count = self._read("I"), self._read("Q")
            return [self._value(element) for _ in range(count)]
        return self._string() if kind == _STRING else self._read(_SCALARS[kind])

    def _skip(self, kind: int, count: int, depth: int) -> None:
        if kind in _SCALARS:
            self._advance(count * struct.calcsize(_SCALARS[kind]))
        elif kind == _STRING:
            for _ in range(count):
                self._advance(self._read("Q"))
        elif kind == _ARRAY and depth:
            for _ in range(count):
                self._skip(self._read("I"), self._count("elements", 1), depth - 1)
        else:
            raise self._damaged("its arrays nest too deeply" if kind == _ARRAY else f"a key has the type {kind}")
