"""Checkpoints in folders and on the hub."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from nybble._checks import show
from nybble.checkpoint.files import read_json, read_text
from nybble.checkpoint.schemes import SIDE_FILES

Source = str | os.PathLike[str]

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_ESSENTIAL = ("config.json", "tokenizer.json", "tokenizer_config.json")
_OPTIONAL = ("generation_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json", _INDEX)


def open_checkpoint(source: Source) -> Mapping[str, Any]:
    """A checkpoint's tensors by name, each read when it is asked for.

    A quantized matrix is a `Weight` on the host, named as it would be unquantized; its scales and zero points have no
    entries of their own. Every other tensor is a read-only NumPy array.

    Args:
        source: A hub id, a folder, a .safetensors file, or a .gguf file (of a split model, any part), which on the
            hub is "owner/name/file.gguf".
    """
    from nybble.checkpoint.gguf import Gguf
    from nybble.checkpoint.quantized import QuantizedTensors
    from nybble.checkpoint.safetensors import Safetensors, ShardedSafetensors

    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source is {show(source)}, but must be a hub id, a folder or a file")
    if source == "":  # pathlib would take it for the current folder
        raise ValueError("source is '', but must be a hub id, a folder or a file")
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    if gguf := find_gguf(source):
        return Gguf(gguf)
    if path.is_dir() and not (path / _INDEX).exists():
        path = _only_safetensors(path) or path
    if path.is_file():
        if path.suffix != ".safetensors":
            return Gguf(path)  # which says what is wrong with it
        own = Safetensors(path)
        # A shard can end in the middle of a matrix, which would read wrongly without a part such as its g_idx.
        model = Checkpoint(path.parent).tensors() if (path.parent / _INDEX).is_file() else None
        if isinstance(model, ShardedSafetensors) and (names := model.names_in(path.name)):
            return QuantizedTensors(model, path.parent, only=names)
        return QuantizedTensors(own, path.parent)
    if path.suffix == ".safetensors" and not path.is_dir():
        raise ValueError(f"source is {os.fspath(source)!r}, but there is no such file")
    checkpoint = Checkpoint(source)
    return QuantizedTensors(checkpoint.tensors(), checkpoint.folder)


def find_gguf(source: object) -> Path | None:
    """A part of the GGUF model that `source` names, if it names one. From the hub, every part is downloaded."""
    if not isinstance(source, str | os.PathLike) or source == "":
        return None
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    if path.is_dir():
        return None if (path / _INDEX).exists() or any(path.glob("*.safetensors")) else _only_gguf(path)
    if path.is_file():
        with path.open("rb") as file:
            return path if path.suffix == ".gguf" or file.read(4) == b"GGUF" else None
    if path.suffix != ".gguf":
        return None
    on_hub = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)/(.+)", source) if isinstance(source, str) else None
    if not on_hub or Path(path.parts[0]).exists() or ".." in path.parts:
        raise ValueError(f"source is {os.fspath(source)!r}, but there is no such file")
    return _hub_gguf(on_hub[1], on_hub[2])


def _only_safetensors(folder: Path) -> Path | None:
    """The one safetensors file of a folder without an index, unless it is one shard of several."""
    files = list(folder.glob("*.safetensors"))
    return files[0] if len(files) == 1 and not re.search(r"\d-of-(?!0*1\.)\d+\.", files[0].name) else None


def _only_gguf(folder: Path) -> Path | None:
    """The projector that comes with a vision model does not count as a second model."""
    files = sorted(folder.glob("*.gguf"))
    files = [file for file in files if "mmproj" not in file.name.lower()] or files
    models = {_PART.sub("", file.name): file for file in files}
    if len(models) > 1:
        raise ValueError(f"{folder} holds several GGUF models, {show(list(models))}; pass the file of one")
    return next(iter(models.values()), None)


def _hub_gguf(repo: str, name: str) -> Path:
    from nybble.checkpoint import hub

    names = [name]
    if part := _PART.search(name):
        names += [f"{name[: part.start()]}-{i + 1:05}-of-{part[1]}.gguf" for i in range(int(part[1]))]
    if (path := hub.cached(repo, name)) and all(hub.cached(repo, other) for other in names):
        return path
    folder = hub.snapshot(repo, names)
    for other in names:
        if not (folder / other).is_file():
            raise ValueError(f"{repo} has no file {other}, which the model needs")
    return folder / name


class Checkpoint:
    """A model's files. From the hub, the small ones arrive at once and the weights when they are first read."""

    def __init__(self, source: Source) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source is {show(source)}, but must be a hub id or a folder")
        self.name = os.fspath(source)
        self.folder = Path(os.path.expanduser(self.name))  # noqa: PTH111 (pathlib raises for an unknown user)
        self._on_hub = not self.folder.is_dir()
        if self.folder.is_file():
            raise ValueError(f"source is the file {self.name!r}, but must be a folder with config.json and safetensors")
        if not self.name or (self._on_hub and not isinstance(source, str)):
            raise ValueError(f"source is {self.name!r}, but there is no such folder")
        if self._on_hub:
            self.folder = _hub_folder(self.name)

    def config(self) -> dict[str, Any]:
        if self._on_hub and not self._has("config.json"):
            raise ValueError(f"{self.name} has no config.json; if it holds GGUF, name the file: {self.name}/FILE.gguf")
        return read_json(self._locate("config.json"))

    def json(self, name: str) -> dict[str, Any]:
        """An optional JSON file; empty if there is none."""
        return read_json(self.folder / name)

    def text(self, name: str) -> str | None:
        """An optional text file."""
        path = self.folder / name
        return read_text(path) if path.exists() else None

    def tensors(self) -> Mapping[str, NDArray[Any]]:
        from nybble.checkpoint.safetensors import Safetensors, ShardedSafetensors  # ml_dtypes is slow to import

        if not (self.folder / _INDEX).exists() and self._has(_SINGLE):
            return Safetensors(self.folder / _SINGLE)
        if self._has(_INDEX):
            return ShardedSafetensors(self.folder / _INDEX, self._locate)
        raise ValueError(f"{self.name} has neither {_SINGLE} nor {_INDEX}; nybble reads weights from safetensors")

    def _has(self, name: str) -> bool:
        if self._on_hub and not (self.folder / name).exists():
            from nybble.checkpoint import hub

            hub.download(self.name, self.folder, name)
        return (self.folder / name).is_file()

    def _locate(self, name: str) -> Path:
        if not self._has(name):
            raise ValueError(f"{self.name} has no {name}, which the model needs")
        return self.folder / name


def _hub_folder(repo: str) -> Path:
    """A cached model needs no network. A cached tokenizer alone is not enough: its download skips optional files."""
    from nybble.checkpoint import hub

    weights = hub.cached(repo, _INDEX) or hub.cached(repo, _SINGLE)
    if weights and all(weights.with_name(name).exists() for name in _ESSENTIAL):
        return weights.parent
    return hub.snapshot(repo, (*_ESSENTIAL, *_OPTIONAL, *SIDE_FILES))
