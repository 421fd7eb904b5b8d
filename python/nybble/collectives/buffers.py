"""The GPU memory through which the kernels of all ranks talk: how they come to share it, and how they give it up."""

import ctypes
import os
import secrets
import socket
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nybble import _core
from nybble.collectives import ipc
from nybble.collectives.group import Group
from nybble.runtime.driver import Buffer, Device

MOST_RANKS = 8
_HEALTH_AT = 4 * 32  # kHealthAt of cuda/collectives/peer_buffers.cuh, in bytes
_GRACE = 2.0  # the seconds for which a rank that closes waits for its peers to let go

_SALT = secrets.token_hex(8)  # containers repeat each other's process ids
_OF_THIS_PROCESS = weakref.WeakValueDictionary[int, Buffer]()
_STILL_MAPPED: dict[Buffer, Callable[[], bool]] = {}  # closed buffers, each with a test of whether it may go now


class _Offer(NamedTuple):
    process: tuple[str, int]
    gpu: int
    address: int
    handle: bytes | None
    failure: str | None


class Buffers:
    """One rank's buffer and status word, and its peers' buffers. Memory must not be freed while another process has
    it mapped, so a buffer ends with a byte for every rank, which that rank clears as it unmaps the buffer."""

    def __init__(self, device: Device, rank: int, max_bytes: int) -> None:
        self._device, self._rank, self._flags_at = device, rank, _core.collective_bytes(max_bytes)
        self._own = ipc.allocate(device, self._flags_at + MOST_RANKS)
        ipc.fill(device, self._own.address, 0xFF, self._own.nbytes)
        _OF_THIS_PROCESS[self._own.address] = self._own
        self._pinned = device.allocate_pinned(4)
        self.status = ctypes.c_int32.from_address(self._pinned.address)
        self.status.value = 0
        self.addresses: list[int] = []
        self._borrowed: list[Buffer] = []  # of this process, and so freed by the last of their users
        self._mapped: dict[int, int] = {}  # of others, by rank

    def offer(self) -> _Offer:
        handle = None
        with suppress(RuntimeError):  # only peers in other processes will miss it
            handle = ipc.export(self._device, self._own)
        return _Offer(_process(), self._device.index, self._own.address, handle, None)

    def accept(self, offers: list[_Offer]) -> str | None:
        """Maps the buffers of all ranks, or says why it cannot."""
        for peer, offer in enumerate(offers):
            try:
                self.addresses.append(self._reach(peer, offer))
            except (RuntimeError, MemoryError) as error:
                return f"rank {self._rank} cannot reach the GPU memory of rank {peer} ({error})"
        return None

    def _reach(self, peer: int, offer: _Offer) -> int:
        if offer.process == _process():
            if offer.gpu != self._device.index:
                ipc.enable_peer_access(self._device, Device.get(offer.gpu))
            self._borrowed.append(_OF_THIS_PROCESS[offer.address])
            return offer.address
        if offer.handle is None:
            raise RuntimeError("its driver exports no memory")
        self._mapped[peer] = ipc.attach(self._device, offer.handle)
        return self._mapped[peer]

    def give_up(self) -> None:
        """Ends every wait of this rank's kernels, now and later, as a timeout would."""
        ipc.clear_word_now(self._device, self._own.address + _HEALTH_AT)

    def unmap(self) -> None:
        for address in self._mapped.values():
            with suppress(RuntimeError):
                ipc.fill(self._device, address + self._flags_at + self._rank, 0, 1)
            ipc.detach(self._device, address)

    def release(self, *, patient: bool) -> int:
        """Gives the last status. It needs no peer to answer: a buffer that one may still write to stays until a later
        release finds it free, or the process ends."""
        with suppress(RuntimeError):
            ipc.finish_work(self._device)
        status, device, peers = self.status.value, self._device, list(self._mapped)
        flags, flags_at = np.empty(MOST_RANKS, np.uint8), self._own.address + self._flags_at
        self.unmap()

        def is_free() -> bool:
            with suppress(RuntimeError):
                device.download(flags, flags_at)
                return not flags[peers].any()
            return False

        deadline = time.monotonic() + (_GRACE if patient and not status else 0)
        while not is_free() and time.monotonic() < deadline:
            time.sleep(1e-3)
        _STILL_MAPPED[self._own] = is_free
        del self._own, self._pinned, self._borrowed, self.status
        for buffer, may_go in list(_STILL_MAPPED.items()):
            if may_go():
                _STILL_MAPPED.pop(buffer, None)
        return status


def connect(group: Group, device: Device, max_bytes: int) -> Buffers | str:
    """Every rank gets its buffers, or all get the same reason for doing without."""
    if group.size > MOST_RANKS:
        return f"the kernels take at most {MOST_RANKS} ranks, and there are {group.size}"
    if len(set(group.gather(_host()))) > 1:
        return "the ranks are on several hosts"
    try:
        buffers = Buffers(device, group.rank, max_bytes)
        offer = buffers.offer()
    except (RuntimeError, MemoryError) as error:
        offer = _Offer(_process(), device.index, 0, None, f"rank {group.rank} got no buffer: {error}")
    offers = group.gather(offer)
    if failure := next(filter(None, (offer.failure for offer in offers)), None):
        raise RuntimeError(f"Communicator: {failure}")
    if obstacle := next(filter(None, group.gather(buffers.accept(offers))), None):
        buffers.unmap()
        group.gather(None)  # now nobody has any mapped
        return obstacle
    return buffers


def _process() -> tuple[str, int]:
    return _SALT, os.getpid()


def _host() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return socket.gethostname() + (boot.read_text() if boot.exists() else "")
