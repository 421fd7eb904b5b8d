from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from nybble import _core

# torch exchanges only NumPy's own types with it, so bf16 and fp8 cross as integers of their width.
_CARRIERS = {1: "uint8", 2: "int16"}

HAS_EXCHANGE_API = type(getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)).__name__ == "PyCapsule"


def to_numpy(x: torch.Tensor) -> NDArray[Any]:
    if dtype := getattr(ml_dtypes, dtype_name(x), None):
        carrier = x.detach().view(getattr(torch, _CARRIERS[x.element_size()]))
        return np.asarray(to_numpy(carrier).view(dtype))
    return np.asarray(x.numpy(force=True))


def like(array: NDArray[Any], x: torch.Tensor) -> torch.Tensor:
    return share(array.copy()).to(x.device)


def share(array: NDArray[Any]) -> torch.Tensor:
    """A tensor over the same memory."""
    if not hasattr(ml_dtypes, array.dtype.name):
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(_CARRIERS[array.itemsize])).view(getattr(torch, array.dtype.name))


def dtype_name(x: torch.Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def cuda_device(x: torch.Tensor) -> int | None:
    return int(x.device.index) if x.is_cuda else None


def view(x: torch.Tensor) -> _core.View:
    return _core.View(x if HAS_EXCHANGE_API else torch.utils.dlpack.to_dlpack(x.detach()))
