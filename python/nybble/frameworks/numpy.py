from typing import Any

import numpy as np
from numpy.typing import NDArray


def to_numpy(x: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(x, x.dtype.newbyteorder("=") if x.dtype.byteorder == ">" else None)


def like(array: NDArray[Any], x: object) -> NDArray[Any]:
    return np.array(array)


def dtype_name(x: NDArray[Any]) -> str:
    return x.dtype.name


def cuda_device(x: NDArray[Any]) -> None:
    return None
