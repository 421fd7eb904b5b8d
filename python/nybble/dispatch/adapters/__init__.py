"""How a declared op reaches each framework's arrays. An adapter is imported when the first of them arrives."""

from collections.abc import Sequence
from typing import Any, Protocol

from nybble import frameworks
from nybble.frameworks import Array

_NAMES = {"numpy": "NumPy", "torch": "torch", "cupy": "CuPy", "jax": "JAX", "dlpack": "plain DLPack"}


class Adapter(Protocol):
    """`run` takes an op without states, and gives its outputs. `update` takes one with states, and gives them too."""

    def dtype_name(self, x: Array) -> str: ...
    def zeros(self, x: Array, shape: tuple[int, ...]) -> Array:
        """A float32 array, where `x` is."""

    def update(
        self, name: str, arrays: list[Array], integers: Sequence[int], out: Array | None, stream: Any
    ) -> tuple[Array, ...]: ...
    def run(
        self, name: str, arrays: list[Array], integers: Sequence[int], out: Array | None, stream: Any
    ) -> tuple[Array, ...]: ...


def check_framework(name: str, arrays: list[Array], out: Array | None, cls: type) -> None:
    """Refuses arrays that are not all of one framework, whose arrays are instances of `cls`."""
    for array in arrays:
        if not isinstance(array, cls):
            raise _mixture(name, arrays[0], array, "another input", "convert it, a Weight with w.to(x)")
    if out is not None and not isinstance(out, cls):
        raise _mixture(name, arrays[0], out, "out", "make it in the same framework")


def _mixture(name: str, first: Array, other: object, role: str, remedy: str) -> TypeError:
    expected, found = (_NAMES[frameworks.kind(array, f"{name}: {role}")] for array in (first, other))
    return TypeError(f"{name}: the first array is of {expected}, but {role} is of {found}; {remedy}")
