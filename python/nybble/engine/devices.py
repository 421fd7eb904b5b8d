"""Choosing a device, and putting a model's tensors on it."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from math import prod
from typing import TYPE_CHECKING

from nybble._checks import gpu_index, integer
from nybble.engine.eager import CpuBackend
from nybble.engine.limits import check_gpu_limits
from nybble.engine.memory import check_host_memory
from nybble.engine.sequence import Backend
from nybble.layers import EACH, Architecture, Tensor
from nybble.loading.precision import check_options, quantized_tensors
from nybble.loading.quantizing import Read, quantizing
from nybble.loading.values import Advance, Value, Values, check_names, gathered

if TYPE_CHECKING:
    from nybble.runtime import driver


class Placement:
    """A checked choice of device, grid and format. It is made first, so that a bad one fails before any download."""

    def __init__(self, device: object, blocks: object, quantize: str | None = None, keep: str | None = None) -> None:
        check_options(quantize, keep)
        self._format, self._keep = quantize, keep
        self.low_bit_bytes: Mapping[str, int] = {}  # of each matrix that the last backend took as a Weight
        self._blocks = None if blocks is None else integer("blocks", blocks, 1)
        self._gpu = _gpu(device)
        if self._gpu is None and blocks is not None:
            raise ValueError(f"blocks is {blocks}, but it sizes the GPU kernel's grid and the device is the CPU")

    def check(self, architecture: Architecture) -> None:
        """Refuse a model that is too large for the device. This needs no tensors, so it can precede a download."""
        if self._gpu is not None:
            check_gpu_limits(architecture)
            return
        quantized = 0
        if self._format:  # the CPU quantizes ahead, and holds the results until the last matrix has been loaded
            chosen, _ = quantized_tensors(architecture, self._format, self._keep)
            bits = 8 if self._format.endswith("8") else 4
            quantized = sum(prod(tensor.shape) for tensor in chosen if EACH not in tensor.name) * bits // 8
        check_host_memory(architecture, quantized)

    def backend(self, architecture: Architecture, arrays: Mapping[str, Value]) -> Backend:
        check_names(architecture, arrays)
        self.check(architecture)
        index = None if self._gpu is None else self._gpu.index

        def stored(tensor: Tensor) -> Value:
            return gathered(tensor, arrays, index)

        with ExitStack() as stack:
            read: Read = stored
            if self._format:
                read = stack.enter_context(quantizing(architecture, stored, self._format, self._keep, index))
            values = Values(architecture.tensors(), read)
            self.low_bit_bytes = values.low_bit_bytes
            advance = stack.enter_context(_progress(values.share_read))
            if self._gpu is None:
                return CpuBackend(architecture, values, advance)
            from nybble.engine.gpu import GpuBackend

            return GpuBackend(architecture, values, advance, self._gpu, self._blocks)


def _gpu(device: object) -> "driver.Device | None":
    if (index := gpu_index("device", device)) is None:
        return None
    from nybble.runtime import driver

    if device == "auto" and driver.device_count() == 0:
        if fault := driver.fault():
            warnings.warn(f"{fault}, so the model runs on the CPU", stacklevel=4)
        return None
    return driver.Device.get(index)


@contextmanager
def _progress(share: Callable[[], float]) -> Iterator[Advance]:
    """A bar on stderr, if that is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn

    with Progress("Loading", BarColumn(), TaskProgressColumn(), console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=1)
        yield lambda: bar.update(task, completed=share())
