"""On the CPU, a model's forward runs eagerly, on NumPy arrays in float32."""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.dispatch.adapters.numpy import Call, observing, replay
from nybble.engine import memory
from nybble.engine.allocator import Allocator
from nybble.engine.batching import BatchShape, Drawn, Segment
from nybble.engine.drafters import HostMtpDrafter
from nybble.engine.pools import HostPool, Window, caches_by_pool
from nybble.engine.sequence import Backend, Sequence, draw
from nybble.frameworks import Array
from nybble.layers import Architecture, Sampling
from nybble.loading.host import load_on_host
from nybble.loading.values import Advance, Value

_CHUNK_TOKENS = 384  # enough for efficient GEMMs, and few enough for the activations to stay in the cache
_ROUND_COSTS = {"ngram": (0.15, 0.22), "mtp": (0.2, 0.3)}


class _Step(NamedTuple):
    indices: NDArray[np.int32]
    calls: list[Call]
    results: tuple[Array, Array]


class CpuBackend(Backend):
    device, chunk_tokens, runs_ahead = "cpu", _CHUNK_TOKENS, False
    round_costs = _ROUND_COSTS

    def __init__(
        self, architecture: Architecture, arrays: Mapping[str, Value], advance: Advance, cache_memory: int | None
    ) -> None:
        load_on_host(architecture, arrays, advance)
        self.architecture, self.lock = architecture, threading.RLock()
        self._steps: dict[BatchShape, _Step] = {}  # the last one and its rounds of drafts, until a pool moves
        pools = [HostPool(caches, self._steps.clear) for caches in caches_by_pool(architecture)]
        self.pages, self.window_pages, self.states = pools
        window = Window(architecture.window, self.chunk_tokens) if architecture.window else None
        self.memory = Allocator(pools, window, cache_memory, _share)
        if architecture.mtp:
            self.drafter = HostMtpDrafter(architecture, self.memory, self.chunk_tokens)

    def verifies_exactly(self) -> bool:
        return True  # to float32's rounding

    def sequence(self, capacity: int) -> "CpuSequence":
        return CpuSequence(self, capacity)

    def forward(self, segments: list[Segment], all_logits: bool, drawn: Iterable[Drawn] = ()) -> Array:
        shape = BatchShape.of(segments, all_logits)._replace(history=self.architecture.history)
        indices = np.resize(shape.pack(segments), sum(shape.sizes))
        for row, ids in drawn:
            indices[row : row + len(ids)] = ids
        logits, self.stream = self._run(shape, indices)
        return logits

    def _run(self, shape: BatchShape, indices: NDArray[np.int32]) -> tuple[Array, Array]:
        caches = self.memory.arrays
        if shape.tokens > shape.sequences and not shape.has_snapshots:
            return self.architecture.forward(shape.batch(indices, caches, "float32", "float32"))

        # Checking the ops' arguments would add a third to a small model's decode step, so it is done once.
        if step := self._steps.get(shape):
            step.indices[:] = indices
            replay(step.calls)
            return step.results
        calls = list[Call]()
        with observing(calls.append):
            results = self.architecture.forward(shape.batch(indices, caches, "float32", "float32"))
        if any((each.sequences, each.table_width) != (shape.sequences, shape.table_width) for each in self._steps):
            self._steps.clear()
        self._steps[shape] = _Step(indices, calls, results)
        return results

    def sampling(self) -> AbstractContextManager[object]:
        return nullcontext()

    def put(self, array: NDArray[Any]) -> Array:
        return array

    def fetch(self, arrays: Iterable[Array]) -> Callable[[], list[NDArray[Any]]]:
        return list(arrays).copy

    def reload(self, arrays: Mapping[str, Value]) -> None:
        self._steps.clear()
        load_on_host(self.architecture, arrays, lambda: None)


def _share(held: int) -> float:
    """Linux kills a process that has taken too much, so this stays well clear."""
    return (memory.available() + held) / 2


class CpuSequence(Sequence):
    """It takes pages as it grows, so a large capacity costs nothing."""

    _logits = np.empty(0, np.float32)

    def append(self, tokens: list[int], all_logits: bool) -> NDArray[np.float32]:
        """An interrupt can come between any two layers. It then puts the recurrent state back, and nothing changes."""
        backend, length, logits = self._backend, len(self.tokens), self._logits
        rows = np.empty((len(tokens) if all_logits else 0, backend.architecture.vocab_size), np.float32)
        with backend.lock:
            self._reserve(length + len(tokens))
            self._refresh(length + len(tokens))
            saved = {cache: array[self._slot].copy() for cache, array in backend.states.arrays.items()}
            try:
                for start in range(0, len(tokens), backend.chunk_tokens):
                    chunk = tokens[start : start + backend.chunk_tokens]
                    result = backend.forward([self._segment(chunk)], all_logits)
                    if all_logits:
                        rows[start : start + len(chunk)] = result
                    self._logits = result[-1].copy()
                    self.tokens += chunk
            except BaseException:
                for cache, state in saved.items():
                    backend.states.arrays[cache][self._slot] = state
                if len(self._window_table) > len(self._ring) and len(self.tokens) > length:  # its window is overwritten
                    self._rotary_offset = None
                self._logits, self.tokens[length:] = logits, []
                raise
        return rows if all_logits else self._logits.copy()

    def copy(self) -> Sequence:
        twin = super().copy()
        assert isinstance(twin, CpuSequence)
        twin._logits = self._logits
        return twin

    def _draw(self, indices: NDArray[np.int32], sampling: Sampling) -> int:
        return int(draw(self._logits, indices, sampling)[0])

    def _step(self, token: int) -> None:
        self.append([token], all_logits=False)
