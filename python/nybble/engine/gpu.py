"""A model on a GPU. Its two paths, graphs and the megakernel, share the weights, the pages and the states."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.engine.allocator import Allocator
from nybble.engine.batching import Drawn, Segment, rotary_offset
from nybble.engine.decoder import Decoder, logits_buffer, place_of
from nybble.engine.gpu_drafter import DeviceMtpDrafter
from nybble.engine.graphs import Graphs, activation_dtype, chunk_tokens, verifies_exactly
from nybble.engine.pools import DevicePool, Window, caches_by_pool
from nybble.engine.sequence import Backend, Sequence, draw
from nybble.layers import Architecture, Sampling, Vector, find
from nybble.layers.batch import PAGE_TOKENS
from nybble.layers.ngram import NgramEmbedding
from nybble.loading.upload import Uploader
from nybble.loading.values import Advance, Value
from nybble.megakernel.launch import Megakernel
from nybble.megakernel.limits import DeclinedError
from nybble.megakernel.plan import Plan, Pools
from nybble.megakernel.stepper import Stepper
from nybble.runtime.arena import Arena
from nybble.runtime.arrays import DeviceArray
from nybble.runtime.driver import Buffer, Device, Event
from nybble.runtime.dtypes import name_of
from nybble.runtime.interrupts import uninterrupted

_ALL_LOGITS_BYTES = 64 << 20  # in one step
_LEAST_HEADROOM = 1 << 30  # bytes that a batch leaves free, for activations and for other programs
_SHORT_PROMPT = 3  # up to this many tokens, the megakernel is faster than a graph of two hundred kernels
# Estimates. A round leaves the GPU idle while the host compares tokens, which a plain step does not.
_ROUND_COSTS = {"ngram": (0.3, 0.1), "mtp": (0.4, 0.2)}


class GpuBackend(Backend):
    pages: DevicePool
    window_pages: DevicePool
    states: DevicePool
    decoder: Decoder | None = None
    drafter: DeviceMtpDrafter | None = None
    runs_ahead = True
    round_costs = _ROUND_COSTS
    declined = ""  # why there is no megakernel

    def __init__(
        self,
        architecture: Architecture,
        arrays: Mapping[str, Value],
        advance: Advance,
        device: Device,
        blocks: int | None,
        cache_memory: int | None,
    ) -> None:
        # A block takes all of a multiprocessor's shared memory, and all blocks must be resident at once.
        if blocks is not None and blocks > device.multiprocessors:
            raise ValueError(
                f"blocks is {blocks}, but at most {device.multiprocessors} can be resident on {device.name}"
            )
        self.architecture, self.gpu, self.device, self.lock = architecture, device, f"cuda:{device.index}", device.lock
        *paged, states = caches_by_pool(architecture)
        self.pages, self.window_pages = (DevicePool(caches, activation_dtype(device), device) for caches in paged)
        self.states, self.chunk_tokens = DevicePool(states, "float32", device), chunk_tokens(architecture)
        window = Window(architecture.window, self.chunk_tokens) if architecture.window else None
        self.memory = Allocator(
            (self.pages, self.window_pages, self.states), window, cache_memory, partial(_share, device)
        )
        table_width = min(-(-architecture.max_positions // PAGE_TOKENS), self.pages.limit)
        self.graphs = self._new_graphs(table_width)
        self._ngram_tables = find(NgramEmbedding, architecture)
        if architecture.mtp:
            self.drafter = DeviceMtpDrafter(architecture, self.memory, self.chunk_tokens, self.graphs, device)
        self._pinned: Buffer | None = None
        self._downloading = threading.Lock()

        uploader, plan = Uploader(arrays, device, advance), None
        self._matrices = matrices = uploader.matrices(architecture)
        of_pages = [self.pages, self.window_pages, *([self.drafter.pool] if self.drafter else [])]
        starts = {cache: start for pool in (*of_pages, self.states) for cache, start in pool.starts.items()}
        pools = Pools(starts, [(pool.address, pool.limit) for pool in of_pages])
        try:
            if not self.declined:
                plan = Plan(architecture, blocks or device.multiprocessors, device.shared_memory, matrices, pools)
        except DeclinedError as reason:
            self.declined = str(reason)
        self._vectors = [
            *find(Vector, architecture),
            *find(Vector, architecture.mtp),
            *(plan.vectors() if plan else ()),
        ]
        uploader.vectors(self._vectors)
        self.megakernel = Megakernel(plan, device) if plan else None
        if plan and self.megakernel:
            self.blocks, self.max_blocks = plan.blocks, device.multiprocessors
            self.decoder = Decoder(self.megakernel, table_width, self.pages.entry_bytes, self.states, self.drafter)

    @property
    def has_watchdog(self) -> bool:
        return self.gpu.has_watchdog

    def verifies_exactly(self) -> bool:
        return not self.megakernel and verifies_exactly(self.architecture)

    def sequence(self, capacity: int) -> "GpuSequence":
        return GpuSequence(self, capacity)

    def forward(self, segments: list[Segment], all_logits: bool, drawn: Iterable[Drawn] = ()) -> DeviceArray:
        try:
            logits, self.stream = self.graphs.run(segments, all_logits, drawn)
        except MemoryError:  # from a capture, so nothing has run
            if not self.memory.reclaim():
                raise
            logits, self.stream = self.graphs.run(segments, all_logits, drawn)
        return logits

    @contextmanager
    def sampling(self) -> Iterator[None]:
        with self.gpu.current(), self._sampling_arena.serving():
            yield

    def put(self, array: NDArray[Any]) -> DeviceArray:
        copy = self._sampling_arena.empty(array.shape, name_of(array.dtype))
        self.gpu.upload(copy.address, array)
        return copy

    def fetch(self, arrays: Iterable[DeviceArray]) -> Callable[[], list[NDArray[Any]]]:
        """Into pinned memory: a copy to any other would block until it is done."""
        arrays = list(arrays)
        *starts, size = accumulate((array.nbytes for array in arrays), initial=0)
        if not self._pinned or self._pinned.nbytes < size:
            self._pinned = self.gpu.allocate_pinned(max(2 * size, 1 << 16))
            self._host = self._pinned.host_view()
        copies = [np.ndarray(a.shape, a.dtype, self._host, start) for a, start in zip(arrays, starts, strict=True)]
        for start, array in zip(starts, arrays, strict=True):
            self.gpu.copy(self._pinned.address + start, array.address, array.nbytes)
        end = self.gpu.record()

        def wait() -> list[NDArray[Any]]:
            end.wait()
            if self.decoder:
                self.decoder.check()
            self.check_results()
            return copies

        return wait

    def check_results(self) -> None:
        """After a wait for the GPU: raise if rows of n-grams could not be read, or another rank has failed."""
        for table in self._ngram_tables:
            table.lookup.check()

    def download_logits(self, logits: DeviceArray) -> NDArray[np.float32]:
        """One row, through pinned memory. Unlike the driver's own copy, that leaves the result in the CPU's cache."""
        with self._downloading:
            self.gpu.copy(self._pinned_logits.address, logits.address, logits.nbytes)
            end, result = self.gpu.record(), np.empty(logits.shape, np.float32)
            result.fill(0)  # its pages are mapped while the GPU still works
            end.wait()
            result[:] = self._pinned_logits.host_view().view(np.float32)
        return result

    def check_health(self) -> None:
        """A kernel's failure is sticky: every later call reports it."""
        try:
            self.gpu.synchronize()
        except RuntimeError as error:
            self.fault = f"{self.gpu.name} has failed, and the program must be started again ({error})"

    def reload(self, arrays: Mapping[str, Value]) -> None:
        uploader = Uploader(arrays, self.gpu, lambda: None)
        uploader.matrices(self.architecture, self._matrices)
        uploader.overwrite_vectors(self._vectors)
        if self.megakernel:
            self.megakernel.reload()

    def _new_graphs(self, table_width: int) -> Graphs:
        return Graphs(self.architecture.forward, self.memory.arrays, table_width, self.gpu, self.architecture.history)

    @cached_property
    def _pinned_logits(self) -> Buffer:
        return self.gpu.allocate_pinned(4 * self.architecture.vocab_size)

    @cached_property
    def _sampling_arena(self) -> Arena:
        return Arena(self.gpu, "sampling")


