"""Any other DLPack producer. NumPy imports it, once the types that NumPy refuses are relabelled as integers."""

import ctypes
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from nybble.frameworks.numpy import like as like

_CPU, _CUDA, _CUDA_MANAGED = 1, 2, 13
_UINT = 1
_FAMILIES = {0: "int", _UINT: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}
_VERSIONED_HEADER = 32  # bytes of DLManagedTensorVersioned before its DLTensor

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The leading fields of DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


@dataclass(frozen=True)
class _Export:
    """An exported capsule, which keeps `tensor` alive and can be handed to NumPy."""

    capsule: object

    @property
    def tensor(self) -> _Tensor:
        name = _capsule_name(self.capsule)
        header = _VERSIONED_HEADER if name == b"dltensor_versioned" else 0
        return _Tensor.from_address(_capsule_pointer(self.capsule, name) + header)

    @property
    def dtype_name(self) -> str:
        code, bits = self.tensor.code, self.tensor.bits
        return f"{_FAMILIES[code]}{bits}" if code in _FAMILIES else _NAMED.get(code, f"DLPack type {code}")

    def __dlpack__(self, **_: object) -> Any:
        return self.capsule


def _export(x: Any, **options: object) -> _Export:
    try:
        return _Export(x.__dlpack__(max_version=(1, 0), **options))
    except TypeError:  # a producer from before DLPack 1.0
        return _Export(x.__dlpack__(**options))


def to_numpy(x: Any) -> NDArray[Any]:
    try:
        export = _export(x) if cuda_device(x) is None else _export(x, dl_device=(_CPU, 0))
    except (TypeError, BufferError) as error:
        raise TypeError(f"a {type(x).__name__} could not export itself to the host: {error}") from None
    if dtype := getattr(ml_dtypes, export.dtype_name, None):
        export.tensor.code = _UINT
    array = np.from_dlpack(export)
    return array.view(dtype) if dtype else array


def dtype_name(x: Any) -> str:
    return _export(x).dtype_name


def shape(x: Any) -> tuple[int, ...]:
    export = _export(x)
    return tuple(export.tensor.shape[: export.tensor.ndim])


def cuda_device(x: Any) -> int | None:
    kind, index = x.__dlpack_device__()
    return int(index) if kind in (_CUDA, _CUDA_MANAGED) else None
