"""Ranks on emulated GPUs, each in its process. The buffers that they share are files."""

import ctypes
import mmap
import os
from functools import partial
from pathlib import Path

import numpy as np

import emulator
from nybble import _core
from nybble.collectives import ipc, nccl
from nybble.engine import team
from nybble.runtime import driver


def library_of(address):
    """The file that an address was loaded from."""
    found = (ctypes.c_char_p * 4)()
    assert ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), found)
    return found[0].decode()


def lead(monkeypatch, device, table, folder, has_peer_access=True):
    """After this, "cuda:0,0" is `device` here, and one like it in each further rank."""
    arguments = library_of(table), str(folder), has_peer_access
    start = f"from support.emulated_ranks import follow; follow{arguments!r}; from nybble"
    monkeypatch.setattr(team, "PROGRAM", team.PROGRAM.replace("from nybble", start))
    _install(monkeypatch.setattr, device, folder, has_peer_access)


def follow(library, folder, has_peer_access):
    table = ctypes.CDLL(library).emulated_tier
    table.restype = ctypes.c_void_p
    _install(setattr, emulator.EmulatedDevice(_core.override_tier(table())), Path(folder), has_peer_access)


class _Nccl:
    """Stands in for the library: it moves the emulated GPUs' memory through the ranks' sockets."""

    def __init__(self, rank, size, gather, device):
        self._gather = gather

    def all_reduce(self, x, y, stream):
        _on_host(y)[...] = sum(part.astype(np.float32) for part in self._gather(_on_host(x)))

    def all_gather(self, x, y, stream):
        _on_host(y)[...] = self._gather(_on_host(x))

    def copy_rows(self, target, source, stream):
        _on_host(target)[...] = _on_host(source)

    def abort(self):
        pass


def _on_host(x):
    return np.ndarray(x.shape, x.dtype, (ctypes.c_char * 2**32).from_address(x.address), 0, x.strides)


def _refuse(device, handle):
    raise RuntimeError("no peer access")


def _install(patch, device, folder, has_peer_access):
    mapped = {}

    def attach(device, name):
        with (folder / name.decode()).open("r+b") as file:
            memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        mapped[memory.ctypes.data] = name, memory
        return memory.ctypes.data

    def allocate(device, nbytes):
        """The buffer of a rank whose peer was killed outlives its test, and each later `close` looks at it."""
        (folder / (name := f"buffer-{os.getpid()}-{len(mapped)}")).write_bytes(bytes(nbytes))
        address = attach(device, name.encode())
        return driver.Buffer(address, nbytes, partial(len, mapped[address]))

    patch(driver.Device, "get", lambda index: device)
    patch(driver, "device_count", lambda: 1)
    patch(nccl, "library", lambda: None)
    patch(nccl, "Nccl", _Nccl)
    patch(ipc, "allocate", allocate)
    patch(ipc, "export", lambda device, buffer: mapped[buffer.address][0])
    patch(ipc, "attach", attach if has_peer_access else _refuse)
    patch(ipc, "detach", lambda device, address: None)
    patch(ipc, "fill", lambda device, address, byte, nbytes: ctypes.memset(address, byte, nbytes))
    patch(ipc, "clear_word_now", lambda device, address: ctypes.memset(address, 0, 4))
    patch(ipc, "finish_work", lambda device: device.synchronize())
