"""Any other DLPack producer, and bare capsules, which are read but never consumed."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.frameworks.numpy import to_numpy as in_native_order
from nybble.runtime.arrays import CUDA, DeviceArray
from nybble.runtime.dtypes import dtype_named

if TYPE_CHECKING:
    from nybble.runtime.driver import Device

_CUDA_MANAGED = 13
_NO_STREAM, _LEGACY_STREAM = -1, 1  # as DLPack spells them


def view(x: Any, stream: int | None = None, *, writes: bool = False) -> _core.View:
    """The memory of `x`, which the view keeps alive. On a GPU, `stream` is made to wait for the producer's work."""
    if not hasattr(x, "__dlpack__"):
        return _core.View(x, writes=writes)
    if type(x).__name__ == "StridedMemoryView":
        return _view_of_cuda_core(x, writes)
    options = {} if cuda_device(x) is None else {"stream": _NO_STREAM if stream is None else stream or _LEGACY_STREAM}
    try:
        capsule = x.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = x.__dlpack__(**options)
    return _core.View(capsule, writes=writes)


def to_numpy(x: Any, *, writes: bool = False) -> NDArray[Any]:
    source = view(x, writes=writes)
    dtype = dtype_named(source.dtype)
    if 0 in source.shape:
        return np.empty(source.shape, dtype)
    strides = [stride * dtype.itemsize for stride in source.strides]
    reaches = [(size - 1) * stride for size, stride in zip(source.shape, strides, strict=True)]
    below, nbytes = -sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + dtype.itemsize
    if source.device is None:
        interface = {"version": 3, "shape": (nbytes,), "typestr": "|u1", "data": (source.address - below, not writes)}
        memory = np.asarray(_HostMemory(interface, source))
    else:
        memory = _download(source.device, source.address - below, nbytes)
    return np.ndarray(source.shape, dtype, memory.data, below, strides)


def like(array: NDArray[Any], x: object) -> NDArray[Any] | DeviceArray:
    if (index := cuda_device(x)) is None:
        return np.array(array)
    copy, device = DeviceArray.empty(array.shape, array.dtype.name, index), _gpu(index)
    device.upload(copy.address, in_native_order(array))
    device.synchronize()
    return copy


def dtype_name(x: Any) -> str:
    return x.dtype.name if isinstance(getattr(x, "dtype", None), np.dtype) else view(x).dtype


def shape(x: Any) -> tuple[int, ...]:
    return view(x).shape


def cuda_device(x: Any) -> int | None:
    if not hasattr(x, "__dlpack__") or type(x).__name__ == "StridedMemoryView":
        return view(x).device
    kind, index = x.__dlpack_device__()
    return int(index) if kind in (CUDA, _CUDA_MANAGED) else None


@dataclass(frozen=True)
class _HostMemory:
    __array_interface__: dict[str, Any]
    owner: object


def _view_of_cuda_core(x: Any, writes: bool) -> _core.View:
    """Its own export refuses bfloat16."""
    if x.dtype is None:
        raise TypeError("a StridedMemoryView has no dtype; give it one")
    if writes and x.readonly:
        raise ValueError("out or state is read-only; give an array that can be written")
    strides = x.strides and [stride * x.dtype.itemsize for stride in x.strides]
    device = x.device_id if x.device_id >= 0 else None
    return _core.View(_core.View.from_address(x.ptr, x.shape, x.dtype.name, device, strides).to_capsule(x))


def _gpu(index: int) -> "Device":
    from nybble.runtime.driver import Device

    return Device.get(index)


def _download(index: int, address: int, nbytes: int) -> NDArray[np.uint8]:
    from nybble.frameworks import streams

    memory = np.empty(nbytes, np.uint8)
    streams.synchronize_all(index)  # a capsule names no stream
    _gpu(index).download(memory, address)
    return memory
