"""GPUs through the CUDA driver API. Nothing here touches the driver until it is asked to."""

import ctypes
import functools
import gc
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from nybble import _core
from nybble.runtime.arena import Work

_NO_DRIVER, _NO_GPU = "no NVIDIA driver was found", "no GPU is visible"

_STAGED_BYTES = 64 << 10  # an upload of more pageable memory waits for the stream


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise _failure(function.__name__, status)
    return results[0] if len(results) == 1 else results


@functools.cache
def _brief(name: str, arguments: int) -> Callable[..., int]:
    """A function of the driver that never waits, for calling with the GIL held. It takes integers and gives a status.

    cuda-bindings lets go of the GIL in every call. A step makes some thirty, and beside a busy thread, such as a
    server's, each would then wait its turn to get the GIL back.
    """
    return ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * arguments)((name, ctypes.PyDLL("libcuda.so.1")))


def _call_briefly(name: str, *arguments: int) -> None:
    if status := _brief(name, len(arguments))(*arguments):
        raise _failure(name, cu.CUresult(status))


def _failure(name: str, status: Any) -> Exception:
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return MemoryError(f"the GPU is out of memory ({name})")
    return RuntimeError(f"{name} failed with {status.name}")


@functools.cache
def _obstacle() -> str | None:
    """Start the driver, or say why that cannot be done."""
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError):
        return _NO_DRIVER
    if status == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        return _NO_GPU
    return None if status == cu.CUresult.CUDA_SUCCESS else f"the NVIDIA driver did not start ({status.name})"


def fault() -> str | None:
    """What is wrong with a driver that is installed but does not start."""
    return None if _obstacle() in (_NO_DRIVER, _NO_GPU) else _obstacle()


def device_count() -> int:
    return 0 if _obstacle() else int(_call(cu.cuDeviceGetCount))


def version() -> str | None:
    """The newest CUDA that the driver runs, such as "13.0"."""
    if _obstacle():
        return None
    number = _call(cu.cuDriverGetVersion)
    return f"{number // 1000}.{number % 1000 // 10}"


def locate_pinned(address: int) -> tuple[int, int] | None:
    """If a byte of host memory is pinned: the GPU that it was pinned for, and its address there."""
    if obstacle := _obstacle():
        raise RuntimeError(f"cannot view memory from a GPU: {obstacle}")
    status, index = cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    if status != cu.CUresult.CUDA_SUCCESS or not 0 <= index < device_count():
        return None
    with Device.get(index).current():
        status, mapped = cu.cuMemHostGetDevicePointer(address, 0)
    return (int(index), int(mapped)) if status == cu.CUresult.CUDA_SUCCESS else None


def built_tiers() -> list[str]:
    return [tier.name for tier in _core.built_tiers()]


class Buffer:
    """Memory that the GPU can address, freed with this object."""

    def __init__(self, address: int, nbytes: int, free: Callable[[], object]) -> None:
        self.address = address
        self.nbytes = nbytes
        process = os.getpid()  # the child of a fork cannot call the driver
        weakref.finalize(self, lambda: os.getpid() == process and free()).atexit = False

    def host_view(self) -> NDArray[np.uint8]:
        """The bytes of a pinned buffer. The view keeps it alive."""
        memory: Any = (ctypes.c_uint8 * self.nbytes).from_address(self.address)
        memory.owner = self
        return np.frombuffer(memory, np.uint8)


class Event:
    """A point in a device's stream."""

    def __init__(self, handle: int) -> None:
        self.handle = handle
        weakref.finalize(self, _brief("cuEventDestroy_v2", 1), handle).atexit = False

    def done(self) -> bool:
        return self._has_passed(*cu.cuEventQuery(self.handle))

    def wait(self) -> None:
        if threading.current_thread() is threading.main_thread():  # the only one that Ctrl-C reaches
            for _ in pauses():
                if self.done():
                    return
        else:
            self._has_passed(*cu.cuEventSynchronize(self.handle))

    @staticmethod
    def _has_passed(status: Any) -> bool:
        if status not in (cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_NOT_READY):
            raise RuntimeError(f"a kernel failed with {status.name}")
        return bool(status == cu.CUresult.CUDA_SUCCESS)

    def seconds_since(self, earlier: "Event") -> float:
        _call(cu.cuEventSynchronize, self.handle)
        # cuda-bindings calls a variant that drivers have only from CUDA 12.8. Every driver exports the original.
        milliseconds, events = ctypes.c_float(), [ctypes.c_void_p(each.handle) for each in (earlier, self)]
        if status := ctypes.CDLL("libcuda.so.1").cuEventElapsedTime(ctypes.byref(milliseconds), *events):
            raise RuntimeError(f"cuEventElapsedTime failed with {cu.CUresult(status).name}")
        return milliseconds.value / 1e3


class Graph:
    """Kernels that the driver launches together, with little work for the host."""

    def __init__(self, handle: Any, device: "Device") -> None:
        self._handle, self._device = int(handle), device
        weakref.finalize(self, cu.cuGraphExecDestroy, handle).atexit = False

    def replay(self) -> None:
        self._device._enqueue("cuGraphLaunch", self._handle)


