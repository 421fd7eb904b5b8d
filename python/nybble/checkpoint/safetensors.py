"""Safetensors files as lazy mappings of read-only, memory-mapped arrays."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from nybble._checks import one_line, show
from nybble.checkpoint.files import map_weights, on_loan, read_json
from nybble.checkpoint.tensors import Tensors

_DTYPES: dict[str, DTypeLike] = {
    "BOOL": np.bool_,
    **{f"{kind.upper()}{bits}": f"<{kind}{bits // 8}" for kind in "iu" for bits in (8, 16, 32, 64)},
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    "C64": "<c8",
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


class Safetensors(Tensors[NDArray[Any]]):
    """One file. Types narrower than a byte stay packed, as uint8."""

    def __init__(self, path: Path) -> None:
        contents = map_weights(path)
        _validate(path)
        self._path = path
        start = 8 + int.from_bytes(contents[:8], "little")
        self._entries = json.loads(contents[8:start])
        self._entries.pop("__metadata__", None)
        self._data = np.frombuffer(contents, np.uint8)[start:]

    def file_of(self, name: str) -> Path:
        return self._path

    def __getitem__(self, name: str) -> NDArray[Any]:
        entry = self._entries[name]
        dtype, shape, data = entry["dtype"], entry["shape"], on_loan(self._data[slice(*entry["data_offsets"])])
        if dtype in _PACKED_BITS:
            row_bytes, spare_bits = divmod(shape[-1] * _PACKED_BITS[dtype], 8)
            return data if spare_bits else data.reshape(*shape[:-1], row_bytes)
        if dtype not in _DTYPES:
            raise ValueError(f"tensor {name} has the safetensors type {dtype}, which nybble does not know")
        return data.view(_DTYPES[dtype]).reshape(shape)


class ShardedSafetensors(Tensors[NDArray[Any]]):
    """The files of an index. `locate` is asked for a shard only when one of its tensors is read."""

    def __init__(self, index: Path, locate: Callable[[str], Path]) -> None:
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict):
            raise ValueError(f"{index} has no weight_map from tensor names to files")
        for shard in shards.values():
            if not isinstance(shard, str) or Path(shard).is_absolute() or ".." in Path(shard).parts:
                raise ValueError(f"{index} names the shard {show(shard)}, but shards must be files in its folder")
        self._entries = shards
        self._modules = {name.rpartition(".")[0] for name in shards if "." in name} | {"lm_head"}
        self._open = cache(lambda shard: self._checked(locate(shard), index))

    def _checked(self, path: Path, index: Path) -> Safetensors:
        """transformers reads all that a shard holds, so a part that the index leaves out may change the model."""
        tensors = Safetensors(path)
        for name in tensors:
            if name not in self and name.rpartition(".")[0] in self._modules:
                raise ValueError(f"{path} holds tensor {show(name)}, but {index.name} does not list it")
        return tensors

    def file_of(self, name: str) -> Path:
        return self._open(self._entries[name]).file_of(name)

    def names_in(self, shard: str) -> list[str]:
        return [name for name, file in self._entries.items() if file == shard]

    def __getitem__(self, name: str) -> NDArray[Any]:
        shard = self._entries[name]
        tensors = self._open(shard)
        if name not in tensors:
            raise ValueError(f"the index puts tensor {name} in {shard}, but that file does not hold it")
        return tensors[name]


def _validate(path: Path) -> None:
    """The library checks every size and offset in the header. It is not used to read, since it would copy."""
    from safetensors import SafetensorError, safe_open

    try:
        safe_open(path, "numpy")
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file ({one_line(error)[:200]})") from None
