"""The few calls of NCCL that a tensor-parallel model needs, for GPUs that cannot write to each other's memory."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from ctypes import c_int, c_size_t, c_void_p
from functools import cache, partial
from typing import Any

from cuda.bindings import driver as cu

from nybble.runtime.arrays import DeviceArray
from nybble.runtime.driver import Device

_TYPES, _SUM = {"uint8": 1, "float16": 6, "float32": 7, "bfloat16": 9}, 0  # of nccl.h
_POLL_SECONDS = 0.05

Gather = Callable[[Any], list[Any]]


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_uint8 * 128),)


_ARGUMENTS: dict[str, list[Any]] = {
    "ncclGetUniqueId": [ctypes.POINTER(_UniqueId)],
    "ncclCommInitRank": [ctypes.POINTER(c_void_p), c_int, _UniqueId, c_int],
    "ncclAllReduce": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclAllGather": [c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p],
    "ncclCommAbort": [c_void_p],
}


@cache
def library() -> ctypes.CDLL:
    """From the package nvidia-nccl, or else the system's."""
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        nccl = ctypes.CDLL(load_nvidia_dynamic_lib("nccl").abs_path or "libnccl.so.2")
    except DynamicLibNotFoundError:
        raise RuntimeError("NCCL was not found; install nvidia-nccl-cu13, or nvidia-nccl-cu12 for CUDA 12") from None
    for name, arguments in _ARGUMENTS.items():
        getattr(nccl, name).argtypes = arguments
    nccl.ncclGetErrorString.restype = ctypes.c_char_p
    return nccl


def _call(name: str, *arguments: object) -> None:
    if status := getattr(library(), name)(*arguments):
        raise RuntimeError(f"{name} failed: {library().ncclGetErrorString(status).decode()}")


@contextmanager
def _on_loopback() -> Iterator[None]:
    """All ranks are on this host, but NCCL would listen on its network, unless the user has chosen an interface."""
    is_chosen = "NCCL_SOCKET_IFNAME" in os.environ
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    try:
        yield
    finally:
        if not is_chosen:
            os.environ.pop("NCCL_SOCKET_IFNAME", None)


def _together(work: Callable[[], object], gather: Gather) -> None:
    """NCCL waits for a lost rank for ever. So a thread does the work, while `gather` can raise and Ctrl-C can come."""
    result = Future[object]()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="nybble nccl", daemon=True).start()
    while True:
        if is_done := bool(wait([result], _POLL_SECONDS).done):
            result.result()
        if all(gather(is_done)):
            return


class Nccl:
    """Arrays are contiguous. Calls need the device to be current, and can be captured."""

    def __init__(self, rank: int, size: int, gather: Gather, device: Device) -> None:
        key, self._handle, self._device = _UniqueId(), c_void_p(), device
        self._aborting = threading.Thread(target=self._abort, name="nybble nccl", daemon=True)
        with _on_loopback():
            if rank == 0:
                _call("ncclGetUniqueId", key)
            key = _UniqueId.from_buffer_copy(gather(bytes(key))[0])
            _together(partial(self._join, rank, size, key), gather)
        try:
            _together(partial(self._warm_up, rank, size), gather)
        except BaseException:
            self.abort()
            raise

    def all_reduce(self, x: DeviceArray, y: DeviceArray, stream: int) -> None:
        count, type = x.nbytes // x.dtype.itemsize, _TYPES[x.dtype.name]
        _call("ncclAllReduce", x.address, y.address, count, type, _SUM, self._handle, stream)

    def all_gather(self, x: DeviceArray, y: DeviceArray, stream: int) -> None:
        _call("ncclAllGather", x.address, y.address, x.nbytes, _TYPES["uint8"], self._handle, stream)

    def copy_rows(self, target: DeviceArray, source: DeviceArray, stream: int) -> None:
        """Of matrices that may have gaps between their rows."""
        copy, width = cu.CUDA_MEMCPY2D(), source.shape[1] * source.dtype.itemsize
        copy.srcMemoryType = copy.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.srcDevice, copy.srcPitch = source.address, max(source.strides[0], width)
        copy.dstDevice, copy.dstPitch = target.address, max(target.strides[0], width)
        copy.WidthInBytes, copy.Height = width, len(source)
        self._device._call(cu.cuMemcpy2DAsync, copy, stream)

    def abort(self) -> None:
        """Ends the kernels that wait for a peer. A thread does it, since NCCL waits until no graph has a call."""
        if self._aborting.ident is None:
            self._aborting.start()

    def _join(self, rank: int, size: int, key: _UniqueId) -> None:
        with self._device.current():
            _call("ncclCommInitRank", self._handle, size, key, rank)

    def _warm_up(self, rank: int, size: int) -> None:
        """NCCL connects the ranks in its first calls, which would make a capture wait for the peers."""
        device = self._device
        with device.current():
            scratch = DeviceArray.empty((size, 64), "float32", device.index)
            self.all_reduce(scratch, scratch, device.stream_handle)
            self.all_gather(scratch[rank], scratch, device.stream_handle)
        device.synchronize()

    def _abort(self) -> None:
        with self._device.current():
            library().ncclCommAbort(self._handle)
