"""Writing a model's folder: its tensors in shards, and its config."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nybble._checks import one_line

_SHARD_BYTES = 1 << 30
_SINGLE, _INDEX, _CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"


class Writer:
    """Fills an empty folder, and holds one shard at a time. No reader opens the folder before `finish`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: dict[str, NDArray[Any]] = {}
        self._shards: list[list[str]] = []
        self._size = 0

    def add(self, tensors: Mapping[str, NDArray[Any]]) -> None:
        """These stay in one shard, so that a matrix is never apart from its scales."""
        if self._pending and _bytes(self._pending) + _bytes(tensors) > _SHARD_BYTES:
            self._save_shard()
        self._pending |= {name: np.asarray(array, order="C") for name, array in tensors.items()}
        self._size += _bytes(tensors)

    def finish(self, config: Mapping[str, Any]) -> int:
        """Returns the bytes of all tensors."""
        self._save_shard()
        count, places = len(self._shards), dict[str, str]()
        for i, names in enumerate(self._shards):
            file = _SINGLE if count == 1 else f"model-{i + 1:05}-of-{count:05}.safetensors"
            self._unfinished(i).rename(self._folder / file)
            places |= dict.fromkeys(names, file)
        if count > 1:
            self._save_json(_INDEX, {"metadata": {"total_size": self._size}, "weight_map": places})
        self._save_json(_CONFIG, config)
        return self._size

    def _unfinished(self, shard: int) -> Path:
        """A shard's real name includes how many there are."""
        return self._folder / f"shard-{shard}"

    def _save_shard(self) -> None:
        path = self._unfinished(len(self._shards))
        path.touch()
        mode = path.stat().st_mode
        save_tensors(self._pending, path)
        path.chmod(mode)  # the library's file is for its owner alone, whatever the umask
        self._shards.append(list(self._pending))
        self._pending = {}

    def _save_json(self, name: str, value: Mapping[str, Any]) -> None:
        (self._folder / name).write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def save_tensors(tensors: Mapping[str, ArrayLike], path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    try:
        save_file({name: np.asarray(array, order="C") for name, array in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(one_line(error).rpartition("I/O error: ")[2]) from error


def _bytes(tensors: Mapping[str, NDArray[Any]]) -> int:
    return sum(array.nbytes for array in tensors.values())
