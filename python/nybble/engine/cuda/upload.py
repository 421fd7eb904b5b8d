"""Puts a plan's operands on the GPU, in one allocation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble import _core, frameworks
from nybble.engine.backend import Advance
from nybble.engine.cuda.operands import Matrix, Table
from nybble.engine.cuda.records import round_up
from nybble.frameworks import Array
from nybble.models.description import Tensor
from nybble.runtime.driver import Buffer, Device

_ALIGNMENT = 256  # the gaps are zeros, so a vector load may run past the end of a table
_STAGING_BYTES = 32 << 20


def upload_operands(
    operands: list[Matrix | Table], arrays: Mapping[str, Array], device: Device, advance: Advance
) -> tuple[Buffer, dict[Matrix | Table, int]]:
    """Returns the allocation, and each operand's address in it."""

    def read(tensor: Tensor) -> NDArray[np.float32]:
        return frameworks.to_numpy(arrays[tensor.name]).astype(np.float32)

    tables = {operand: operand.make(read) for operand in operands if isinstance(operand, Table)}
    sizes = [round_up((tables[item] if isinstance(item, Table) else item).nbytes, _ALIGNMENT) for item in operands]
    memory = device.allocate(sum(sizes), "the weights")
    addresses = dict(zip(operands, (memory.address + np.cumsum([0, *sizes[:-1]])).tolist(), strict=True))
    device.zero(memory)

    packer = _Packer(device, advance)
    for operand, address in addresses.items():
        if isinstance(operand, Table):
            device.upload(address, tables[operand])
            continue
        first_row, step = 0, len(operand.parts) if operand.interleaved else 1
        for part in operand.parts:
            with device.current():
                packer.pack(arrays[part.name], address, first_row, step)
            first_row += 1 if operand.interleaved else part.shape[0]
    device.synchronize()
    return memory, addresses


class _Packer:
    """Rounds and rearranges matrices on the GPU. Those from the host pass through a small staging buffer."""

    def __init__(self, device: Device, advance: Advance) -> None:
        self._device = device
        self._advance = advance
        self._staging = device.allocate(_STAGING_BYTES, "loading the weights")

    def pack(self, array: Array, target: int, first_row: int, step: int) -> None:
        device = self._device
        if frameworks.cuda_device(array) != device.index:
            self._pack_from_host(frameworks.to_numpy(array), target, first_row, step)
            return
        # Naming our stream makes it wait for the framework's. torch exports nothing that is part of a graph.
        array = array.detach() if hasattr(array, "detach") else array
        view = _core.View(array.__dlpack__(stream=device.stream_handle))
        device.kernels.pack(view, target, first_row, step, device.stream)
        device.synchronize()  # while the capsule still holds the memory
        self._advance(view.shape[0] * view.shape[1] * np.dtype(view.dtype).itemsize)

    def _pack_from_host(self, array: NDArray[Any], target: int, first_row: int, step: int) -> None:
        device, rows = self._device, _STAGING_BYTES // array[0].nbytes
        for start in range(0, len(array), rows):
            piece = array[start : start + rows]
            device.upload(self._staging.address, piece)
            view = _core.View.from_address(self._staging.address, piece.shape, piece.dtype.name, device.index)
            device.kernels.pack(view, target, first_row + start * step, step, device.stream)
            self._advance(piece.nbytes)
