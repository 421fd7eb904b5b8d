"""The memory for sequences' caches: pools of KV pages, of those for sliding windows, and of recurrent states.

An entry of a pool has a place for each of its caches, of all layers. So one page table serves all of those, and the
pool grows at its end.
"""

import heapq
import mmap
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nybble.frameworks import Array
from nybble.layers import Architecture, Cache, find
from nybble.layers.batch import PAGE_TOKENS
from nybble.runtime.arena import Region
from nybble.runtime.arrays import DeviceArray
from nybble.runtime.dtypes import dtype_named
from nybble.runtime.interrupts import uninterrupted

if TYPE_CHECKING:
    from nybble.runtime.driver import Device

_STATE_ALIGNMENT = 32  # floats
_MARGIN = 128  # bytes past the last entry, which the megakernel's copies may read
_LEAST_AHEAD, _MOST_AHEAD = 32 << 20, 256 << 20  # since mapping memory for each page would hold up the steps


class Window(NamedTuple):
    """The layers with a sliding window have a pool of their own, of which a sequence needs only its last few pages."""

    tokens: int
    step_tokens: int  # the most that one step appends

    def first_page(self, length: int) -> int:
        """The oldest that a sequence of this length still needs."""
        return max(length + 1 - self.tokens, 0) // PAGE_TOKENS

    @property
    def most_pages(self) -> int:
        """That a sequence needs at once."""
        return -(-(self.tokens - 1 + self.step_tokens) // PAGE_TOKENS) + 1


class Pool(ABC):
    """Hands out the lowest free entries, so that the pool can give back its end."""

    arrays: dict[Cache, Array]
    """``[entries, *entry_shape]`` of each cache."""
    entry_bytes: int
    limit: int  # the most entries that the device could hold

    def __init__(self) -> None:
        self._end, self._free = 0, list[int]()  # a heap of those below the end
        self._returned = deque[int]()
        self._lock = threading.Lock()
        self._is_kept = self._grows_ahead = False

    @property
    def used(self) -> int:
        return self._end - len(self._free) - len(self._returned)

    @property
    def nbytes(self) -> int:
        return self._end * self.entry_bytes

    def nbytes_after(self, count: int) -> int:
        """If so many more entries were taken."""
        return max(self._end, self.used + count) * self.entry_bytes

    def take(self, count: int, purpose: str) -> list[int]:
        with self._lock:
            self._collect()
            reused = min(count, len(self._free))
            end = self._end + count - reused
            self._grow(end, purpose)
            taken = [*(heapq.heappop(self._free) for _ in range(reused)), *range(self._end, end)]
            self._end = end
            return taken

    def give_back(self, entries: Iterable[int]) -> None:
        self._returned.extend(entries)
        if not self._is_kept:
            self.trim()

    def trim(self) -> bool:
        """Give back the free entries at the end, and say if there were any.

        The garbage collector may call this in the middle of `take`, so it never waits for the lock.
        """
        end = self._end
        with uninterrupted():
            if self._lock.acquire(blocking=False):
                try:
                    self._collect()
                    self._free.sort()  # which leaves it a heap
                    while self._free and self._free[-1] == self._end - 1:
                        self._end = self._free.pop()
                    self._shrink(self._end)
                finally:
                    self._lock.release()
        return self._end < end

    @contextmanager
    def keeping(self, *, grows_ahead: bool) -> Iterator[None]:
        """In this block the pool shrinks only by `trim`, and it may grow by more than it must."""
        self._is_kept, self._grows_ahead = True, grows_ahead
        try:
            yield
        finally:
            self._is_kept = self._grows_ahead = False
            self.trim()

    def _collect(self) -> None:
        while self._returned:
            heapq.heappush(self._free, self._returned.popleft())

    @abstractmethod
    def copy(self, targets: Sequence[int], sources: Sequence[int]) -> None: ...

    @abstractmethod
    def zero(self, entry: int) -> None: ...

    @abstractmethod
    def _grow(self, entries: int, purpose: str) -> None: ...

    @abstractmethod
    def _shrink(self, entries: int) -> None: ...


def caches_by_pool(architecture: Architecture) -> list[list[Cache]]:
    """Those of pages, of window pages and of states. Layers may share one."""
    caches = dict.fromkeys(find(Cache, architecture))
    kinds = ("paged", False), ("paged", True), ("state", False)
    return [[cache for cache in caches if (cache.kind, bool(cache.window)) == kind] for kind in kinds]


class HostPool(Pool):
    """A float32 array for each cache, which is replaced by one twice as large when it is full."""

    def __init__(self, caches: Iterable[Cache], on_move: Callable[[], object]) -> None:
        super().__init__()
        self._on_move = on_move
        self.arrays = {cache: np.zeros((0, *cache.entry_shape), np.float32) for cache in caches}
        self.entry_bytes = sum(4 * prod(cache.entry_shape) for cache in self.arrays)
        self.limit = (2**31 - 1) // PAGE_TOKENS  # cache slots are numbered in 32 bits
        self._memory: dict[Cache, mmap.mmap] = {}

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
                size = 2 * entries * 4 * prod(array.shape[1:])
                try:
                    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # untouched pages are free
                except OSError:
                    raise MemoryError(f"too little memory for {purpose}") from None
                larger = np.frombuffer(memory, np.float32).reshape(-1, *array.shape[1:])
                larger[: self._end] = array[: self._end]
                self.arrays[cache], self._memory[cache] = larger, memory

    def _shrink(self, entries: int) -> None:
        """The arrays stay, since a forward may be using them."""
        for cache, memory in self._memory.items():
            start = -(-self.arrays[cache][:entries].nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
            if start < len(memory):
                memory.madvise(mmap.MADV_DONTNEED, start)


class DevicePool(Pool):
    """Entries lie end to end in a `Region`. The arrays span all of it, so they never change, and graphs stay valid.

    Within a page each head's rows are contiguous, which is what the megakernel copies.
    """

    def __init__(self, caches: Iterable[Cache], dtype: str, device: "Device") -> None:
        super().__init__()
        self._device, self._region = device, Region(device)
        caches, itemsize = list(caches), dtype_named(dtype).itemsize
        sizes = (-(-prod(cache.entry_shape) // _STATE_ALIGNMENT) * _STATE_ALIGNMENT for cache in caches)
        *starts, size = accumulate(sizes, initial=0)
        self.starts = dict(zip(caches, starts, strict=True))  # within an entry, in elements
        self.address, self.entry_bytes = self._region.address, size * itemsize

        # Kernels number a pool's rows in 32 bits.
        rows = sum(prod(cache.entry_shape[:-1]) for cache in caches if cache.kind == "paged")
        self.limit = min((self._region.limit - _MARGIN) // max(self.entry_bytes, 1), (2**30 - 1) // max(rows, 1))
        entries = DeviceArray(self.address, (self.limit, size), dtype, device.index, self._region)
        self.arrays = {}
        for cache, start in self.starts.items():
            own = entries[:, start : start + prod(cache.entry_shape)]
            if cache.kind == "paged" and len(cache.shape) == 2:
                self.arrays[cache] = own.reshape(self.limit, cache.shape[0], -1, cache.shape[1]).swapaxes(1, 2)
            else:
                self.arrays[cache] = own.reshape(self.limit, *cache.entry_shape)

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
        if self._grows_ahead and self._bytes(entries) > self._region.nbytes:
            ahead = min(max(self._region.nbytes // 4, _LEAST_AHEAD), _MOST_AHEAD)
            with suppress(MemoryError):
                self._region.grow(self._bytes(entries) + ahead, purpose)
        self._region.grow(self._bytes(entries), purpose)

    def _shrink(self, entries: int) -> None:
        self._region.shrink(self._bytes(entries))

    def _bytes(self, entries: int) -> int:
        return entries * self.entry_bytes + _MARGIN if entries and self.entry_bytes else 0
