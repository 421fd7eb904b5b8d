"""The list of the files that nybble wrote into a folder, by which it knows what it may replace.

Names alone would not do: a model that is later saved into the same folder has the same ones.
"""

import hashlib
import json
from pathlib import Path

from nybble.checkpoint.files import read_json

NAME = "nybble_manifest.json"
_FORMAT = "nybble manifest 1"


def write(folder: Path) -> None:
    digests = {_name(path, folder): _digest(path) for path in sorted(folder.rglob("*")) if path.is_file()}
    (folder / NAME).write_text(json.dumps({"format": _FORMAT, "sha256": digests}, indent=2) + "\n", encoding="utf-8")


def objection(folder: Path) -> str | None:
    """Why deleting this folder could lose something that nybble did not write, if it could."""
    try:
        manifest = read_json(folder / NAME)
    except ValueError:
        manifest = {}
    digests = manifest.get("sha256")
    if manifest.get("format") != _FORMAT or not isinstance(digests, dict):
        return f"has no {NAME} to show that nybble wrote it"
    subfolders = {name.rpartition("/")[0] for name in digests}
    paths = {_name(path, folder): path for path in sorted(folder.rglob("*")) if path != folder / NAME}
    for name, path in paths.items():
        if name not in (subfolders if path.is_dir() else digests):
            return f"holds {name}, a name that nybble did not write"
    for name, path in paths.items():
        if not path.is_dir() and not (path.is_file() and _digest(path) == digests[name]):
            return f"holds a {name} that has changed since nybble wrote it"
    return None


def _name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
