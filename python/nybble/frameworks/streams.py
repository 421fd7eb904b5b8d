"""Streams that belong to the caller."""

from typing import Any

from cuda.bindings import driver as cu

from nybble import _core
from nybble._checks import show
from nybble.runtime.driver import Device


def handle_of(stream: Any) -> int:
    """The driver's handle of a stream of cuda-python, torch or CuPy."""
    if isinstance(stream, cu.CUstream) or type(stream).__name__ == "cudaStream_t":
        return int(stream)
    if isinstance(stream, int) and not isinstance(stream, bool) and 0 <= stream < 1 << 64:
        return stream
    if protocol := getattr(stream, "__cuda_stream__", None):
        return int((protocol() if callable(protocol) else protocol)[1])
    for name in ("cuda_stream", "ptr"):
        if hasattr(stream, name):
            return int(getattr(stream, name))
    raise TypeError(f"stream is {show(stream)}, but must be a CUDA stream, or its handle as an integer")


def synchronize(device: int, stream: int) -> None:
    Device.get(device)._call(cu.cuStreamSynchronize, stream)


def synchronize_all(device: int) -> None:
    with (gpu := Device.get(device)).lock:  # waiting for every stream would break a capture
        gpu._call(cu.cuCtxSynchronize)


class Scratch:
    """Memory for the kernels that are launched inside a `with` block, from the driver's stream-ordered allocator. A
    graph that captures the block owns the memory, so nothing else can be given it between replays."""

    def __init__(self, device: int, stream: int) -> None:
        self._device, self._stream = device, stream
        self._addresses: list[int] = []

    def __enter__(self) -> "Scratch":
        return self

    def allocate(self, shape: tuple[int, ...], dtype: str) -> _core.View:
        (nbytes,) = shape
        self._addresses.append(int(Device.get(self._device)._call(cu.cuMemAllocAsync, nbytes, self._stream)))
        return _core.View.from_address(self._addresses[-1], shape, dtype, self._device)

    def __exit__(self, *_: object) -> None:
        for address in self._addresses:
            Device.get(self._device)._call(cu.cuMemFreeAsync, address, self._stream)
