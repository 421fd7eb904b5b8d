"""Rank 0 of a tensor-parallel model. It alone schedules and samples, and tells the others each step and pool change."""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from nybble.dispatch.adapters.numpy import observing
from nybble.engine.batching import Drawn, Segment
from nybble.engine.eager import CpuBackend, CpuSequence
from nybble.engine.pools import Pool
from nybble.engine.sequence import Backend
from nybble.engine.team import Team
from nybble.frameworks import Array
from nybble.runtime.interrupts import uninterrupted

_AHEAD_BYTES = 64 << 20  # since growing waits for every rank's answer


def resize(pool: Pool, entries: int, purpose: str = "the caches") -> None:
    """Of a rank's own pool, which only provides the memory: a `MirroredPool` says which entries are in use."""
    if entries > pool.used:
        pool.take(entries - pool.used, purpose)
    else:
        pool.give_back(range(entries, pool.used))


class MirroredPool(Pool):
    """Each entry stands for the one of that number in a pool of every rank."""

    def __init__(self, own: Pool, number: int, team: Team) -> None:
        super().__init__()
        self.arrays, self.entry_bytes, self.limit = own.arrays, own.entry_bytes, own.limit
        self._own, self._number, self._team = own, number, team

    def copy(self, targets: Sequence[int], sources: Sequence[int]) -> None:
        if self.arrays:
            with uninterrupted():
                self._team.mention("copy", self._number, targets, sources)
                self._own.copy(targets, sources)

    def zero(self, entry: int) -> None:
        if self.arrays:
            with uninterrupted():
                self._team.mention("zero", self._number, entry)
                self._own.zero(entry)

    def _grow(self, entries: int, purpose: str) -> None:
        if self.arrays and entries > self._own.used:
            if self._grows_ahead:
                with suppress(MemoryError):
                    return self._grow_all(entries + _AHEAD_BYTES // self.entry_bytes, purpose)
            self._grow_all(entries, purpose)
        return None

    def _grow_all(self, entries: int, purpose: str) -> None:
        before = self._own.used
        with uninterrupted():
            resize(self._own, entries, purpose)
            try:
                self._team.ask("grow", self._number, entries, purpose)
            except MemoryError:
                self._shrink(before)
                raise

    def _shrink(self, entries: int) -> None:
        if entries < self._own.used:
            self._team.mention("shrink", self._number, entries)
            resize(self._own, entries)


class Leader(Backend):
    """Mixed into the backend of a device."""

    team: Team
    _fault = ""

    def lead(self, team: Team, neighbors: int) -> None:
        """So many ranks, with this one, have their memory from its device."""
        self.team, self.ranks = team, team.size
        pools = [MirroredPool(pool, number, team) for number, pool in enumerate(self.memory.pools)]
        self.pages, self.window_pages, self.states = pools
        self.memory = self.memory.of_one_among(neighbors, pools)
        weakref.finalize(self, team.end, "the model is gone", gently=True).atexit = False  # then they end by themselves

    @property
    def fault(self) -> str:
        return self._fault or self.team.fault

    @fault.setter
    def fault(self, fault: str) -> None:
        self._fault = fault


class CpuLeader(Leader, CpuBackend):
    def sequence(self, capacity: int) -> "_CpuSequence":
        return _CpuSequence(self, capacity)

    def forward(self, segments: list[Segment], all_logits: bool, drawn: Iterable[Drawn] = ()) -> Array:
        drawn = list(drawn)
        with self.team.in_step(), observing(lambda _: None):  # the engine's observer would abandon the step
            self.team.tell("forward", segments, all_logits, drawn)
            return super().forward(segments, all_logits, drawn)


class _CpuSequence(CpuSequence):
    _backend: CpuLeader

    def append(self, tokens: list[int], all_logits: bool) -> NDArray[np.float32]:
        """After an interrupt, all ranks put the recurrent state back."""
        team, length = self._backend.team, len(self.tokens) + len(tokens)
        with self._backend.lock:
            self._reserve(length)
            self._refresh(length)
            team.mention("save", self._slot)
            try:
                return super().append(tokens, all_logits)
            except BaseException:
                if len(self.tokens) < length:  # or it came so late that this rank keeps the tokens
                    team.mention("restore", self._slot)
                raise
