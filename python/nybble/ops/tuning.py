"""`nybble.tune`, and its files."""

import functools
import hashlib
import json
import os
import secrets
import shutil
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nybble import _core, frameworks
from nybble._checks import integer, one_line, show
from nybble.dispatch import choices
from nybble.dispatch.choices import Choice, Problem
from nybble.ops.linear import arguments
from nybble.weights import Weight

if TYPE_CHECKING:
    from nybble.runtime.driver import Device

_FORMAT = "nybble tuning 1"


def tune(
    *weights: Weight | Sequence[Weight],
    tokens: int | Iterable[int] = (1, 16, 128),
    activation: str | None = None,
    order: str = "gate_up",
    input_format: str | None = None,
    path: str | os.PathLike[str] | None = None,
) -> None:
    """Measure which kernel is fastest for some matmuls, so that later calls of `linear` in this process use it.

    Args:
        weights: Each is what `linear` takes as ``w``, on a GPU. Those of one format and shape are measured once.
        tokens: Numbers of rows of ``x``. Each stands for all that round up to the same power of two.
        activation, order, input_format: As for `linear`.
        path: A file of choices. Those in it are loaded instead of measured, and new ones are added to it.
    """
    from nybble.ops import timing
    from nybble.runtime.driver import Device

    counts = [integer("tokens", n, 1, 1 << 20) for n in (tokens if isinstance(tokens, Iterable) else [tokens])]
    matmuls = [arguments(None, w, None, activation, input_format, 0, order) for w in weights]
    places = {frameworks.cuda_device(array) for arrays, _ in matmuls for array in arrays[1:]}
    if None in places or len(places) > 1:
        raise ValueError("tune: the weights must all be on one GPU; move them there with w.to(x)")
    device = Device.get(next(iter(places), None) or 0)

    file = None if path is None else _File(path, device, timing.MAX_SPLITS)
    if file:
        choices.TUNED.update(file.load(must_exist=not matmuls))
    wanted = {}
    for arrays, integers in matmuls:
        for count in counts:
            problem = choices.problem(count, integers)
            if problem not in choices.TUNED:
                choices.TUNED[problem] = timing.fastest(device, (count, integers[-2]), arrays[1:], integers)
            wanted[problem] = choices.TUNED[problem]
    if file:
        file.add(wanted)


@functools.cache
def _kernel_set() -> str:
    """Tiles and layouts are numbered by the build."""
    with Path(_core.__file__).open("rb") as module:
        return hashlib.file_digest(module, "sha256").hexdigest()[:16]


class _File:
    """JSON with a section for each GPU, tier and build, whose rows are a problem followed by its choice."""

    def __init__(self, path: str | os.PathLike[str], device: "Device", max_splits: int) -> None:
        # The file that a link leads to is the one to replace. pathlib's expanduser raises for an unknown user.
        self._path = Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111
        self._limits = (device.kernels.linear_tiles, max_splits)
        self._section = f"{device.name}, {device.tier}, kernels {_kernel_set()}"

    def load(self, *, must_exist: bool) -> dict[Problem, Choice]:
        try:
            sections, found = self._read()
        except ValueError as error:
            self._warn(f"{error}; delete it to have it written again")
            return {}
        if (sections or must_exist) and self._section not in sections:
            self._warn(f"it has no choices for {self._section}" if self._path.exists() else "it does not exist")
        return found

    def add(self, new: dict[Problem, Choice]) -> None:
        try:
            sections, found = self._read()
        except ValueError:
            return  # it may be something else of the user's, and `load` has said so
        if new.items() <= found.items():
            return
        sections[self._section] = [[*problem, *choice] for problem, choice in sorted((found | new).items())]
        draft = self._path.with_name(f".{self._path.name}.{secrets.token_hex(4)}")  # containers share process ids
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(json.dumps({"format": _FORMAT, "sections": sections}) + "\n")
            if self._path.exists():
                shutil.copymode(self._path, draft)
            draft.replace(self._path)  # so that no reader sees half of it
        finally:
            draft.unlink(missing_ok=True)

    def _read(self) -> tuple[dict[str, Any], dict[Problem, Choice]]:
        try:
            content = json.loads(self._path.read_bytes())
        except FileNotFoundError:
            return {}, {}
        except (OSError, ValueError, RecursionError) as error:
            raise ValueError(f"it cannot be read as JSON ({one_line(error)})") from None
        if not isinstance(content, dict) or content.get("format") != _FORMAT:
            raise ValueError(f"its format is not {_FORMAT!r}")
        sections = content.get("sections")
        rows = sections.get(self._section, []) if isinstance(sections, dict) else None
        if not isinstance(sections, dict) or not isinstance(rows, list):
            raise ValueError("its sections are damaged")
        for row in rows:
            is_whole = isinstance(row, list) and len(row) > 2 and all(type(value) is int for value in row)
            if not is_whole or not all(0 <= value <= most for value, most in zip(row[-2:], self._limits, strict=True)):
                raise ValueError(f"its row {show(row)} is damaged")
        return sections, {tuple(row[:-2]): (row[-2], row[-1]) for row in rows}

    def _warn(self, cause: str) -> None:
        warnings.warn(f"ignoring the tuning file {self._path}: {cause}", stacklevel=4)