@contextmanager
def _without_collections() -> Iterator[None]:
    """A finalizer that frees memory may wait for the whole device, which would break a capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def pauses() -> Iterator[None]:
    """The rhythm of a polling loop, which unlike a blocking wait lets Ctrl-C through: it spins for a moment, so that
    one token's latency stays low, and then sleeps between turns."""
    spin_until = time.perf_counter() + 2e-3
    while True:
        yield
        if time.perf_counter() > spin_until:
            time.sleep(1e-4)


class Device:
    """One GPU with one stream, on which all of the engine's work takes turns."""

    @staticmethod
    def get(index: int) -> "Device":
        if obstacle := _obstacle():
            raise RuntimeError(f"cannot use cuda:{index}: {obstacle}; models can also run on the device 'cpu'")
        if index >= (count := device_count()):
            raise RuntimeError(f"cannot use cuda:{index}: the GPUs here are numbered 0 to {count - 1}")
        return _open(index, os.environ.get("NYBBLE_TIER", ""))

    def __init__(self, index: int, forced_tier: str) -> None:
        handle = _call(cu.cuDeviceGet, index)

        def attribute(name: str) -> int:
            key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_call(cu.cuDeviceGetAttribute, key, handle))

        self.index = index
        self.name: str = _call(cu.cuDeviceGetName, 256, handle).partition(b"\0")[0].decode()
        self.pci_address: str = _call(cu.cuDeviceGetPCIBusId, 32, handle).partition(b"\0")[0].decode()
        self.capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.shared_memory = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.has_watchdog = bool(attribute("KERNEL_EXEC_TIMEOUT"))  # it drives a display, so kernels must be brief
        self.kernels = _core.choose_tier(10 * self.capability[0] + self.capability[1], forced_tier)
        self.tier: str = self.kernels.name
        if _call(cu.cuDriverGetVersion) // 1000 < (needed := self.kernels.cuda_version // 1000):
            raise RuntimeError(
                f"the NVIDIA driver runs CUDA {version()}, but nybble was built with CUDA {needed}; update the driver, "
                "or build with an older toolkit"
            )
        self.lock = threading.RLock()  # held over several calls that must not be interleaved with another thread's
        self._context = int(_call(cu.cuDevicePrimaryCtxRetain, handle))
        self.stream_handle, self._capturing = (
            int(self._call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)) for _ in range(2)
        )
        self.stream = _core.Stream(index, self.stream_handle)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Frameworks read their current device from the same state, so it is put back afterwards."""
        _call_briefly("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            _brief("cuCtxPopCurrent_v2", 1)(0)

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        with self.current():
            return _call(function, *arguments)

    def _enqueue(self, name: str, *arguments: int) -> None:
        """Calls a function that does not wait, and whose last argument is the stream."""
        _call_briefly("cuCtxPushCurrent_v2", self._context)  # as `current`, in half the time
        try:
            _call_briefly(name, *arguments, self.stream_handle)
        finally:
            _brief("cuCtxPopCurrent_v2", 1)(0)

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        free, total = self._call(cu.cuMemGetInfo)
        return free, total

    def allocate(self, nbytes: int, purpose: str) -> Buffer:
        try:
            address = int(self._call(cu.cuMemAlloc, max(nbytes, 1)))
        except MemoryError:
            raise self.out_of_memory(nbytes, purpose) from None
        return Buffer(address, nbytes, lambda: self._free(cu.cuMemFree, address))

    def out_of_memory(self, nbytes: int, purpose: str) -> MemoryError:
        return MemoryError(
            f"too little GPU memory for {purpose}: {nbytes / 1e9:.2f} GB are needed, and {self.name} has "
            f"{self.memory()[0] / 1e9:.2f} GB free"
        )

    @functools.cached_property
    def granularity(self) -> int:
        """Of `map`, in bytes."""
        least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        return int(self._call(cu.cuMemGetAllocationGranularity, self._own_memory(), least))

    def reserve(self) -> Buffer:
        """As many addresses as the GPU has bytes, with no memory behind them yet."""
        nbytes = self.memory()[1] // self.granularity * self.granularity
        address = int(self._call(cu.cuMemAddressReserve, nbytes, 0, 0, 0))
        return Buffer(address, nbytes, lambda: self._call(cu.cuMemAddressFree, address, nbytes))

    def map(self, addresses: Buffer, offset: int, nbytes: int, purpose: str) -> Buffer:
        """Puts memory behind some reserved addresses, for as long as the result lives."""
        kind, access = self._own_memory(), cu.CUmemAccessDesc()
        access.location, access.flags = kind.location, cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        if offset + nbytes > addresses.nbytes:
            raise self.out_of_memory(nbytes, purpose)
        try:
            memory = self._call(cu.cuMemCreate, nbytes, kind, 0)
            try:
                self._call(cu.cuMemMap, addresses.address + offset, nbytes, 0, memory, 0)
            finally:
                self._call(cu.cuMemRelease, memory)  # the mapping holds it
            mapped = Buffer(
                addresses.address + offset,
                nbytes,
                lambda: self._free(cu.cuMemUnmap, addresses.address + offset, nbytes),
            )
            self._call(cu.cuMemSetAccess, mapped.address, nbytes, [access], 1)
        except MemoryError:
            raise self.out_of_memory(nbytes, purpose) from None
        return mapped

    def _own_memory(self) -> Any:
        kind = cu.CUmemAllocationProp()
        kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        kind.location.type, kind.location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, self.index
        return kind

    def allocate_pinned(self, nbytes: int) -> Buffer:
        address = int(self._call(cu.cuMemHostAlloc, nbytes, cu.CU_MEMHOSTALLOC_DEVICEMAP))
        return Buffer(address, nbytes, lambda: self._free(cu.cuMemFreeHost, address))

    def allocate_shared(self, nbytes: int) -> Buffer:
        """Pinned memory that callers use on streams of their own. It is freed once all of those are done."""
        address = int(self._call(cu.cuMemHostAlloc, nbytes, cu.CU_MEMHOSTALLOC_DEVICEMAP | cu.CU_MEMHOSTALLOC_PORTABLE))

        def free() -> None:
            with self.lock, self.current():
                cu.cuCtxSynchronize()
                cu.cuMemFreeHost(address)

        return Buffer(address, nbytes, free)

    def clear_bytes(self, address: int, nbytes: int, stream: int) -> None:
        self._call(cu.cuMemsetD8Async, address, 0, nbytes, stream)

    def copy_on(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self._call(cu.cuMemcpyAsync, target, source, nbytes, stream)

    def await_nonzero(self, address: int, stream: int) -> None:
        """Hold a stream until the 32-bit word at `address` is positive."""
        at_least = int(cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_GEQ)
        self._call(cu.cuStreamWaitValue32, stream, address, 1, at_least)

    def _free(self, function: Callable[..., object], *arguments: int) -> None:
        with self.current():
            cu.cuStreamSynchronize(self.stream_handle)
            function(*arguments)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """The driver stages pageable memory before it returns, so `array` may change afterwards."""
        array = np.ascontiguousarray(array)
        if array.nbytes > _STAGED_BYTES:
            self._call(cu.cuMemcpyHtoDAsync, address, array.ctypes.data, array.nbytes, self.stream_handle)
        elif array.nbytes:
            self._enqueue("cuMemcpyHtoDAsync_v2", address, array.ctypes.data, array.nbytes)

    def download(self, array: NDArray[Any], address: int) -> None:
        """Fill a contiguous array in pageable memory. The driver returns once that is done."""
        self._call(cu.cuMemcpyDtoHAsync, array.ctypes.data, address, array.nbytes, self.stream_handle)

    def zero(self, address: int, nbytes: int) -> None:
        if nbytes:
            self._enqueue("cuMemsetD8Async", address, 0, nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Either end may be pinned memory."""
        self._enqueue("cuMemcpyAsync", target, source, nbytes)

    def copy_rows(self, target: int, pitch: int, source: int, width: int, rows: int, *, from_host: bool) -> None:
        """Copy rows of `width` bytes that follow each other, to places `pitch` bytes apart."""
        copy = cu.CUDA_MEMCPY2D()
        if from_host:
            copy.srcMemoryType, copy.srcHost = cu.CUmemorytype.CU_MEMORYTYPE_HOST, source
        else:
            copy.srcMemoryType, copy.srcDevice = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, source
        copy.dstMemoryType, copy.dstDevice = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, target
        copy.srcPitch, copy.dstPitch, copy.WidthInBytes, copy.Height = width, pitch, width, rows
        self._call(cu.cuMemcpy2DAsync, copy, self.stream_handle)

    def launch(self, launch: Work) -> None:
        with self.current():
            launch.enqueue(self.stream_handle)

    def capture(self, launches: Sequence[Work]) -> Graph:
        """The capture has a stream of its own, so that it takes in nothing that another thread enqueues."""
        with self.lock, self.current(), _without_collections():
            _call(cu.cuStreamBeginCapture, self._capturing, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                for launch in launches:
                    launch.enqueue(self._capturing)
            finally:
                graph = _call(cu.cuStreamEndCapture, self._capturing)
            try:
                return Graph(_call(cu.cuGraphInstantiate, graph, 0), self)
            finally:
                cu.cuGraphDestroy(graph)

    def record(self) -> Event:
        handle = ctypes.c_size_t()
        with self.current():
            _call_briefly("cuEventCreate", ctypes.addressof(handle), 0)
            event = Event(handle.value)
            _call_briefly("cuEventRecord", event.handle, self.stream_handle)
        return event

    def synchronize(self) -> None:
        self._call(cu.cuStreamSynchronize, self.stream_handle)


_open = functools.cache(Device)
