import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble import _core


def to_numpy(x: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(x, x.dtype.newbyteorder("=") if x.dtype.byteorder == ">" else None)


def like(array: NDArray[Any], x: object) -> NDArray[Any]:
    return np.array(array)


def dtype_name(x: NDArray[Any]) -> str:
    return name_of(x.dtype)


def cuda_device(x: NDArray[Any]) -> None:
    return None


def view(x: NDArray[Any]) -> _core.View:
    """Valid for as long as `x` lives."""
    return _core.View.from_address(x.ctypes.data, x.shape, name_of(x.dtype), None, x.strides)


@functools.cache
def name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy takes microseconds to spell it


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    import ml_dtypes

    try:
        return np.dtype(getattr(ml_dtypes, name, name))
    except TypeError:
        raise TypeError(f"nybble takes no arrays of {name}; view packed data as uint8") from None
