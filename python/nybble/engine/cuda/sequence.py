"""One sequence's caches on a GPU, and the host's side of a running kernel."""

import signal
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nybble.engine.backend import NonFiniteLogitsError, Sampling
from nybble.engine.cuda.records import MAILBOX, Fields, kernel, round_up
from nybble.runtime.driver import Buffer, Event, pauses

if TYPE_CHECKING:
    from nybble.engine.cuda.backend import CudaBackend

_ALL_LOGITS_BYTES = 64 << 20  # per launch
_WATCHED_SECONDS = 0.05  # for one launch, where a display's watchdog ends kernels after a few seconds
_SHORT_PROMPT = 3  # up to this many tokens, the decode kernel is faster than the prefill's two hundred launches


class CudaSequence:
    def __init__(self, backend: "CudaBackend", capacity: int) -> None:
        self.tokens: list[int] = []
        self._backend, self._gpu, self._capacity = backend, backend.gpu, capacity
        gpu, plan, vocabulary = backend.gpu, backend.plan, round_up(backend.vocab_size, kernel.TILE_ROWS)
        cache_bytes = -(-capacity // plan.page_tokens) * plan.page_bytes
        purpose = f"a context of {capacity} tokens"
        self._caches = gpu.allocate(plan.caches * cache_bytes, purpose)
        self._state = gpu.allocate(4 * plan.state_floats, purpose)
        self._logits = gpu.allocate(4 * vocabulary, purpose)
        self._seen = gpu.allocate(vocabulary, purpose)
        self._ids = gpu.allocate(4 * max(capacity, vocabulary), purpose)  # a prompt, or the stop tokens
        pinned = gpu.allocate_pinned(MAILBOX.itemsize + 4 * capacity)
        self._mailbox = pinned.host_view()[: MAILBOX.itemsize].view(MAILBOX)
        self._appended = pinned.host_view()[MAILBOX.itemsize :].view(np.int32)
        self._memory = {
            "caches": self._caches.address,
            "cache_bytes": cache_bytes,
            "state": self._state.address,
            "logits": self._logits.address,
        }
        self._fields = {
            **self._memory,
            "seen": self._seen.address,
            "mailbox": pinned.address,
            "appended": pinned.address + MAILBOX.itemsize,
        }
        self._running = False
        self._end: Event | None = None
        self.reset()

    def reset(self) -> None:
        """The caches need no clearing: the kernel never uses what lies past the position."""
        self._settle()
        self._gpu.zero(self._state)
        self._mailbox["status"] = kernel.Status.OK
        self.tokens = []

    def copy(self, capacity: int | None = None) -> "CudaSequence":
        self._settle()
        twin, plan = CudaSequence(self._backend, max(capacity or self._capacity, len(self.tokens))), self._backend.plan
        used = -(-len(self.tokens) // plan.page_tokens) * plan.page_bytes
        for i in range(plan.caches if used else 0):
            self._gpu.copy(*(each._caches.part(i * each._memory["cache_bytes"], used) for each in (twin, self)))
        self._gpu.copy(twin._state, self._state)
        self._gpu.copy(twin._logits, self._logits)
        twin._mailbox[:] = self._mailbox
        twin.tokens = self.tokens.copy()
        return twin

    def append(self, tokens: list[int], all_logits: bool) -> NDArray[np.float32]:
        vocabulary = self._backend.vocab_size
        if not all_logits:
            logits = np.empty(vocabulary, np.float32)
            self._feed(tokens, None)
            logits.fill(0)  # its pages are mapped while a prefill still runs
            self._gpu.download(logits, self._logits.address)
            return logits
        rows = np.empty((len(tokens), vocabulary), np.float32)
        count = min(len(tokens), max(1, _ALL_LOGITS_BYTES // rows[0].nbytes))
        scratch = self._gpu.allocate(count * rows[0].nbytes, "the logits")
        for start in range(0, len(tokens), count):
            self._feed(tokens[start : start + count], scratch)
            self._gpu.download(rows[start : start + count], scratch.address)
        return rows

    def decode(self, n: int, sampling: Sampling, stop_tokens: frozenset[int]) -> Generator[int, None, None]:
        self._settle()
        if not (n := min(n, self._room())):
            return
        if sampling.repetition_penalty != 1:
            seen = np.zeros(self._seen.nbytes, np.uint8)
            seen[self.tokens] = 1
            self._gpu.upload(self._seen.address, seen)
        self._gpu.upload(self._ids.address, np.array(list(stop_tokens), np.int32))
        options = {**asdict(sampling), "top_k": sampling.top_k or 0}
        fields = {"sampling": options, "stop_tokens": self._ids.address, "stop_count": len(stop_tokens)}
        for _, steps in self._launches(n):
            yield from self._run(steps, fields)
            if self.tokens[-1] in stop_tokens:
                return

    def _launches(self, steps: int) -> Iterator[tuple[int, int]]:
        """The first step and the number of steps of each launch. Only a GPU with a watchdog needs more than one."""
        first, size = 0, 1 if self._gpu.has_watchdog else steps
        while first < steps:
            count, began = min(size, steps - first), time.perf_counter()
            yield first, count
            fitting = int(count * _WATCHED_SECONDS / (time.perf_counter() - began))
            first, size = first + count, max(1, min(fitting, 2 * count))

    def _room(self) -> int:
        """Callers check this too, but an interrupt in `_settle` leaves them too short a list of tokens to go by."""
        return self._capacity - len(self.tokens)

    def _feed(self, tokens: list[int], all_logits: Buffer | None) -> None:
        self._settle()
        self._raise_for_status()
        if len(tokens) > self._room():
            raise ValueError(f"cannot append {len(tokens)} tokens: the context has room for {self._room()}")
        self._gpu.upload(self._ids.address, np.array(tokens, np.int32))
        if self._backend.can_prefill and len(tokens) > _SHORT_PROMPT:
            self._prefill(tokens, all_logits)
            return
        for first, steps in self._launches(len(tokens)):
            logits = all_logits.address + 4 * first * self._backend.vocab_size if all_logits else 0
            with closing(self._run(steps, {"prompt": self._ids.address + 4 * first, "all_logits": logits})) as appended:
                for _ in appended:
                    pass

    def _prefill(self, tokens: list[int], all_logits: Buffer | None) -> None:
        """The host stays one piece ahead of the GPU, so that Ctrl-C ends a long prompt soon."""
        prefill, row_bytes, ends = self._backend.prefill(), 4 * self._backend.vocab_size, list[Event]()
        for start in range(0, len(tokens), prefill.tokens):
            piece = tokens[start : start + prefill.tokens]
            fields = {"position": len(self.tokens), "tokens": len(piece), "prompt": self._ids.address + 4 * start}
            if all_logits:
                fields |= {"logits": all_logits.address + start * row_bytes, "all_logits": 1}
            with _uninterrupted():
                ends.append(prefill.launch({**self._memory, **fields}))
                if all_logits:
                    self._gpu.copy(self._logits, all_logits.part((start + len(piece) - 1) * row_bytes, row_bytes))
                self.tokens += piece
            if len(ends) > 1:
                ends[-2].wait()

    def _run(self, steps: int, fields: Fields) -> Generator[int, None, None]:
        """Launch the kernel, and yield each token as its step begins."""
        self._raise_for_status()
        self._appended[:steps] = -1
        self._mailbox["cancel"] = 0
        self._start, self._steps, read = len(self.tokens), steps, 0
        self._running = True  # first, since Ctrl-C can come between the launch and the next line
        try:
            event = self._backend.launch({**self._fields, **fields, "position": len(self.tokens), "steps": steps})
            self._end = event
            for _ in pauses():
                ended = event.done()
                while read < steps and self._appended[read] >= 0:
                    yield int(self._appended[read])
                    read += 1
                if ended:
                    break
        finally:
            self._settle()
        self._raise_for_status()

    def _settle(self) -> None:
        """End the running kernel, if there is one, and take note of what it appended."""
        if not self._running:
            return
        self._mailbox["cancel"] = 1
        (self._end or self._gpu.record()).wait()
        appended = self._appended[: self._steps]
        self.tokens[self._start :] = appended[appended >= 0].tolist()  # after an interrupt, this may run again
        self._running, self._end = False, None

    def _raise_for_status(self) -> None:
        """A failed step leaves nonsense in the caches, so its status stands until a reset."""
        if self._mailbox["status"][0] == kernel.Status.NON_FINITE:
            raise NonFiniteLogitsError
        if self._mailbox["status"][0] == kernel.Status.TIMED_OUT:
            raise RuntimeError("the decode kernel gave up waiting for one of its blocks; reset the context")


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back, which could otherwise come between a launch and the note of what it appends."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    pending: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: pending.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            signal.raise_signal(signal.SIGINT)
