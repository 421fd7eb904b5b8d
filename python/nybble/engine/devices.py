"""Choosing a device, and putting a model's tensors on it."""

import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from math import prod
from typing import TYPE_CHECKING

from nybble import frameworks
from nybble._checks import integer, show
from nybble.engine.backend import Advance, Backend
from nybble.engine.cpu import CpuBackend
from nybble.frameworks import Array
from nybble.models.decoder import EMBEDDING
from nybble.models.description import Architecture, Tensor

if TYPE_CHECKING:
    from nybble.runtime import driver

_DTYPE_SIZES = {"bfloat16": 2, "float16": 2, "float32": 4}


class Placement:
    """A checked choice of device and grid. It is made first, so that a bad one fails before any download."""

    def __init__(self, device: object, blocks: object) -> None:
        self._blocks = None if blocks is None else integer("blocks", blocks, 1)
        self._gpu = _gpu(device)
        if self._gpu is None and blocks is not None:
            raise ValueError(f"blocks is {blocks}, but it sizes the GPU kernel's grid and the device is the CPU")

    def backend(self, architecture: Architecture, arrays: Mapping[str, Array]) -> Backend:
        ready = {}
        for tensor in architecture.tensors():
            array = _checked(tensor, arrays)
            stays = self._gpu is not None and frameworks.cuda_device(array) is not None
            ready[tensor.name] = array if stays else frameworks.to_numpy(array)
        _refuse_unused(architecture, arrays.keys() - ready.keys())
        size = sum(prod(frameworks.shape(x)) * _DTYPE_SIZES[frameworks.dtype_name(x)] for x in ready.values())
        with _progress(size) as advance:
            if self._gpu is None:
                return CpuBackend(architecture, ready, advance)
            from nybble.engine.cuda import CudaBackend

            return CudaBackend(architecture, ready, advance, self._gpu, self._blocks)


def _gpu(device: object) -> "driver.Device | None":
    needed = f"device is {show(device)}, but must be 'auto', 'cpu', 'cuda' or 'cuda:N'"
    if not isinstance(device, str):
        raise TypeError(needed)
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", device)):
        raise ValueError(needed)
    if device == "cpu":
        return None
    from nybble.runtime import driver

    if device == "auto" and driver.device_count() == 0:
        if fault := driver.fault():
            warnings.warn(f"{fault}, so the model runs on the CPU", stacklevel=4)
        return None
    return driver.Device.get(int(match[1] or 0))


def _checked(tensor: Tensor, arrays: Mapping[str, Array]) -> Array:
    name = tensor.name
    if name not in arrays:
        raise ValueError(f"tensor {name} is missing, but the config needs it, with shape {list(tensor.shape)}")
    if (bias := f"{name.removesuffix('.weight')}.bias") in arrays:
        raise ValueError(f"there is a tensor {bias}, but nybble does not support biases")
    array = arrays[name]
    if not frameworks.is_array(array):
        raise TypeError(f"tensor {name} is a {type(array).__name__}, but must be an array")
    if (dtype := frameworks.dtype_name(array)) not in _DTYPE_SIZES:
        raise TypeError(f"tensor {name} has dtype {dtype}, but must have one of {', '.join(_DTYPE_SIZES)}")
    if (shape := frameworks.shape(array)) != tensor.shape:
        raise ValueError(f"tensor {name} has shape {list(shape)}, but the config needs {list(tensor.shape)}")
    return array


def _refuse_unused(architecture: Architecture, names: Set[str]) -> None:
    """A tensor left over in the layers means a config that is not this checkpoint's."""
    layers = architecture.embedding.name.removesuffix(EMBEDDING) + "layers."
    for name in sorted(names):
        if name.startswith(layers) and not name.endswith("rotary_emb.inv_freq"):
            raise ValueError(f"there is a tensor {name}, but the config has no place for it")


@contextmanager
def _progress(size: int) -> Iterator[Advance]:
    """A bar on stderr, if that is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress

    with Progress("Loading", BarColumn(), DownloadColumn(), console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=size)
        yield lambda count: bar.advance(task, count)