def _share(device: Device, held: int) -> float:
    free, total = device.memory()
    return max(free + held - max(total // 20, _LEAST_HEADROOM), (free + held) / 2)


class GpuSequence(Sequence):
    """It takes the pages for its whole capacity at once, so that no later call runs out of them."""

    _backend: GpuBackend

    def __init__(self, backend: GpuBackend, capacity: int) -> None:
        super().__init__(backend, capacity)
        self._gpu, self._vocabulary = backend.gpu, backend.architecture.vocab_size
        with backend.lock:
            self._reserve(capacity)
        self._logits, self._stepper = logits_buffer(self._gpu, 1, self._vocabulary, self._purpose)[0], None
        if backend.megakernel:
            outputs = {"logits": self._logits.address}
            self._stepper = Stepper(backend.megakernel, capacity, len(self._pages), outputs, self._purpose)
            self._stepper.attach(self.tokens, place_of(self._segment([]), backend.states))

    def append(self, tokens: list[int], all_logits: bool) -> NDArray[np.float32]:
        self._settle()
        if self._stepper:
            self._stepper.raise_for_status()
        if len(tokens) > self._room():
            raise ValueError(f"cannot append {len(tokens)} tokens: the context has room for {self._room()}")
        self._refresh(len(self.tokens) + len(tokens))
        if not all_logits:
            self._feed(tokens, None)
            logits = self._backend.download_logits(self._logits)
            self._backend.check_results()
            return logits
        rows = np.empty((len(tokens), self._vocabulary), np.float32)
        count = self._backend.tokens_with_logits_in(_ALL_LOGITS_BYTES)
        for start in range(0, len(tokens), count):
            self._feed(tokens[start : start + count], rows[start : start + count])
        self._backend.check_results()
        return rows

    def decode(self, n: int, sampling: Sampling, stop_tokens: frozenset[int]) -> Generator[int, None, None]:
        self._settle()
        end, short = len(self.tokens) + min(n, self._room()), self._backend.architecture.short_length
        while (length := len(self.tokens)) < end:
            if self._stepper and self._rotary_offset == rotary_offset(length + 1, short):
                yield from self._stepper.decode(
                    (min(end, short) if length < short else end) - length, sampling, stop_tokens
                )
            else:
                yield from super().decode(1, sampling, stop_tokens)
            if len(self.tokens) == length or self.tokens[-1] in stop_tokens:
                return

    def reset(self) -> None:
        self._settle()
        super().reset()
        if self._stepper:
            self._stepper.reset()

    def copy(self) -> Sequence:
        self._settle()
        twin = super().copy()
        assert isinstance(twin, GpuSequence)
        self._gpu.copy(twin._logits.address, self._logits.address, self._logits.nbytes)
        if self._stepper and twin._stepper:
            twin._stepper.move_to(place_of(twin._segment([]), self._backend.states))
            twin._stepper.reset(self._stepper.status)
        return twin

    def _settle(self) -> None:
        if self._stepper:
            self._stepper.settle()

    def _refresh(self, length: int) -> None:
        super()._refresh(length)
        if self._stepper and self._backend.architecture.short_length:
            self._stepper.move_to(place_of(self._segment([]), self._backend.states))

    def _room(self) -> int:
        """Callers check this too, but an interrupt in `_settle` leaves them too short a list of tokens to go by."""
        return self._capacity - len(self.tokens)

    def _feed(self, tokens: list[int], rows: NDArray[np.float32] | None) -> None:
        """Append `tokens`, and fill `rows` with the logits of each."""
        if self._stepper and len(tokens) <= _SHORT_PROMPT:
            self._stepper.feed(tokens, rows)
            return
        # The host stays one chunk ahead of the GPU, so that Ctrl-C ends a long prompt soon.
        size, ends = self._backend.chunk_tokens, list[Event]()
        for start in range(0, len(tokens), size):
            self._replay(tokens[start : start + size], None if rows is None else rows[start : start + size])
            if start + size < len(tokens) or ends:
                ends.append(self._gpu.record())
            if len(ends) > 1:
                ends[-2].wait()

    def _replay(self, tokens: list[int], rows: NDArray[np.float32] | None) -> None:
        with self._backend.lock, uninterrupted():
            logits = self._backend.forward([self._segment(tokens)], rows is not None)
            last = logits[0 if rows is None else len(tokens) - 1]
            self._gpu.copy(self._logits.address, last.address, last.nbytes)
            self.tokens += tokens
            if rows is not None:
                self._gpu.download(rows, logits.address)

    def _draw(self, indices: NDArray[np.int32], sampling: Sampling) -> int:
        arena, token = self._backend.graphs.arena, np.empty(1, np.int32)
        with self._backend.lock, self._gpu.current(), arena.serving():
            on_gpu = arena.empty(indices.shape, "int32")
            self._gpu.upload(on_gpu.address, indices)
            self._gpu.download(token, draw(self._logits, on_gpu, sampling).address)
        self._backend.check_results()
        return int(token[0])

    def _step(self, token: int) -> None:
        self._refresh(len(self.tokens) + 1)
        self._replay([token], None)
