"""Where in its files a table's rows are."""

import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble._checks import integer, show
from nybble.dispatch.options import choice

# Values and bytes in a block, in the order of RowFormat::Kind.
BLOCKS = {"fp8": (1, 1), "IQ4_NL": (32, 18), "bfloat16": (1, 2), "float16": (1, 2), "float32": (1, 4)}
_STORED = {"float8_e4m3fn": "fp8", "BF16": "bfloat16", "F16": "float16", "F32": "float32"}


class Shard(NamedTuple):
    path: Path
    offset: int
    rows: int
    format: str
    width: int


def row_bytes(format: str, width: int) -> int:
    values, nbytes = BLOCKS[format]
    return width // values * nbytes


def paths_of(files: object) -> list[Path]:
    listed: list[Any] = list(files) if isinstance(files, list | tuple) else [files]
    if not listed or not all(isinstance(file, str | os.PathLike) for file in listed):
        raise TypeError(f"NgramTable: files is {show(files)}, but must be a path or a list of paths")
    return [Path(os.path.expanduser(file)) for file in listed]  # noqa: PTH111


def raw_shards(paths: list[Path], format: Any, width: object, rows: object) -> list[Shard]:
    """A raw file has no header, so only the caller's `rows` can show that it is short."""
    if format is None or width is None or rows is None:
        raise TypeError("NgramTable: raw files need format, width and rows; safetensors and GGUF files need tensor")
    choice("NgramTable: format", format, list(BLOCKS))
    width, rows = integer("NgramTable: width", width, 1, 2**20), integer("NgramTable: rows", rows, 1)
    if width % BLOCKS[format][0]:
        raise ValueError(f"NgramTable: width is {width}, but {format} needs a multiple of {BLOCKS[format][0]}")
    shards = []
    for path in paths:
        size, each = _file(path).stat().st_size, row_bytes(format, width)
        if not size or size % each:
            raise ValueError(f"{path} is truncated, or of another format: it has {size} bytes, and a row has {each}")
        shards.append(Shard(path, 0, size // each, format, width))
    if (held := sum(shard.rows for shard in shards)) < rows:
        short = min(shards[:-1] or shards, key=lambda shard: shard.rows)
        short = short if short.rows < max(shard.rows for shard in shards) else shards[-1]
        raise ValueError(
            f"NgramTable: rows is {rows}, but the files hold {held}; one is missing, or one is short, such as "
            f"{short.path} with {short.rows}"
        )
    return shards


def tensor_shards(paths: list[Path], tensor: object) -> list[Shard]:
    if not isinstance(tensor, str) or tensor.count("*") > 1:
        raise TypeError(f"NgramTable: tensor is {show(tensor)}, but must be a name, with at most one * for a number")
    pattern = re.compile(re.escape(tensor).replace(r"\*", "([0-9]{1,9})"))
    found: dict[int, Shard] = {}
    for path in chain.from_iterable(map(_weight_files, paths)):
        for name, shard in _matrices(path, pattern):
            number = int(pattern.sub(r"\1", name)) if pattern.groups else 0
            if (earlier := found.setdefault(number, shard)) is not shard:
                raise ValueError(f"NgramTable: tensor {name} is in both {earlier.path} and {path}")
    for number in range(max(len(found), 1)):
        if number not in found:
            raise ValueError(f"NgramTable: the files have no tensor {tensor.replace('*', str(number))}")
        if len(kinds := {f"{shard.width} of {shard.format}" for shard in (found[0], found[number])}) > 1:
            raise ValueError(f"NgramTable: the shards have rows of {' and '.join(sorted(kinds))}, but must be alike")
    return [found[number] for number in range(len(found))]


def _file(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"NgramTable: files names {show(str(path))}, but there is no such file")
    return path


def _weight_files(path: Path) -> list[Path]:
    files = (sorted(path.glob("*.safetensors")) or sorted(path.glob("*.gguf"))) if path.is_dir() else [path]
    return [_file(file) for file in files]


def _matrices(path: Path, pattern: re.Pattern[str]) -> Iterator[tuple[str, Shard]]:
    from nybble.checkpoint.gguf_header import Header
    from nybble.checkpoint.safetensors import Safetensors

    stored: list[tuple[str, str, tuple[int, ...], NDArray[Any] | None]]
    if path.suffix == ".safetensors":
        file = Safetensors(path)
        arrays = {name: file[name] for name in filter(pattern.fullmatch, file)}
        stored = [(name, array.dtype.name, array.shape, array) for name, array in arrays.items()]
    else:
        stored = [(name, *record) for name, record in Header(path).records if pattern.fullmatch(name)]
    for name, kind, shape, data in stored:
        format = _STORED.get(kind, kind)
        if data is None or format not in BLOCKS or len(shape) != 2 or 0 in shape:
            raise ValueError(f"tensor {name} is {kind}{list(shape)}, but must be a matrix of {', '.join(BLOCKS)}")
        yield name, Shard(path, _offset_in_file(data), shape[0], format, shape[1])


def _offset_in_file(view: NDArray[Any]) -> int:
    """Both readers give views of one array, which maps the whole file."""
    whole = view
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    return int(view.ctypes.data - whole.ctypes.data)
