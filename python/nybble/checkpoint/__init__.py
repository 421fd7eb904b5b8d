"""Checkpoints in folders and on the hub."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from nybble._checks import show
from nybble.checkpoint.files import is_present, read_json, read_text
from nybble.checkpoint.gguf_source import find_gguf as find_gguf
from nybble.checkpoint.gguf_source import how_to_name, without_host
from nybble.checkpoint.schemes import SIDE_FILES

if TYPE_CHECKING:
    from nybble.checkpoint.hub import Snapshot

Source = str | os.PathLike[str]

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_ADAPTER = "adapter_config.json"
_SMALL_FILES = (
    *("config.json", "generation_config.json", _ADAPTER, *SIDE_FILES),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tiktoken.model"),
    *("chat_template.jinja", "chat_template.json"),
    *("additional_chat_templates/tool_use.jinja", "additional_chat_templates/rag.jinja"),
)


def open_checkpoint(source: Source) -> Mapping[str, Any]:
    """A checkpoint's tensors by name, each read when it is asked for.

    A quantized matrix is a `Weight` on the host, named as it would be unquantized; its scales and zero points have no
    entries of their own. Every other tensor is a read-only NumPy array.

    Args:
        source: A hub id, a folder, a .safetensors file, or a .gguf file (of a split model, any part), which on the
            hub is "owner/name:Q4_K_M" or "owner/name/file.gguf".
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
        if is_present(index := path.parent / _INDEX):
            model = ShardedSafetensors(index, Checkpoint(path.parent)._locate)
            if names := model.names_in(path.name):
                return QuantizedTensors(model, path.parent, only=names)
        return QuantizedTensors(own, path.parent)
    if path.suffix == ".safetensors" and not path.is_dir():
        raise ValueError(f"source is {os.fspath(source)!r}, but there is no such file")
    checkpoint = Checkpoint(source)
    return QuantizedTensors(checkpoint.tensors(), checkpoint.folder)


def _only_safetensors(folder: Path) -> Path | None:
    """The one safetensors file of a folder without an index, unless it is one shard of several or an adapter's base."""
    files = list(folder.glob("*.safetensors"))
    if is_present(folder / _ADAPTER) and folder / "adapter_model.safetensors" not in files:
        return None
    return files[0] if len(files) == 1 and not re.search(r"\d-of-(?!0*1\.)\d+\.", files[0].name) else None


class Checkpoint:
    """A model's files. From the hub, the small ones arrive at once and the weights when they are first read."""

    def __init__(self, source: Source) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source is {show(source)}, but must be a hub id or a folder")
        self.name = os.fspath(source)
        self.folder = Path(os.path.expanduser(self.name))  # noqa: PTH111 (pathlib raises for an unknown user)
        if self.folder.is_file():
            raise ValueError(f"source is the file {self.name!r}, but must be a folder with config.json and safetensors")
        self._on_hub = not self.folder.is_dir()
        if not self.name or (self._on_hub and not isinstance(source, str)):
            raise ValueError(f"source is {self.name!r}, but there is no such folder")
        self._snapshot = _open_snapshot(without_host(self.name)) if self._on_hub else None
        if self._snapshot:
            self.folder = self._snapshot.folder
        for name in _SMALL_FILES:
            is_present(self.folder / name)  # which refuses a dangling link

    def config(self) -> dict[str, Any]:
        self._refuse_adapter()
        if self._on_hub and not self._has("config.json"):
            raise _without_config(without_host(self.name))
        return read_json(self._locate("config.json"))

    def json(self, name: str) -> dict[str, Any]:
        """An optional JSON file; empty if there is none."""
        return read_json(self.folder / name) if self._has_optional(name) else {}

    def text(self, name: str) -> str | None:
        """An optional text file."""
        return read_text(self.folder / name) if self._has_optional(name) else None

    def tensors(self) -> Mapping[str, NDArray[Any]]:
        from nybble.checkpoint.safetensors import Safetensors, ShardedSafetensors  # ml_dtypes is slow to import

        self._refuse_adapter()
        path = self._locate(self._weights_name())
        return ShardedSafetensors(path, self._locate) if path.suffix == ".json" else Safetensors(path)

    def _weights_name(self) -> str:
        """In transformers' order. Saving a model as one file leaves the index of an earlier save in place."""
        if (name := self.json("config.json").get("transformers_weights")) is not None:
            if not isinstance(name, str) or not re.fullmatch(r"[^/]+\.safetensors(\.index\.json)?", name):
                raise ValueError(
                    f"config.transformers_weights is {show(name)}, but must name safetensors in its folder"
                )
            return name
        has_single = self._has_optional(_SINGLE) if (self.folder / _INDEX).exists() else self._has(_SINGLE)
        if not has_single and not self._has(_INDEX):
            raise ValueError(f"{self.name} has neither {_SINGLE} nor {_INDEX}; nybble reads weights from safetensors")
        return _SINGLE if has_single else _INDEX

    def _refuse_adapter(self) -> None:
        if self._has_optional(_ADAPTER):
            raise ValueError(
                f"{self.name} has an {_ADAPTER}, but nybble does not apply adapters such as LoRA; "
                "merge it with PEFT's merge_and_unload(), and save the result to a new folder"
            )

    def _has_optional(self, name: str) -> bool:
        if self._snapshot:
            self._snapshot.complete(name)
        return is_present(self.folder / name)

    def _has(self, name: str) -> bool:
        if self._snapshot:
            self._snapshot.fetch(name)
        return is_present(self.folder / name)

    def _locate(self, name: str) -> Path:
        if not self._has(name):
            raise ValueError(f"{self.name} has no {name}, which the model needs")
        return self.folder / name


def _open_snapshot(repo: str) -> "Snapshot":
    """A model whose weights are cached stays at their commit. The small files come before any weights."""
    from nybble.checkpoint import hub

    weights = hub.cached(repo, _SINGLE) or hub.cached(repo, _INDEX)
    # The hub puts .gitattributes into every repository.
    snapshot = (
        hub.Snapshot(repo, weights.parent) if weights else hub.Snapshot.latest(repo, (*_SMALL_FILES, ".gitattributes"))
    )
    if snapshot is None:
        raise _without_config(repo)
    for name in _SMALL_FILES:
        snapshot.complete(name)
    return snapshot


def _without_config(repo: str) -> ValueError:
    from nybble.checkpoint import hub

    files = hub.listing(repo)
    doubt = "" if files else ", or is not on this mirror of the hub"
    return ValueError(f"{repo} has no config.json{doubt}; {how_to_name(repo, files)}")
