"""What `NgramTable.serve` gives. cpp/ngram/server.h has the thread and its protocol."""

import time
import weakref
from itertools import accumulate
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.frameworks import pinned
from nybble.frameworks.numpy import view

if TYPE_CHECKING:
    from nybble.runtime.driver import Device

_ALIGNMENT = 256  # no two arrays share a cache line, and every framework takes a view of each
_READY, _DRAFT_TAKEN = 0, 4  # places in the flags
_SPIN_MICROSECONDS, _NAP = 1000, 1e-4


class RequestBuffer(NamedTuple):
    """The int32 arrays of `ngram_ids`, at the server's capacity. Unused sequences repeat the last offset."""

    tokens: NDArray[np.int32]
    offsets: NDArray[np.int32]
    history: NDArray[np.int32]


class Stats(NamedTuple):
    """
    Attributes:
        requests: Those answered.
        hits, misses: Their rows that came from the cache, and from the files.
        cold: The misses that may have waited for the disk.
        prefetched: Rows that drafts brought into the cache.
        seconds: Spent on the requests.
    """

    requests: int
    hits: int
    misses: int
    cold: int
    prefetched: int
    seconds: float


class NgramServer:
    """A thread that answers one request at a time, until it is stopped, fails or is garbage.

    Each method acts at once on the host. Given a `stream`, it queues the same there, which a CUDA graph can capture.

    Attributes:
        request, draft: Filled before `submit`, and before `prefetch`.
        rows: ``[max_tokens, heads, a row]``, which begins with the request's rows after `wait`.
        flags: uint8 ``[8]``, for clients that do without the methods. Clearing byte 0 submits, and the thread sets it
            to 1 with its answer. Byte 1 is 0 while it serves, 1 once stopped and 2 once failed. Clearing byte 4
            prefetches.
    """

    def __init__(
        self,
        table: _core.NgramTable,
        hash: tuple[list[int], list[int], int],
        tokens: int,
        sequences: int,
        row: tuple[int, str],
        gpu: "Device | None",
    ) -> None:
        native_hash, (multipliers, sizes, eos) = _core.NgramHash(*hash), hash
        request_buffer = [
            (shape, "int32") for shape in ((tokens,), (sequences + 1,), (sequences, len(multipliers) - 1))
        ]
        arrays = _carve(
            [((8,), "uint8"), *request_buffer, *request_buffer, ((tokens, len(sizes), row[0]), row[1])], gpu
        )
        self.flags, self.rows = arrays[0], arrays[7]
        self.request, self.draft = RequestBuffer(*arrays[1:4]), RequestBuffer(*arrays[4:7])
        self.request.history.fill(eos)
        self.draft.history.fill(eos)
        self.gpu, self._address, self._reported = gpu, self.flags.ctypes.data, False
        self._native = _core.NgramServer(table, native_hash, list(map(view, arrays)), arrays)
        weakref.finalize(self, self._native.stop)  # also at exit, while the driver still maps the memory

    def submit(self, *, stream: Any = None) -> None:
        """Ask for the rows of `request`, which must stay as it is until `wait` has passed."""
        self.check()
        if stream is not None:
            gpu, handle = self._on(stream)
            gpu.clear_bytes(self._address + _READY, 1, handle)
        elif self._native.is_ready():
            self._native.submit()
        else:
            raise RuntimeError("the last request is not answered yet; wait for it before the next")

    def wait(self, *, stream: Any = None) -> None:
        """Wait for the answer, and raise if there will be none. A stream instead goes on once the server has ended."""
        if stream is not None:
            self.check()
            gpu, handle = self._on(stream)
            gpu.await_nonzero(self._address, handle)
            return
        if not self._native.wait(_SPIN_MICROSECONDS):
            while not self._native.wait(0):
                time.sleep(_NAP)  # which lets other threads and Ctrl-C through
        if not self._native.is_ready():
            self.check()

    def prefetch(self, *, stream: Any = None) -> None:
        """Have the rows of `draft` brought into the cache while no request waits. A malformed draft is ignored."""
        self.check()
        if stream is None:
            self._native.prefetch()
        else:
            gpu, handle = self._on(stream)
            gpu.clear_bytes(self._address + _DRAFT_TAKEN, 1, handle)

    def stats(self) -> Stats:
        return Stats(*self._native.stats())

    def close(self) -> None:
        """End the thread, and release whatever waits for it. Raises its fault, if no other call has."""
        if self._native.stop() and not self._reported:
            self.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._reported |= kind is not None
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a server has a thread and cannot be pickled or copied; serve again")

    def check(self) -> None:
        """Raise if the thread has ended."""
        if not self._native.has_ended():
            return
        if (fault := self._native.fault()) is None:
            raise RuntimeError("the server has been stopped")
        self._reported = True
        raise ValueError(f"the server has failed: {fault}")

    def _on(self, stream: Any) -> tuple["Device", int]:
        if self.gpu is None:
            raise ValueError("got a stream, but the server's memory is not pinned; serve with device='cuda'")
        from nybble.frameworks.streams import handle_of

        return self.gpu, handle_of(stream)


def _carve(described: list[tuple[tuple[int, ...], str]], gpu: "Device | None") -> list[NDArray[Any]]:
    """Arrays of these shapes and dtypes, from one allocation."""
    sizes = [-(-prod(shape) * np.dtype(dtype).itemsize // _ALIGNMENT) * _ALIGNMENT for shape, dtype in described]
    memory = pinned.zeros(sum(sizes) + _ALIGNMENT, gpu)
    starts = accumulate(sizes, initial=-memory.ctypes.data % _ALIGNMENT)
    return [np.ndarray(*array, memory, start) for array, start in zip(described, starts, strict=False)]
