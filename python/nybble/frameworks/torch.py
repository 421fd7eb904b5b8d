from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

# torch exchanges only NumPy's own types with it, so bf16 and fp8 cross as integers of their width.
_CARRIERS = {1: "uint8", 2: "int16"}


def to_numpy(x: torch.Tensor) -> NDArray[Any]:
    if dtype := getattr(ml_dtypes, dtype_name(x), None):
        carrier = x.detach().view(getattr(torch, _CARRIERS[x.element_size()]))
        return np.asarray(to_numpy(carrier).view(dtype))
    return np.asarray(x.numpy(force=True))


def like(array: NDArray[Any], x: torch.Tensor) -> torch.Tensor:
    carrier = array.view(_CARRIERS[array.itemsize]) if hasattr(ml_dtypes, array.dtype.name) else array
    return torch.from_numpy(carrier.copy()).view(getattr(torch, array.dtype.name)).to(x.device)


def dtype_name(x: torch.Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def cuda_device(x: torch.Tensor) -> int | None:
    return int(x.device.index) if x.is_cuda else None
