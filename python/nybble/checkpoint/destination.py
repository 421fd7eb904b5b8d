"""A folder that appears whole or not at all."""

import glob
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nybble.checkpoint import manifest


def real_path(name: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111 (pathlib raises for an unknown user)


class Destination:
    """A checked place for a new folder. It is made first, so that a bad one fails before any download."""

    def __init__(self, name: str, overwrite: bool) -> None:
        if not name:  # pathlib would take it for the current folder
            raise ValueError("--output is '', but must name a folder")
        self.name, self._overwrite = name, overwrite
        self.path = real_path(name)
        self._check()

    def beside(self, suffix: str) -> Path:
        return self.path.with_name(f"{self.path.name[:50]}.{suffix}")

    def has_beside(self, start: str) -> bool:
        return any(self.path.parent.glob(f"{glob.escape(self.beside(start).name)}*"))

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """An empty folder on the same disk, which takes the destination's place if the block ends well."""
        token = secrets.token_hex(4)
        new, old = (self.beside(f"{role}-{token}") for role in ("partial", "replaced"))
        try:
            with self.writing():
                new.mkdir(parents=True)
                if self.path.exists():  # a private folder stays so
                    new.chmod(self.path.stat().st_mode | stat.S_IRWXU)
            yield new
            with self.writing():
                manifest.write(new)
                for path in (*new.rglob("*"), new):
                    flush(path)
            self._check()  # the work may have taken an hour
            with self.writing():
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
        if not any(self.path.iterdir()):
            return
        if not self._overwrite:
            raise ValueError(f"{given}, which is not empty; choose another, or pass --overwrite for an earlier result")
        if objection := manifest.objection(self.path):
            raise ValueError(f"{given}, which {objection}; choose another folder, or delete this one yourself")


def flush(path: Path) -> None:
    """Some disks admit only now that they are full. And after a power cut, a name must not outlive its data."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
