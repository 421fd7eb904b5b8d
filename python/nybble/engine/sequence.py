"""A model on a device, and one sequence of it: what `Model` and `Context` build on. Arguments are checked already."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import NonFiniteLogitsError
from nybble.engine.allocator import Allocator
from nybble.engine.batching import Drawn, Segment, history_of, rotary_offset
from nybble.engine.pools import Pool
from nybble.frameworks import Array
from nybble.layers import Architecture, Sampling
from nybble.layers.batch import PAGE_TOKENS
from nybble.loading.values import Value
from nybble.ops.sample import sample
from nybble.runtime.interrupts import uninterrupted

if TYPE_CHECKING:
    from nybble.engine.decoder import Decoder
    from nybble.engine.drafters import MtpDrafter


class Backend(ABC):
    """A model's weights and pools on one device."""

    architecture: Architecture
    device: str  # "cpu" or "cuda:N"
    ranks = 1  # with more, this is rank 0, and `architecture` is its share
    blocks: int | None = None  # the megakernel's grid, if the model has one
    max_blocks: int | None = None
    pages: Pool
    window_pages: Pool
    states: Pool
    memory: Allocator
    lock: threading.RLock  # held over a step, and until its logits have been copied
    chunk_tokens: int  # the most in one step
    runs_ahead: bool  # a call only enqueues its work
    decoder: "Decoder | None" = None
    drafter: "MtpDrafter | None" = None
    stream: Array  # the last forward's residual stream before the final norm, which lasts as long as its logits
    round_costs: Mapping[str, tuple[float, float]]  # for each drafter, the steps that a round and each draft add
    fault = ""  # why it cannot be used
    version = 0  # of its weights

    @property
    def has_watchdog(self) -> bool:
        return False

    def check_health(self) -> None:  # noqa: B027 - the CPU does not break
        """After a failure: set `fault` if the device is of no more use."""

    def check_results(self) -> None:  # noqa: B027 - the CPU's steps raise by themselves
        """Raises if a step that has ended has failed."""

    def tokens_with_logits_in(self, nbytes: int) -> int:
        """The size of a step that keeps the logits of all its tokens."""
        count = max(nbytes // (4 * self.architecture.vocab_size), 1)
        return count // 64 * 64 or count  # which needs no padding

    @abstractmethod
    def verifies_exactly(self) -> bool:
        """Whether a `forward` over drafts gives the logits that a lone request would get without them."""

    @abstractmethod
    def sequence(self, capacity: int) -> "Sequence": ...

    @abstractmethod
    def forward(self, segments: list[Segment], all_logits: bool, drawn: Iterable[Drawn] = ()) -> Array:
        """The logits of each segment's last token, or of all tokens, and any padding. The next step overwrites them."""

    @abstractmethod
    def sampling(self) -> AbstractContextManager[object]:
        """In this block, ops and `put` take memory that no forward overwrites."""

    @abstractmethod
    def put(self, array: NDArray[Any]) -> Array: ...

    @abstractmethod
    def fetch(self, arrays: Iterable[Array]) -> Callable[[], list[NDArray[Any]]]:
        """Start copying to the host. The result waits for that, and its arrays are valid until the next `fetch`."""

    @abstractmethod
    def reload(self, arrays: Mapping[str, Value]) -> None:
        """Overwrite the weights with others of the same shapes and formats."""


class Sequence(ABC):
    """One sequence's tokens, its entries of the pools, and its last logits."""

    tokens: list[int]
    """Exactly what the caches hold, also after an interrupted call."""

    def __init__(self, backend: Backend, capacity: int) -> None:
        self.tokens, self._backend, self._capacity = [], backend, capacity
        self.check()
        self._purpose = f"a context of {capacity} tokens"
        self._pages, self._window_table = list[int](), list[int]()
        self._ring = list[int]()  # of window pages, which the table goes round and round
        self._rotary_offset: int | None = 0  # with which the caches were made, or None if they must be made again
        with backend.lock, uninterrupted():
            (self._slot,) = backend.memory.take(backend.states, 1, self._purpose)
            weakref.finalize(self, backend.states.give_back, [self._slot]).atexit = False
            weakref.finalize(self, backend.pages.give_back, self._pages).atexit = False
            weakref.finalize(self, backend.window_pages.give_back, self._ring).atexit = False
            backend.states.zero(self._slot)

    def check(self) -> None:
        """Before and after the caches are used: they must be from the weights that the model has now."""
        with self._backend.lock:  # which an update holds
            fault, version = self._backend.fault, self._backend.version
        if fault:
            raise RuntimeError(fault)
        if not self.tokens:
            self._version = version
        elif self._version != version:
            raise RuntimeError("the model's weights have been updated since this context read its tokens; reset it")

    @abstractmethod
    def append(self, tokens: list[int], all_logits: bool) -> NDArray[np.float32]:
        """Run one or more tokens and return new logits, ``[V]`` or ``[T, V]``, finite or not."""

    def decode(self, n: int, sampling: Sampling, stop_tokens: frozenset[int]) -> Generator[int, None, None]:
        """Sample from the last logits and append, ``n >= 1`` times or until a stop token has been appended.

        The megakernel runs ahead of the reader: after an early ``close``, `tokens` may hold more than was yielded.
        Raises `NonFiniteLogitsError` rather than sample from such logits.
        """
        for _ in range(n):
            history = self.tokens if sampling.repetition_penalty != 1 else []
            token = self._draw(np.array([len(self.tokens), sampling.top_k or 0, *history], np.int32), sampling)
            if token < 0:
                raise NonFiniteLogitsError
            self._step(token)
            self.check()
            yield token
            if token in stop_tokens:
                return

    def reset(self) -> None:
        """The pages need no clearing: nothing reads what lies past the length."""
        with self._backend.lock, uninterrupted():
            self._backend.states.zero(self._slot)
            self.tokens.clear()

    def copy(self) -> "Sequence":
        self.check()
        twin, used = self._backend.sequence(self._capacity), self._pages_for(len(self.tokens))
        with self._backend.lock:
            twin._reserve(len(self.tokens))
            self._backend.pages.copy(twin._pages[:used], self._pages[:used])
            self._backend.window_pages.copy(twin._ring[:used], self._ring[:used])
            self._backend.states.copy([twin._slot], [self._slot])
        twin.tokens += self.tokens
        twin._rotary_offset, twin._version = self._rotary_offset, self._version
        return twin

    @abstractmethod
    def _draw(self, indices: NDArray[np.int32], sampling: Sampling) -> int:
        """`draw` from the last logits."""

    @abstractmethod
    def _step(self, token: int) -> None:
        """Append one token, and keep its logits."""

    def _segment(self, tokens: list[int]) -> Segment:
        start, window, offset = len(self.tokens), self._window_table or None, self._rotary_offset or 0
        return Segment(tokens, start, self._pages, self._slot, None, window, offset, (), history_of(self.tokens, start))

    def _refresh(self, length: int) -> None:
        """Read the tokens again, unless the caches suit a sequence that will have this length."""
        backend, offset = self._backend, rotary_offset(length, self._backend.architecture.short_length)
        if offset == self._rotary_offset:
            return
        self._rotary_offset = None
        with backend.lock:
            backend.states.zero(self._slot)
            for start in range(0, len(self.tokens), backend.chunk_tokens):
                segment = self._segment(self.tokens[start : start + backend.chunk_tokens])
                segment = segment._replace(start=start, rotary_offset=offset, history=history_of(self.tokens, start))
                backend.forward([segment], all_logits=False)
        self._rotary_offset = offset

    def _reserve(self, length: int) -> None:
        """Take pages for this many tokens. The caller holds the backend's lock."""
        memory, count = self._backend.memory, self._pages_for(length)
        if count > len(self._pages):
            with uninterrupted():
                self._pages += memory.take(memory.pages, count - len(self._pages), self._purpose)
        if memory.window and count > len(self._window_table):
            with uninterrupted():
                missing = min(count, memory.window.most_pages) - len(self._ring)
                self._ring += memory.take(memory.window_pages, missing, self._purpose)
                self._window_table += (self._ring[i % len(self._ring)] for i in range(len(self._window_table), count))

    @staticmethod
    def _pages_for(length: int) -> int:
        return -(-length // PAGE_TOKENS)


def draw(logits: Array, indices: Array, sampling: Sampling) -> Array:
    """The token for ``logits [V]``. `indices` are the position, top-k or 0, and the tokens for the penalty."""
    return sample(
        logits[None],
        positions=indices[:1],
        top_k=indices[1:2],
        history=indices[None, 2:] if sampling.repetition_penalty != 1 else None,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        repetition_penalty=sampling.repetition_penalty,
        seed=sampling.seed,
    )[0]
