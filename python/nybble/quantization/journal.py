"""What a calibration has done so far, on disk. That frees its memory, and lets an interrupted run go on."""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoint.destination import Destination, flush
from nybble.checkpoint.safetensors import Safetensors
from nybble.checkpoint.writer import save_tensors
from nybble.quantization.calibration import Results, State
from nybble.quantization.grids import Packed
from nybble.quantization.layerwise import Carry

_Value = TypeVar("_Value")
_STATE = "state.safetensors"
_SLOW_SECONDS, _PAUSE = 0.25, 20  # a pause lasts so many times as long as the write


class Journal:
    """A folder beside the output. Its name has a digest of all that the result depends on, so no other run uses it."""

    def __init__(self, destination: Destination, digest: str) -> None:
        self._destination, self.folder = destination, destination.beside(f"resume-{digest[:16]}")
        self._next_state = 0.0  # the time before which none is written

    @property
    def has_progress(self) -> bool:
        return any(self.folder.glob("*"))

    @contextmanager
    def held(self) -> Iterator[None]:
        """For this run alone. The folder is private, since it may hold a user's text."""
        with self._destination.writing():
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            handle = os.open(self.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run of the same command is writing {self._destination.name}") from None
            try:
                yield
            finally:
                with suppress(OSError):
                    self.folder.rmdir()  # if it is empty
        finally:
            os.close(handle)

    def remembered(self, name: str, make: Callable[[], _Value]) -> _Value:
        """A value that is fit for JSON, which is made only once."""
        path = self.folder / f"{name}.json"
        if not path.exists():
            text = json.dumps(make())
            self._write(path, lambda new: new.write_text(text))
        return cast(_Value, json.loads(path.read_text()))

    def state(self) -> State | None:
        if not (self.folder / _STATE).exists():
            return None
        saved = Safetensors(self.folder / _STATE)
        if not all(self._step(layer + 1).exists() for layer in range(saved["layers"].item())):
            return None
        sides: list[dict[int, Carry]] = [{}, {}]
        for key in saved.keys() - {"layers"}:
            side, chunk, name = key.split("/")
            sides[int(side)].setdefault(int(chunk), {})[name] = np.array(saved[key])
        return State(saved["layers"].item(), *([side[i] for i in range(len(side))] for side in sides))

    def add(self, results: Results, state: State) -> None:
        """The state is written last, so it never runs ahead of the results.

        On a GPU it can take longer to write than a layer takes, so a slow write is followed by a pause.
        """
        arrays: dict[str, NDArray[Any]] = {}
        for tensor, packed in results.items():
            for i, stored in enumerate(tensor.stored()):
                for field, array in packed._asdict().items():
                    arrays[f"{stored.name}/{field}"] = array if stored == tensor else array[i]
        self._write(self._step(state.layers), lambda new: save_tensors(arrays, new))
        if (began := time.monotonic()) < self._next_state:
            return
        carried = {
            f"{side}/{chunk}/{name}": array
            for side, carries in enumerate((state.original, state.quantized))
            for chunk, carry in enumerate(carries)
            for name, array in carry.items()
        }
        self._write(self.folder / _STATE, lambda new: save_tensors(carried | {"layers": state.layers}, new))
        if (seconds := time.monotonic() - began) > _SLOW_SECONDS:
            self._next_state = began + _PAUSE * seconds

    def results(self) -> dict[str, Packed]:
        """By the names of the original's tensors. They are mapped from disk."""
        return {
            name: Packed(*(file[f"{name}/{field}"] for field in Packed._fields))
            for file in map(Safetensors, self.folder.glob("step-*.safetensors"))
            for name in {key.rpartition("/")[0] for key in file}
        }

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _step(self, layers: int) -> Path:
        return self.folder / f"step-{layers}.safetensors"

    def _write(self, path: Path, write: Callable[[Path], object]) -> None:
        """Whole or not at all, even after a power cut."""
        new = path.with_suffix(f".{os.getpid()}")
        with self._destination.writing():
            write(new)
            flush(new)
            new.replace(path)
            flush(self.folder)
