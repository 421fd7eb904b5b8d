"""Choosing a device, and putting a model's tensors on it."""

import copy
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

from nybble._checks import gpu_index, integer, show
from nybble.engine.eager import CpuBackend
from nybble.engine.limits import check_gpu_limits
from nybble.engine.memory import check_host_memory
from nybble.engine.progress import progress
from nybble.engine.sequence import Backend
from nybble.layers import EACH, Architecture, Tensor, find
from nybble.loading.ngram_tables import open_tables
from nybble.loading.pieces import Form, Pieces, share_of
from nybble.loading.precision import check_options, quantized_tensors
from nybble.loading.quantizing import Read, quantizing
from nybble.loading.updating import NewValues
from nybble.loading.values import Advance, Value, Values, check_mtp, check_names, streamed
from nybble.runtime.interrupts import uninterrupted
from nybble.weights.arguments import choice

if TYPE_CHECKING:
    from nybble.runtime import driver

SPECULATE = ("auto", "mtp", "ngram")
_MOST_RANKS = 64


class Placement:
    """A checked choice of device, grid, format and memory. It is made first, so a bad one fails before any download."""

    def __init__(
        self,
        device: object,
        blocks: object,
        quantize: str | None = None,
        keep: str | None = None,
        cache_memory: object = None,
        speculate: str | None = "auto",
    ) -> None:
        if speculate is not None:
            choice("speculate", speculate, SPECULATE)
        self.speculate = speculate
        check_options(quantize, keep)
        self._format, self._keep = quantize, keep
        self.low_bit_bytes: Mapping[str, int] = {}  # of each matrix that the last backend took as a Weight
        self._forms: dict[Tensor, Form] = {}  # in which its tensors came
        if isinstance(cache_memory, float) and cache_memory > 1 and cache_memory.is_integer():  # such as 8e9
            cache_memory = int(cache_memory)
        self.cache_memory = None if cache_memory is None else integer("cache_memory, in bytes,", cache_memory, 1)
        self._blocks = None if blocks is None else integer("blocks", blocks, 1)
        self.gpu = _gpu(device)
        self._index = None if self.gpu is None else self.gpu.index
        if self.gpu is None and blocks is not None:
            raise ValueError(f"blocks is {blocks}, but it sizes the GPU kernel's grid and the device is the CPU")

    @property
    def options(self) -> dict[str, Any]:
        """Those that another rank needs."""
        return {"quantize": self._format, "keep": self._keep}

    def check(self, architecture: Architecture) -> None:
        """Refuse a model that is too large for the device. This needs no tensors, so it can precede a download."""
        if self.gpu is not None:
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
        if self._uses_mtp(architecture, arrays):
            # The head may be what does not fit, or what cannot be quantized. Loading fills the layers, hence the copy.
            with suppress(*(MemoryError, ValueError) if self.speculate == "auto" else ()):
                return self._backend(copy.deepcopy(architecture), arrays)
        return self._backend(replace(architecture, mtp=None) if architecture.mtp else architecture, arrays)

    def _backend(self, architecture: Architecture, arrays: Mapping[str, Value]) -> Backend:
        with self.reading(architecture, arrays, architecture) as (values, advance):
            if self.gpu is None:
                return CpuBackend(architecture, values, advance, self.cache_memory)
            from nybble.engine.gpu import GpuBackend

            return GpuBackend(architecture, values, advance, self.gpu, self._blocks, self.cache_memory)

    @contextmanager
    def reading(
        self, whole: Architecture, arrays: Mapping[str, Value], own: Architecture, shows_progress: bool = True
    ) -> Iterator[tuple[Values, Advance]]:
        """The values for `own`, which is the whole model or a rank's share. Matrices are quantized before any cut."""
        open_tables(own, arrays)

        def stored(tensor: Tensor) -> Value | Pieces:
            value = streamed(tensor, arrays, self._index)
            self._forms[tensor] = Form.of(value)
            return value

        with self._quantizing(whole, stored, own is whole) as read, progress("Loading", shows_progress) as bar:
            values = Values([*own.tensors(), *find(Tensor, own.mtp)], partial(share_of, read=read))
            self.low_bit_bytes = values.low_bit_bytes
            yield values, partial(bar, values.share_read)

    def new_values(
        self, architecture: Architecture, config: Mapping[str, Any], arrays: Mapping[str, Value]
    ) -> NewValues:
        """For `reload`. Raises unless all of them can take the old ones' places."""
        return NewValues(architecture, config, self._forms, arrays, self._index)

    def reload(self, backend: Backend, new: NewValues) -> None:
        with uninterrupted(), backend.lock, self._quantizing(backend.architecture, new, True) as read:
            backend.fault = "an update of the weights failed halfway; update them again"
            backend.version += 1
            backend.memory.reclaim()
            backend.reload(Values(new.tensors, read))
            backend.fault = ""

    def _uses_mtp(self, architecture: Architecture, arrays: Mapping[str, Value]) -> bool:
        """The model runs without its head, so one that is unfit is refused only if it was asked for."""
        if self.speculate not in ("auto", "mtp"):
            return False
        try:
            if self.gpu and self.speculate == "auto" and architecture.mtp:
                _check_megakernel_drafts(architecture, self.gpu)
            check_mtp(architecture, arrays, self._index)
            if self.gpu is None:
                check_host_memory(architecture, 4 * sum(prod(each.shape) for each in find(Tensor, architecture.mtp)))
        except (ValueError, TypeError, OSError, MemoryError) as error:  # offline, its shard may be missing
            if self.speculate == "mtp":
                error.args = (f"speculate is 'mtp', but {error}",)
                raise
            return False
        return True

    def _quantizing(self, architecture: Architecture, read: Read, runs_ahead: bool) -> AbstractContextManager[Read]:
        if not self._format:
            return nullcontext(read)
        return quantizing(architecture, read, self._format, self._keep, self._index, runs_ahead)


