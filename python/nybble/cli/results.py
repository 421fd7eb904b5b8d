"""Where a batch's results go: to stdout, or to a file from which a later run resumes."""

import fcntl
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nybble.cli.terminal import write

_OPENING = b'{"index": '
_MODEL_FILES = ("*.safetensors", "*.gguf", "*config.json", "tokenizer.json", "*.jinja")
_SAMPLES, _SAMPLE_BYTES = 256, 4096  # of each file


def fingerprint(*inputs: object) -> str:
    """Of all that a result depends on, so that a resumed run does not mix in those of another."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]


def identity(model: str) -> str:
    """A hub id, or a digest of a local model's files, since training and quantizing write them again in place.

    Either changes most of their bytes, so samples are enough.
    """
    if not (path := Path(model).expanduser()).exists():
        return model
    digest = hashlib.sha256()
    for file in sorted(each for pattern in _MODEL_FILES for each in path.glob(pattern)) if path.is_dir() else [path]:
        if file.is_file():  # loading names what is wrong with any other
            size = file.stat().st_size
            with file.open("rb") as opened:
                for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                    opened.seek(start)
                    digest.update(opened.read(_SAMPLE_BYTES))
    return digest.hexdigest()


class Results:
    """One line for each, written whole as soon as it is known."""

    def __init__(self, path: Path | None, fingerprints: list[str]) -> None:
        self._fingerprints, self.is_file = fingerprints, path is not None
        self.done: set[int] = set()  # by earlier runs
        if path and not path.exists():
            path.touch()
        self._file = None if path is None else path.open("a+b" if path.is_file() else "ab")  # which may be a pipe
        try:
            if path and path.is_file():
                self._resume(path)
        except BaseException:
            self.close()
            raise

    def add(self, index: int, result: Mapping[str, Any]) -> None:
        record = {"index": index, **result, "fingerprint": self._fingerprints[index]}
        if self._file is None:
            write(json.dumps(record))
        else:
            self._file.write(f"{json.dumps(record)}\n".encode())
            self._file.flush()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _resume(self, path: Path) -> None:
        assert self._file
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is writing to {path}") from None
        self._file.seek(0)
        line, start = b"\n", 0
        for number, line in enumerate(self._file, 1):
            if (index := self._index_of(line)) is not None:
                self.done.add(index)
            elif _is_cut_off(line):
                self._file.truncate(start)
                return
            elif line.strip():
                raise ValueError(
                    f"line {number} of {path} is no result of these prompts with this model and these flags; "
                    "choose another --output"
                )
            start += len(line)
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def _index_of(self, line: bytes) -> int | None:
        try:
            record = json.loads(line)
            index: int = record["index"]
            return index if index >= 0 and self._fingerprints[index] == record["fingerprint"] else None
        except (ValueError, TypeError, LookupError):
            return None


def _is_cut_off(line: bytes) -> bool:
    """As the last one is if a run was killed while it wrote."""
    if line.endswith(b"\n") or not line.startswith(_OPENING[: len(line)]):
        return False
    try:
        json.loads(line)
    except ValueError:
        return True
    return False
