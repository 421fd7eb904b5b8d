"""The driver calls with which ranks reach each other's GPU memory."""

import ctypes
from contextlib import suppress

from cuda.bindings import driver as cu

from nybble.runtime.driver import Buffer, Device

_HANDLE_BYTES = 64


def current_gpu() -> int:
    """The GPU that a framework has made current in this thread, or else 0."""
    status, device = cu.cuCtxGetDevice()
    return int(device) if status == cu.CUresult.CUDA_SUCCESS else 0


def allocate(device: Device, nbytes: int) -> Buffer:
    return device.allocate(nbytes, "the buffer of a Communicator")


def fill(device: Device, address: int, byte: int, nbytes: int) -> None:
    """It is done on return."""
    device._call(cu.cuMemsetD8Async, address, byte, nbytes, device.stream_handle)
    device.synchronize()


def clear_word_now(device: Device, address: int) -> None:
    """On a stream of its own, so it passes the kernels that are waiting."""
    stream, zero = device._call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING), ctypes.c_uint32(0)
    device._call(cu.cuMemcpyHtoDAsync, address, ctypes.addressof(zero), 4, stream)
    device._call(cu.cuStreamDestroy, stream)


def finish_work(device: Device) -> None:
    """Waits for all streams of this process."""
    device._call(cu.cuCtxSynchronize)


def export(device: Device, buffer: Buffer) -> bytes:
    handle = device._call(cu.cuIpcGetMemHandle, buffer.address)
    return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)


def attach(device: Device, handle: bytes) -> int:
    """Maps what another process has exported. The driver refuses if the two GPUs have no peer access."""
    opened = cu.CUipcMemHandle()
    ctypes.memmove(opened.getPtr(), handle, _HANDLE_BYTES)
    return int(device._call(cu.cuIpcOpenMemHandle, opened, int(cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)))


def detach(device: Device, address: int) -> None:
    with suppress(RuntimeError):
        device._call(cu.cuIpcCloseMemHandle, address)


def enable_peer_access(device: Device, peer: Device) -> None:
    """For two GPUs of one process."""
    with device.current():
        (status,) = cu.cuCtxEnablePeerAccess(peer._context, 0)
    if status not in (cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED):
        raise RuntimeError(f"cuCtxEnablePeerAccess failed with {status.name}")
