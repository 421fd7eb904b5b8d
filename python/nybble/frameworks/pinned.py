"""Host memory that a GPU reads and writes in place."""

from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nybble import _core, frameworks
from nybble._checks import gpu_index, integer, show
from nybble.frameworks import Array
from nybble.runtime.arrays import DeviceArray
from nybble.runtime.dtypes import dtype_named, name_of

if TYPE_CHECKING:
    from nybble.runtime.driver import Device

_MOST_BYTES = 2**48


def pinned_array(shape: int | tuple[int, ...], dtype: Any, *, device: str = "auto") -> NDArray[Any]:
    """A NumPy array of zeros in pinned memory, which is freed with the last array or view that uses it.

    Args:
        dtype: A type of NumPy, ml_dtypes, torch or JAX, or its name.
        device: "cuda" or "cuda:N" pins the memory for that GPU, and "cpu" gives ordinary memory. "auto" is "cuda" where
            there is a GPU, and otherwise "cpu".
    """
    sizes = [
        integer("pinned_array: shape", size, 0) for size in (shape if isinstance(shape, tuple | list) else [shape])
    ]
    element = _element(dtype)
    if prod(filter(None, sizes)) * element.itemsize > _MOST_BYTES:
        raise ValueError(f"pinned_array: shape is {show(shape)}, but must hold at most 2^48 bytes")
    return zeros(prod(sizes) * element.itemsize, gpu_named("pinned_array", device)).view(element).reshape(sizes)


def device_view(array: Array) -> DeviceArray:
    """The memory of a pinned host array as a DLPack array on the GPU that it was pinned for. Nothing is copied, and the
    view, like whatever is made from it, keeps `array` alive."""
    from nybble.runtime import driver

    frameworks.kind(array, "device_view: array")
    if (index := frameworks.cuda_device(array)) is not None:
        raise ValueError(f"device_view: array is on cuda:{index}, but must be in pinned host memory")
    host = frameworks.to_numpy(array)
    if not host.flags.writeable or min(host.strides, default=0) < 0:
        raise ValueError("device_view: array is read-only or runs backwards, but must be an ordinary pinned array")
    first, end = np.lib.array_utils.byte_bounds(host)
    place = driver.locate_pinned(first)
    if host.size and not (place and driver.locate_pinned(end - 1)):
        raise ValueError("device_view: array is in ordinary memory, but must be pinned; make it with pinned_array")
    index, address = place or (0, 0)
    return DeviceArray(address, host.shape, name_of(host.dtype), index, host, host.strides)


def gpu_named(op: str, device: object) -> "Device | None":
    if (index := gpu_index(f"{op}: device", device)) is None:
        return None
    from nybble.runtime import driver

    if device == "auto" and not driver.fault() and not driver.device_count():
        return None
    return driver.Device.get(index)


def zeros(nbytes: int, gpu: "Device | None") -> NDArray[np.uint8]:
    if gpu is None:
        return np.zeros(nbytes, np.uint8)
    try:
        memory = gpu.allocate_shared(max(nbytes, 1)).host_view()[:nbytes]
    except MemoryError:
        raise MemoryError(f"{nbytes / 1e9:.2f} GB of host memory cannot be pinned") from None
    memory.fill(0)
    return memory


def _element(dtype: Any) -> np.dtype[Any]:
    try:
        is_numpy = isinstance(dtype, type | np.dtype)
        element = np.dtype(dtype) if is_numpy else dtype_named(str(dtype).removeprefix("torch."))
        if element.isnative:
            _core.View.from_address(0, (), name_of(element), None)
            return element
    except (TypeError, ValueError, SyntaxError):
        pass
    raise TypeError(
        f"pinned_array: dtype is {show(dtype)}, but must be a type of real numbers or bool, such as 'int32'"
    )
