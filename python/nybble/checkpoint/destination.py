"""A folder that appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


class Destination:
    """A checked place for a new folder. It is made first, so that a bad one fails before any download.

    `is_replaceable` says, from its name, whether a file in an older folder may be deleted with it.
    """

    def __init__(self, name: str, overwrite: bool, is_replaceable: Callable[[str], bool]) -> None:
        if not name:  # pathlib would take it for the current folder
            raise ValueError("--output is '', but must name a folder")
        self.name, self._overwrite, self._is_replaceable = name, overwrite, is_replaceable
        self.path = Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111 (pathlib raises for an unknown user)
        self._check()

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """An empty folder on the same disk, which takes the destination's place if the block ends well."""
        token = secrets.token_hex(4)
        new, old = (self.path.with_name(f"{self.path.name[:50]}.{role}-{token}") for role in ("partial", "replaced"))
        try:
            with self.writing():
                new.mkdir(parents=True)
            yield new
            self._check()  # the work may have taken an hour
            with self.writing():
                for path in (*new.iterdir(), new):
                    _flush(path)
                if self.path.exists():
                    self.path.rename(old)
                new.rename(self.path)
        finally:
            if old.exists() and not self.path.exists():
                old.rename(self.path)
            for path in (new, old):
                shutil.rmtree(path, ignore_errors=True)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Errors name the folder that was asked for, since the one that is being filled is about to go."""
        try:
            yield
        except OSError as error:
            raise OSError(f"cannot write {self.name}: {error.strerror or error}") from error

    def _check(self) -> None:
        given = f"--output is {self.name!r}"
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise ValueError(f"{given}, but {nearest} is not a folder")
        if nearest != self.path:
            return
        if os.path.ismount(self.path) or self.path == Path.cwd():
            raise ValueError(f"{given}, which is the current folder or a mount point; name a new folder inside it")
        entries = sorted(self.path.iterdir())
        for entry in entries:
            if entry.is_dir() or not self._is_replaceable(entry.name):
                raise ValueError(f"{given}, which holds {entry.name}, a name that nybble never writes; choose another")
        if entries and not self._overwrite:
            raise ValueError(f"{given}, which is not empty; pass --overwrite to replace it")


def _flush(path: Path) -> None:
    """Some disks admit only now that they are full. And after a power cut, a name must not outlive its data."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
