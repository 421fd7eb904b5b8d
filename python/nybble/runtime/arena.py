"""GPU memory that grows in place, and an allocator over it for the results of ops."""

import weakref
from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from typing import TYPE_CHECKING, NamedTuple, Protocol

from nybble import _core
from nybble.runtime.arrays import DeviceArray
from nybble.runtime.dtypes import dtype_named
from nybble.runtime.interrupts import uninterrupted

if TYPE_CHECKING:
    from nybble.runtime.driver import Buffer, Device

_ALIGNMENT = 512


class Work(Protocol):
    """Anything that a stream can run, and a graph capture."""

    @property
    def enqueue(self) -> Callable[[int], None]: ...


class Launch(NamedTuple):
    """One call of an op, with the memory for all its results."""

    op: _core.Op
    arrays: list[_core.View]
    integers: Sequence[int]
    results: list[_core.View]

    def enqueue(self, stream: int) -> None:
        self.op.run(self.arrays, self.integers, self.results, None, stream)


class Region:
    """A range of addresses as large as the GPU's memory, of which only the start has memory behind it.

    So it can grow and shrink while captured graphs keep pointing into it.
    """

    def __init__(self, device: "Device") -> None:
        self._device = device
        self._addresses = device.reserve()
        self._extents: list[Buffer] = []
        self.address, self.limit, self.nbytes = self._addresses.address, self._addresses.nbytes, 0

    def grow(self, nbytes: int, purpose: str) -> None:
        """To at least `nbytes`, or else raises `MemoryError`."""
        if nbytes > self.nbytes:
            more = -(-(nbytes - self.nbytes) // self._device.granularity) * self._device.granularity
            with uninterrupted():  # the driver refuses to map an address twice, so the count must stay right
                self._extents.append(self._device.map(self._addresses, self.nbytes, more, purpose))
                self.nbytes += more

    def shrink(self, nbytes: int) -> None:
        """Gives the driver back whatever `grow` has added wholly past `nbytes`."""
        while self._extents and self.nbytes - self._extents[-1].nbytes >= nbytes:
            with uninterrupted():
                self.nbytes -= self._extents.pop().nbytes


class _Block:
    """Owns some bytes of an arena, for as long as an array or a view refers to it."""

    def __init__(self, region: Region) -> None:
        self.region = region


class Arena:
    """Hands out memory without calling the driver, and takes it back when the last view of it is dropped.

    That is safe because all that uses one arena runs in order, on one stream or as graphs on it. The arena grows to the
    most that was ever in use at once. It is for one thread at a time.
    """

    def __init__(self, device: "Device", purpose: str) -> None:
        self._device, self._purpose = device, purpose
        self._region = Region(device)
        self._used: list[tuple[int, int, weakref.ref[_Block]]] = []  # start and end, in order

    @property
    def nbytes(self) -> int:
        return self._region.nbytes

    def empty(self, shape: Sequence[int], dtype: str) -> DeviceArray:
        size = -(-prod(shape) * dtype_named(dtype).itemsize // _ALIGNMENT) * _ALIGNMENT
        start, block = 0, _Block(self._region)
        if size:
            self._used = [used for used in self._used if used[2]() is not None]
            for taken, end, _ in self._used:  # the first gap that fits
                if taken - start >= size:
                    break
                start = end
            self._region.grow(start + size, self._purpose)
            insort(self._used, (start, start + size, weakref.ref(block)))
        return DeviceArray(self._region.address + start, shape, dtype, self._device.index, block)

    def trim(self) -> None:
        """Gives the driver back the memory past the last array that is in use."""
        self._region.shrink(max((end for _, end, block in self._used if block() is not None), default=0))

    @contextmanager
    def serving(self, launch: Callable[[Work], object] | None = None) -> Iterator[None]:
        """In this block, ops on arrays of no framework take their results from here and wait for nothing.

        They go to `launch`, which by default enqueues them on the device's stream.
        """
        token = SCOPE.set(Scope(self, launch or self._device.launch))
        try:
            yield
        finally:
            SCOPE.reset(token)


class Scope(NamedTuple):
    arena: Arena
    launch: Callable[[Work], object]


SCOPE: ContextVar[Scope | None] = ContextVar("scope", default=None)


class _Foreign(NamedTuple):
    enqueue: Callable[[int], None]


def launch_in_scope(enqueue: Callable[[int], None]) -> None:
    """Work that is no op takes its place among the ops. `enqueue` is given the stream."""
    scope = SCOPE.get()
    assert scope
    scope.launch(_Foreign(enqueue))
