"""A rank other than 0. It loads its share of the model, and then does to its own pools and graphs what rank 0 does."""

import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from nybble.collectives.exchanges import connect
from nybble.dispatch import choices
from nybble.engine.batching import Drawn, Segment
from nybble.engine.devices import Placement
from nybble.engine.leader import resize
from nybble.engine.loading import open_weights
from nybble.engine.parallel import load_share
from nybble.engine.sequence import Backend
from nybble.frameworks import Array


class Line:
    """To rank 0."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)
        self.send, self.receive = self._connection.send, self._connection.recv
        self.deferred: list[tuple[Any, ...]] = []

    def gather(self, item: object) -> list[Any]:
        """Commands that the garbage collector has slipped in wait for the step's end."""
        try:
            self.send(item)
            while (command := self.receive())[0] != "gathered":
                self.deferred.append(command)
        except (EOFError, OSError):  # rank 0 knows why
            os._exit(0)
        return list(command[1])

    def answer(self, work: Callable[[], object]) -> None:
        try:
            work()
        except MemoryError as error:  # which rank 0 can get over
            self.send(MemoryError(str(error)))
        else:
            self.send(None)


class Follower:
    """Its methods are the commands. Pools are named by their place in the allocator's list."""

    def __init__(self, backend: Backend, line: Line) -> None:
        self._backend, self._pools, self._line = backend, backend.memory.pools, line
        self._saved: list[Array] = []

    def prepare(self, segments: list[Segment], all_logits: bool, tuned: dict[choices.Problem, choices.Choice]) -> None:
        """With rank 0's kernels, or a router could round differently here, and choose another expert."""
        from nybble.engine.gpu_ranks import GpuRank

        backend = self._backend
        assert isinstance(backend, GpuRank)
        choices.TUNED.update(tuned)
        self._line.answer(lambda: backend.graphs.prepare(segments, all_logits))

    def forward(self, segments: list[Segment], all_logits: bool, drawn: list[Drawn]) -> None:
        self._backend.check_results()  # rank 0 would go on adding this rank's wrong terms
        self._backend.forward(segments, all_logits, drawn)

    def grow(self, pool: int, entries: int, purpose: str) -> None:
        self._line.answer(lambda: resize(self._pools[pool], entries, purpose))

    def shrink(self, pool: int, entries: int) -> None:
        resize(self._pools[pool], entries)

    def copy(self, pool: int, targets: Sequence[int], sources: Sequence[int]) -> None:
        self._pools[pool].copy(targets, sources)

    def zero(self, pool: int, entry: int) -> None:
        self._pools[pool].zero(entry)

    def save(self, slot: int) -> None:
        self._saved = [array[slot].copy() for array in self._backend.states.arrays.values()]

    def restore(self, slot: int) -> None:
        for array, state in zip(self._backend.states.arrays.values(), self._saved, strict=True):
            array[slot] = state


def main() -> None:
    rank, descriptor, parent = map(int, sys.argv[1:4])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to every process, and rank 0 may want to drain
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    warnings.simplefilter("ignore")  # rank 0 gives the same
    try:
        with suppress(EOFError, ConnectionError):
            _follow(rank, Line(descriptor))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # there is nothing to tidy up, and a kernel may be waiting for rank 0


def _follow(rank: int, line: Line) -> None:
    try:
        _, files, options, devices = line.receive()
        placement = Placement(devices[rank], None, **options)
        exchange = connect(rank, len(devices), line.gather, placement.gpu)
        backend = load_share(placement, *open_weights(files), exchange)
    except (EOFError, ConnectionError):
        raise
    except Exception as error:
        kind = next((kind for kind in (MemoryError, ValueError) if isinstance(error, kind)), RuntimeError)
        line.send(kind(str(error)))
        while True:
            line.receive()
    line.send(None)
    follower = Follower(backend, line)
    try:
        while True:
            name, *arguments = line.deferred.pop(0) if line.deferred else line.receive()
            getattr(follower, name)(*arguments)
    except EOFError:
        with suppress(RuntimeError):
            exchange.close()  # so that rank 0 can free its buffer


def _die_with(parent: int) -> None:
    """The socket would not tell: a fork of the parent keeps it open, and this process may be busy."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
