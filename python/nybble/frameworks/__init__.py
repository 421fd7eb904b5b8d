"""Arrays of any framework. An adapter is imported only when an array of its kind arrives."""

from functools import cache
from importlib import import_module
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.frameworks.imports import IMPORTED, refresh
from nybble.frameworks.pytrees import register_pytree as register_pytree
from nybble.frameworks.pytrees import register_weight as register_weight

Array = Any
"""An array of NumPy, torch, CuPy or JAX, any other DLPack producer, or a DLPack capsule."""

_ARRAY_CLASSES = {"numpy": "ndarray", "torch": "Tensor", "cupy": "ndarray", "jax": "Array"}


class _Adapter(Protocol):
    def to_numpy(self, x: Array) -> NDArray[Any]: ...
    def like(self, array: NDArray[Any], x: Array) -> Array: ...
    def dtype_name(self, x: Array) -> str: ...
    def cuda_device(self, x: Array) -> int | None: ...


def is_array(x: object) -> bool:
    if hasattr(x, "__dlpack__") or isinstance(x, _core.View) or type(x).__name__ == "PyCapsule":
        return True
    return isinstance(x, getattr(IMPORTED["jax"], "Array", ()))  # its tracers export nothing


def is_traced(x: Array) -> bool:
    jax = IMPORTED["jax"]
    return jax is not None and isinstance(x, jax.core.Tracer)


def kind(x: object, name: str = "the argument") -> str:
    """Whose array `x` is: "numpy", "torch", "cupy" or "jax", and otherwise "dlpack"."""
    for framework, cls in _ARRAY_CLASSES.items():
        # A framework that nobody has imported cannot have made x.
        if isinstance(x, getattr(IMPORTED[framework], cls, ())):
            return framework
    if refresh():  # another import hook may have kept ours from seeing a framework arrive
        return kind(x, name)
    if not is_array(x):
        raise TypeError(f"{name}: got a {type(x).__name__}, but need an array of NumPy, torch, CuPy, JAX or DLPack")
    return "dlpack"


def to_numpy(x: Array) -> NDArray[Any]:
    """`x` on the host, sharing its memory if it is there already."""
    return _adapter(x).to_numpy(x)


def like(array: NDArray[Any], x: object) -> Array:
    """A copy of `array` in the framework and on the device of `x`.

    If `x` belongs to no known framework, the copy is NumPy's on the host, and a plain DLPack producer on a GPU.
    """
    return _adapter(x).like(array, x) if is_array(x) else np.array(array)


def dtype_name(x: Array) -> str:
    """NumPy's name for the type of the elements, such as "bfloat16"."""
    return _adapter(x).dtype_name(x)


def shape(x: Array) -> tuple[int, ...]:
    if hasattr(x, "shape"):
        return tuple(x.shape)
    from nybble.frameworks import dlpack

    return dlpack.shape(x)


def cuda_device(x: Array) -> int | None:
    """The index of the GPU that holds `x`, if one does."""
    return _adapter(x).cuda_device(x)


def _adapter(x: object) -> _Adapter:
    return _adapter_named(kind(x))


@cache
def _adapter_named(framework: str) -> _Adapter:
    return cast(_Adapter, import_module(f"{__name__}.{framework}"))
