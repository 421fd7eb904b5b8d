"""Reading a checkpoint's files."""

import json
import mmap
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE = 2 << 20  # touching one byte may map so many


def is_present(path: Path) -> bool:
    """A link that leads nowhere stands for a file that was meant to be there, so it does not count as none."""
    for link in (path, path.parent):
        if link.is_symlink() and not link.exists():
            raise ValueError(f"{link} is a link to {link.readlink()}, which does not exist")
    return path.exists()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_present(path)
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None


def map_weights(path: Path) -> bytes | mmap.mmap:
    with _reading(path), path.open("rb") as file:
        start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if start else start  # nothing cannot be mapped


def on_loan(view: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A contiguous part of an array over a mapped file, whose pages leave the process's memory with its last view."""
    file: Any = view.base
    contents, start = file.base.obj, view.ctypes.data - file.ctypes.data
    if not view.size:
        return view
    own = np.frombuffer(contents, np.uint8)  # which becomes the base of all views of the result
    weakref.finalize(own, _let_go, contents, start, start + view.size).atexit = False
    return own[start : start + view.size].reshape(view.shape)


def _let_go(contents: mmap.mmap, start: int, end: int) -> None:
    """The file stays in the kernel's cache, so a neighbor that is still in use loses nothing."""
    start, end = start // _HUGE_PAGE * _HUGE_PAGE, -(-end // _HUGE_PAGE) * _HUGE_PAGE
    with suppress(OSError):  # a process may have locked all its memory
        contents.madvise(mmap.MADV_DONTNEED, start, end - start)


def read_text(path: Path) -> str:
    """The file's text, whatever byte-order mark and line endings an editor gave it."""
    try:
        with _reading(path):
            return path.read_text(json.detect_encoding(path.read_bytes()))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file; empty if there is no such file."""
    if not is_present(path):
        return {}
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds a {type(value).__name__}, but must hold a JSON object")
    return value
