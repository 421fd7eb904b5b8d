from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray


def to_numpy(x: cupy.ndarray) -> NDArray[Any]:
    return np.asarray(x.get())


def like(array: NDArray[Any], x: cupy.ndarray) -> cupy.ndarray:
    with x.device:
        return cupy.array(array, blocking=True)


def dtype_name(x: cupy.ndarray) -> str:
    return str(x.dtype.name)


def cuda_device(x: cupy.ndarray) -> int:
    return int(x.device.id)