def rank_devices(device: str, tensor_parallel: object, blocks: object, speculate: object) -> list[str]:
    """The device of each rank. What several ranks cannot do is refused."""
    size = integer("tensor_parallel", tensor_parallel, 1, _MOST_RANKS)
    if size > 1 and blocks is not None:
        raise ValueError(f"blocks is {show(blocks)}, but with tensor_parallel there is no megakernel; leave it out")
    if size > 1 and speculate == "mtp":
        raise ValueError("speculate is 'mtp', but with tensor_parallel only 'ngram' makes drafts")
    if isinstance(device, str) and re.fullmatch(r"cuda:[0-9]{1,4}(, ?[0-9]{1,4})+", device):
        indices = list(map(int, device.removeprefix("cuda:").split(",")))
        if len(indices) != size:
            raise ValueError(f"device is {show(device)}, with {len(indices)} GPUs, but tensor_parallel is {size}")
    elif size == 1 or (first := gpu_index("device", device)) is None:
        return [device] * size
    else:
        indices = list(range(first, first + size))
    from nybble.runtime import driver

    if not (count := driver.device_count()) and device == "auto":
        return ["auto", *["cpu"] * (size - 1)]  # which says so if a driver is broken
    if count and max(indices) >= count:
        raise ValueError(
            f"tensor_parallel is {size}, which takes cuda:{max(indices)}, but the GPUs here are numbered 0 to "
            f"{count - 1}; ranks share a GPU if device lists it for each, as in 'cuda:0,0'"
        )
    return [f"cuda:{index}" for index in indices]


def _check_megakernel_drafts(architecture: Architecture, gpu: "driver.Device") -> None:
    """Graphs cannot verify a hybrid model's drafts exactly, so elsewhere its head would only take memory."""
    from nybble.megakernel.limits import check_layers, check_rows, check_tier

    check_layers(architecture, gpu.shared_memory)
    check_rows(architecture, gpu.shared_memory, with_mtp=True)
    check_tier(gpu)


def _gpu(device: object) -> "driver.Device | None":
    if (index := gpu_index("device", device)) is None:
        return None
    from nybble.runtime import driver

    if device == "auto" and driver.device_count() == 0:
        if fault := driver.fault():
            warnings.warn(f"{fault}, so the model runs on the CPU", stacklevel=4)
        return None
    return driver.Device.get(index)
