"""Which GGUF file a source names, in a folder or on the hub."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from nybble._checks import show

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_HOST = re.compile(r"^(https://)?(hf|huggingface)\.co/")
_ON_HUB = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>[^/]+)|/(?P<file>.+\.gguf))")
# Such as Q4_K_M, UD-IQ2_XXS or BF16.
_TAG = re.compile(r"(?<![A-Z\d])(?:UD-)?(?:[IT]?Q\d|B?FP?\d\d?|(?:MX|NV)FP\d)(?:_[A-Z\d]{1,3})*(?![A-Z\d])")


def without_host(source: str) -> str:
    """Ollama's users write a hub id as hf.co/owner/name."""
    return _HOST.sub("", source)


def find_gguf(source: object) -> Path | None:
    """A part of the GGUF model that `source` names, if it names one. From the hub, every part is downloaded."""
    if not isinstance(source, str | os.PathLike) or source == "":
        return None
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    if path.is_dir():
        return None if any(path.glob("*.safetensors")) or any(path.glob("*.safetensors.index.json")) else _only(path)
    if path.is_file():
        with path.open("rb") as file:
            return path if path.suffix == ".gguf" or file.read(4) == b"GGUF" else None
    on_hub = _ON_HUB.fullmatch(without_host(source)) if isinstance(source, str) else None
    if on_hub and on_hub["tag"]:
        return _download(on_hub["repo"], _tagged(on_hub["repo"], on_hub["tag"]))
    if path.suffix != ".gguf":
        return None
    if not on_hub or Path(path.parts[0]).exists() or ".." in path.parts:
        raise ValueError(f"source is {os.fspath(source)!r}, but there is no such file")
    return _download(on_hub["repo"], on_hub["file"])


def is_gguf(source: str) -> bool:
    """As `find_gguf` would tell, but without a download."""
    on_hub = None if os.path.lexists(source) else _ON_HUB.fullmatch(without_host(source))
    return source.endswith(".gguf") or bool(on_hub and on_hub["tag"]) or find_gguf(source) is not None


def how_to_name(repo: str, files: Iterable[str]) -> str:
    """The end of an error about a repository with these files."""
    if tags := sorted({_tag_of(model) for model in _models(files)}):
        return f"name one of its GGUF models as {repo}:TAG, with the tag {', '.join(tags)}"
    return f"if it holds GGUF, name the file: {repo}/FILE.gguf"


def _models(files: Iterable[str]) -> dict[str, str]:
    """A file of each model, by the model's name. A vision projector, an MTP draft and an imatrix are no models."""
    return {
        _PART.sub("", file).removesuffix(".gguf"): file
        for file in sorted(files)
        if file.endswith(".gguf") and not re.search(r"mmproj|(^|/)(mtp-|imatrix)[^/]*$", file.lower())
    }


def _only(folder: Path) -> Path | None:
    files = [file.name for file in folder.glob("*.gguf")]
    models = _models(files) or {file: file for file in files}
    if len(models) > 1:
        raise ValueError(f"{folder} holds several GGUF models, {show(list(models.values()))}; pass the file of one")
    return next((folder / file for file in models.values()), None)


def _tag_of(model: str) -> str:
    name = model.rpartition("/")[2]
    return [name, *_TAG.findall(name.upper())][-1]


def _matching(files: Iterable[str], tag: str) -> list[str]:
    """The models with this tag, or else those whose names end in it, as UD-Q4_K_XL does in Q4_K_XL."""
    models, tag = _models(files), tag.upper().removesuffix(".GGUF")
    return [file for model, file in models.items() if _tag_of(model).upper() == tag] or [
        file for model, file in models.items() if re.search(rf"(^|[-./]){re.escape(tag)}$", model.upper())
    ]


def _tagged(repo: str, tag: str) -> str:
    from nybble.checkpoint import hub

    folder = hub.cached_folder(repo)
    found = _matching([str(file.relative_to(folder)) for file in folder.rglob("*.gguf")] if folder else [], tag)
    if len(found) == 1 and _tag_of(found[0]) == tag.upper():
        return found[0]
    try:
        files = hub.listing(repo)
    except ConnectionError:
        if not found:
            raise
        files = found
    found = _matching(files or found, tag)
    if len(found) > 1:
        raise ValueError(f"the tag {show(tag)} fits {', '.join(found)}; name one as {repo}/FILE.gguf")
    if not found:
        raise ValueError(f"{repo} lists no GGUF model with the tag {show(tag)}; {how_to_name(repo, files)}")
    return found[0]


def _download(repo: str, name: str) -> Path:
    from nybble.checkpoint import hub

    names = [name]
    if part := _PART.search(name):
        names += [f"{name[: part.start()]}-{i + 1:05}-of-{part[1]}.gguf" for i in range(int(part[1]))]
    path = hub.cached(repo, name)
    snapshot = hub.Snapshot(repo, path.parents[name.count("/")]) if path else hub.Snapshot.latest(repo, [name])
    if snapshot is None:
        raise ValueError(f"{repo} has no file {name}, or is not on this mirror of the hub")
    for other in names:
        snapshot.fetch(other)
        if not (snapshot.folder / other).is_file():
            raise ValueError(f"{repo} has no file {other}, which the model needs")
    return snapshot.folder / name
