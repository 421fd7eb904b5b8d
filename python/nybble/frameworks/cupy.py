from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.runtime.dtypes import name_of


def to_numpy(x: cupy.ndarray) -> NDArray[Any]:
    return np.asarray(x.get())


def like(array: NDArray[Any], x: cupy.ndarray) -> cupy.ndarray:
    with x.device:
        return cupy.array(array, blocking=True)


def dtype_name(x: cupy.ndarray) -> str:
    return name_of(x.dtype)


def cuda_device(x: cupy.ndarray) -> int:
    return int(x.device.id)


def view(x: cupy.ndarray) -> _core.View:
    """Valid for as long as `x` lives. It is quicker than DLPack, and takes the dtypes that CuPy will not export."""
    data = x.data
    return _core.View.from_address(data.ptr, x.shape, name_of(x.dtype), data.device_id, x.strides)
