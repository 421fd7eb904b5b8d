from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.runtime.dtypes import name_of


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
