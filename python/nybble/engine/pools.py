"""The memory for sequences' caches: a pool of KV pages, and a pool of recurrent states.

An entry of a pool has a place for each of its caches, of all layers. So one page table serves the whole model, and the
pool grows at its end.
"""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from nybble.frameworks import Array
from nybble.layers import Cache
from nybble.layers.batch import PAGE_TOKENS
from nybble.runtime.arena import Region
from nybble.runtime.arrays import DeviceArray
from nybble.runtime.dtypes import dtype_named
from nybble.runtime.interrupts import uninterrupted

if TYPE_CHECKING:
    from nybble.runtime.driver import Device

_STATE_ALIGNMENT = 32  # floats
_MARGIN = 128  # bytes past the last entry, which the megakernel's copies may read


class Pool(ABC):
    """Hands out the lowest free entries, so that the pool can give back its end."""

    arrays: dict[Cache, Array]
    """``[entries, *shape]`` of a state, and ``[entries, PAGE_TOKENS, *shape]`` of a paged cache."""

    def __init__(self) -> None:
        self._end, self._free = 0, list[int]()  # those below the end, in order
        self._returned = deque[int]()
        self._lock = threading.Lock()

    @property
    def used(self) -> int:
        return self._end - len(self._free) - len(self._returned)

    def take(self, count: int, purpose: str) -> list[int]:
        with self._lock:
            self._collect()
            end = self._end + max(count - len(self._free), 0)
            self._grow(end, purpose)
            taken = [*self._free[:count], *range(self._end, end)]
            self._end, self._free = end, self._free[count:]
            return taken

    def give_back(self, entries: Iterable[int]) -> None:
        """The garbage collector may call this in the middle of `take`, so it never waits for the lock."""
        self._returned.extend(entries)
        with uninterrupted():
            if self._lock.acquire(blocking=False):
                try:
                    self._collect()
                    self._shrink(self._end)
                finally:
                    self._lock.release()

    def _collect(self) -> None:
        if self._returned:
            self._free = sorted([*self._free, *(self._returned.popleft() for _ in range(len(self._returned)))])
        while self._free and self._free[-1] == self._end - 1:
            self._end = self._free.pop()

    @abstractmethod
    def copy(self, targets: Sequence[int], sources: Sequence[int]) -> None: ...

    @abstractmethod
    def zero(self, entry: int) -> None: ...

    @abstractmethod
    def _grow(self, entries: int, purpose: str) -> None: ...

    @abstractmethod
    def _shrink(self, entries: int) -> None: ...


def _entry_shape(cache: Cache) -> tuple[int, ...]:
    return (PAGE_TOKENS, *cache.shape) if cache.kind == "paged" else cache.shape


class HostPool(Pool):
    """A float32 array for each cache, which is replaced by one twice as large when it is full."""

    def __init__(self, caches: Iterable[Cache], on_move: Callable[[], object]) -> None:
        super().__init__()
        self._on_move = on_move
        self.arrays = {cache: np.zeros((0, *_entry_shape(cache)), np.float32) for cache in caches}

    def copy(self, targets: Sequence[int], sources: Sequence[int]) -> None:
        for array in self.arrays.values():
            array[list(targets)] = array[list(sources)]

    def zero(self, entry: int) -> None:
        for array in self.arrays.values():
            array[entry] = 0

    def _grow(self, entries: int, purpose: str) -> None:
        for cache, array in self.arrays.items():
            if entries > len(array):
                self._on_move()
                larger = np.zeros((2 * entries, *array.shape[1:]), np.float32)  # untouched pages are free
                larger[: self._end] = array[: self._end]
                self.arrays[cache] = larger

    def _shrink(self, entries: int) -> None:
        if not entries:  # otherwise a forward may be using the arrays
            self._on_move()
            self.arrays = {cache: array[:0].copy() for cache, array in self.arrays.items()}


class DevicePool(Pool):
    """Entries lie end to end in a `Region`. The arrays span all of it, so they never change, and graphs stay valid.

    Within a page each head's rows are contiguous, which is what the megakernel copies.
    """

    def __init__(self, caches: Iterable[Cache], dtype: str, device: "Device") -> None:
        super().__init__()
        self._device, self._region = device, Region(device)
        caches, itemsize = list(caches), dtype_named(dtype).itemsize
        sizes = (-(-prod(_entry_shape(cache)) // _STATE_ALIGNMENT) * _STATE_ALIGNMENT for cache in caches)
        *starts, size = accumulate(sizes, initial=0)
        self.starts = dict(zip(caches, starts, strict=True))  # within an entry, in elements
        self.address, self.entry_bytes = self._region.address, size * itemsize

        # Kernels number a pool's rows in 32 bits.
        rows = sum(prod(_entry_shape(cache)[:-1]) for cache in caches if cache.kind == "paged")
        self.limit = min((self._region.limit - _MARGIN) // max(self.entry_bytes, 1), (2**30 - 1) // max(rows, 1))
        entries = DeviceArray(self.address, (self.limit, size), dtype, device.index, self._region)
        self.arrays = {}
        for cache, start in self.starts.items():
            own = entries[:, start : start + prod(_entry_shape(cache))]
            if cache.kind == "paged":
                heads, dim = cache.shape
                self.arrays[cache] = own.reshape(self.limit, heads, PAGE_TOKENS, dim).swapaxes(1, 2)
            else:
                self.arrays[cache] = own.reshape(self.limit, *cache.shape)

    def address_of(self, entry: int) -> int:
        return self.address + entry * self.entry_bytes

    def copy(self, targets: Sequence[int], sources: Sequence[int]) -> None:
        """One copy for each run in which both follow each other."""
        breaks = np.flatnonzero((np.diff(targets) != 1) | (np.diff(sources) != 1)) + 1
        for start, end in zip([0, *breaks.tolist()], [*breaks.tolist(), len(targets)], strict=True):
            if nbytes := (end - start) * self.entry_bytes:
                self._device.copy(self.address_of(targets[start]), self.address_of(sources[start]), nbytes)

    def zero(self, entry: int) -> None:
        self._device.zero(self.address_of(entry), self.entry_bytes)

    def _grow(self, entries: int, purpose: str) -> None:
        if entries > self.limit:
            raise self._device.out_of_memory((entries - self._end) * self.entry_bytes, purpose)
        self._region.grow(self._bytes(entries), purpose)

    def _shrink(self, entries: int) -> None:
        self._region.shrink(self._bytes(entries))

    def _bytes(self, entries: int) -> int:
        return entries * self.entry_bytes + _MARGIN if entries and self.entry_bytes else 0
