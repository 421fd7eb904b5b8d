"""Guesses at a request's next tokens: from its own earlier ones, or from the model's MTP head."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nybble.engine.allocator import Allocator
from nybble.engine.batching import BatchShape, Segment, rotary_offset
from nybble.engine.pools import HostPool, Pool
from nybble.engine.requests import Request
from nybble.frameworks import Array
from nybble.layers import Architecture, Batch, Cache, draft_vocabulary, find
from nybble.layers.batch import PAGE_TOKENS
from nybble.layers.parameters import TILE_ROWS

if TYPE_CHECKING:
    from nybble.engine.graphs import Forward

MOST_DRAFTS = 7
LONGEST_MATCH = 16


class Match(NamedTuple):
    """An earlier occurrence of a sequence's last tokens."""

    length: int  # 0 if even the last one is new
    end: int  # the position after it


def longest_match(tokens: Sequence[int]) -> Match:
    """Of up to `LONGEST_MATCH` tokens, and among equally long ones the latest. It may overlap the last tokens."""
    ids, match = np.array(tokens, np.int32), Match(0, 0)
    ends = np.flatnonzero(ids[:-1] == ids[-1]) + 1
    while len(ends) and match.length < LONGEST_MATCH:
        match = Match(match.length + 1, int(ends[-1]))
        ends = ends[ends > match.length]
        ends = ends[ids[ends - match.length - 1] == ids[-match.length - 1]]
    return match


def ngram_drafts(tokens: Sequence[int], count: int) -> list[int]:
    """What followed the `longest_match`, repeated if that runs past the end; or nothing."""
    length, end = longest_match(tokens)
    return [tokens[end + i % (len(tokens) - end)] for i in range(count if length else 0)]


Run = Callable[[Segment], tuple[Array, ...]]


class MtpDrafter(ABC):
    """Runs the MTP head for one request at a time. Its callers are the engine's thread, with the backend's lock.

    An entry of its cache pairs a position's hidden state with the token after it. Entries follow each other without
    gaps, also where the head has missed tokens: after a prefix hit, in a batch, or while the request made no drafts.

    Attributes:
        hidden: Float32 rows of whole tiles, which never move. Row 0 is the residual stream, before the final norm, of
            the last token that the model ran. It has no entry yet. The other rows are scratch.
        position: The length that the request's own caches had when row 0 was written. Otherwise that is out of date.
    """

    def __init__(
        self, model: Architecture, memory: Allocator, pools: Sequence[Pool], hidden: Array, logits: Array
    ) -> None:
        """`pools` are those of `caches_of_head`. `logits` is ``[1, V]``, and minus infinity."""
        pool, self._states = pools
        self._slot, self._draft_slot = self._states.take(2, "drafting")  # drafts advance a copy of the state
        self._caches = ChainMap(pool.arrays, self._states.arrays)
        assert model.mtp
        self.pool, self.hidden, self.position = pool, hidden, 0
        self._model, self._memory, self._cache, self._logits = model, memory, memory.add_draft_cache(pool), logits
        self._request: Request | None = None
        self._rows = rows = hidden[:, : model.streams * model.hidden_size]
        mtp = model.mtp

        def fill(batch: Batch) -> tuple[Array, ...]:
            mtp.fill_cache(model, rows[: len(batch.tokens)], model.final_norm, batch)
            return ()

        self._first = self._runner(partial(mtp, model, rows[:1], model.final_norm))
        self._further = self._runner(partial(mtp, model, rows[1:2], mtp.norm))
        self._fill = self._runner(fill)

    @property
    def length(self) -> int:
        """Of its cache. That starts again from 0 if the engine needs the memory."""
        return self._cache.length

    @length.setter
    def length(self, length: int) -> None:
        self._cache.length = length

    def reserve(self, request: Request, count: int) -> list[int]:
        """The page table, with room for so many more entries. Raises `MemoryError`."""
        if request is not self._request:
            self._start(request)
        pages = self._cache.pages
        if (missing := -(-(self.length + count) // PAGE_TOKENS) - len(pages)) > 0:
            pages += self._memory.take_for_drafts(self.pool, missing)
        return pages

    def is_current(self, request: Request, length: int) -> bool:
        """Whether it can draft for a request whose caches have this length."""
        return request is self._request and self.position == length > 0

    def follow(self, request: Request, start: int, stream: Array) -> None:
        """Takes the residual `stream` that the model has given for the request's tokens from `start` on."""
        if request is not self._request or start < self.position:  # which means that it is being read again
            self._start(request)
        follows, end = self.is_current(request, start), start + len(stream)
        tokens = request.tokens[start + (not follows) : end]
        self._copy(self._rows[int(follows) : len(tokens)], stream[:-1])
        last = self._rows[-1:]  # the head's activations will overwrite the stream
        self._copy(last, stream[-1:])
        with suppress(MemoryError):  # then it has missed them
            if tokens:
                self._fill(self._segment(request, tokens, 0, self._slot))
                self.length += len(tokens)
        self._copy(self._rows[:1], last)
        self.position = end

    def drafts(self, request: Request, count: int, draw: Callable[[Array, list[int]], int]) -> list[int]:
        """`draw` takes logits and the drafts so far. Their entries do not count: `follow` makes the true ones."""
        drafts, token = list[int](), request.tokens[-1]
        self._states.copy([self._draft_slot], [self._slot])
        while len(drafts) < count:
            segment = self._segment(request, [token], len(drafts), self._draft_slot)
            logits, stream = (self._further if drafts else self._first)(segment)
            self._copy(self._rows[1:2], stream)
            for ids in draft_vocabulary(self._model.vocab_size):
                self._copy(self._logits[:, ids.start : ids.stop], logits[:, : len(ids)])
                logits = logits[:, len(ids) :]
            if (token := draw(self._logits, drafts)) < 0:
                break
            drafts.append(token)
        return drafts

    def forget(self, request: Request) -> None:
        if request is self._request:
            self._request = None
            self._cache.clear()

    def _start(self, request: Request) -> None:
        self._request, self.position = request, 0
        self._cache.clear()
        self._zero(self.hidden[: MOST_DRAFTS + 1])

    def _segment(self, request: Request, tokens: Sequence[int], ahead: int, slot: int) -> Segment:
        pages = self.reserve(request, ahead + len(tokens))
        offset = rotary_offset(len(request.tokens), self._model.short_length)
        return Segment(tokens, self.length + ahead, pages, slot, rotary_offset=offset)

    @abstractmethod
    def _runner(self, forward: "Forward") -> Run:
        """The results of a run are valid until the next, or the model's."""

    @abstractmethod
    def _copy(self, target: Array, source: Array) -> None:
        """The source's rows follow each other."""

    @abstractmethod
    def _zero(self, rows: Array) -> None: ...


class HostMtpDrafter(MtpDrafter):
    def __init__(self, model: Architecture, memory: Allocator, chunk_tokens: int) -> None:
        pools = [HostPool(caches, lambda: None) for caches in caches_of_head(model)]
        hidden = np.zeros(hidden_shape(model, chunk_tokens), np.float32)
        super().__init__(model, memory, pools, hidden, no_logits(model))

    def _runner(self, forward: "Forward") -> Run:
        caches = self._caches

        def run(segment: Segment) -> tuple[Array, ...]:
            shape = BatchShape.of([segment], all_logits=False)
            return forward(shape.batch(shape.pack([segment]), caches, "float32", "float32"))

        return run

    def _copy(self, target: Array, source: Array) -> None:
        target[...] = source

    def _zero(self, rows: Array) -> None:
        rows[...] = 0


def caches_of_head(model: Architecture) -> list[list[Cache]]:
    """Its pages and its states."""
    return [[cache for cache in find(Cache, model.mtp) if cache.kind == kind] for kind in ("paged", "state")]


def hidden_shape(model: Architecture, chunk_tokens: int) -> tuple[int, int]:
    return chunk_tokens + 1, -(-model.streams * model.hidden_size // TILE_ROWS) * TILE_ROWS


def no_logits(model: Architecture) -> Array:
    return np.full((1, model.vocab_size), -np.inf, np.float32)
