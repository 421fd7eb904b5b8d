"""Which requests the next step runs, and who has memory. Nothing here touches a model.

Each running request is in one `Phase`, and a step serves one phase. They take turns, so none holds up another for long.
A step of prompts costs much the same for one as for several, so in a large batch they rest a few steps between turns.

Requests are admitted in the order in which they came, except that they pass those whose phase has a full step of work
already. When a request needs a page and there is none, the youngest gives up its memory, and later reads its tokens
again. So the oldest always gets on. A request also reads its tokens again when it outgrows LongRoPE's short length.
"""

import time
from collections import Counter, OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count, cycle, islice
from operator import attrgetter
from typing import NamedTuple

from nybble.engine.allocator import Allocator
from nybble.engine.batching import Segment, history_of, rotary_offset
from nybble.engine.prefixes import Node
from nybble.engine.requests import Request, wake
from nybble.engine.sliding import SlidingPages
from nybble.layers.batch import PAGE_TOKENS

MOST_RUNNING = 256

_FEW = 8
_UNKNOWN = (-1,)  # in place of a token that the step before has drawn, and that has not reached the host yet
_REPLY_HEADER = 32  # so many last tokens of a chat's prompt may be gone from the next, as an opened think block is
_REQUESTS_PER_REST, _LONGEST_REST = 8, 8
_RANK, _GROUP = attrgetter("rank"), attrgetter("request.options.group")


class Phase(Enum):
    DECODE = auto()  # a step has one token of each request
    SHORT = auto()  # as many prompts, whole, as fit in a chunk
    LONG = auto()  # one chunk of the oldest prompt that is longer than that
    SCORE = auto()  # prompts whose log-probabilities are wanted, and so the logits of every token


@dataclass(eq=False, slots=True)
class Running:
    """A request that has memory."""

    request: Request
    rank: int  # in the order of arrival
    slot: int
    salt: str  # under which the prefix cache has its pages
    rotary_offset: int
    window: SlidingPages | None = None
    pages: list[int] = field(default_factory=list)
    path: list[Node] = field(default_factory=list)  # in the prefix cache, of its first pages
    length: int = 0  # the tokens that its caches hold, once the launched steps are done
    checkpoints: list[int] = field(default_factory=list)  # the lengths at which to save its state, in order
    saving: int | None = None  # the slot to which the scheduled step saves the first of those
    phase: Phase = Phase.SHORT

    @property
    def unread(self) -> int:
        """1 while it decodes, or 0 if the newest token is still on the device."""
        return len(self.request.tokens) - self.length

    def segment(self, tokens: Sequence[int], checkpoint: tuple[int, int] | None = None) -> Segment:
        window = self.window.table if self.window else None
        history = history_of(self.request.tokens, self.length)
        return Segment(tokens, self.length, self.pages, self.slot, checkpoint, window, self.rotary_offset, (), history)


class Step(NamedTuple):
    rows: list[Running]
    segments: list[Segment]
    draws: int  # so many first rows draw a token
    scores: bool = False  # it keeps the logits of all tokens


class Scheduler:
    def __init__(
        self, memory: Allocator, chunk_tokens: int, scored_tokens: int, prefix_cache: bool, short_length: int
    ) -> None:
        """A step reads up to `chunk_tokens`, or up to `scored_tokens` where it keeps the logits of all."""
        self._memory, self._prefixes, self._caches_prefixes = memory, memory.prefixes, prefix_cache
        self._chunk_tokens, self._scored_tokens = chunk_tokens, min(scored_tokens, chunk_tokens)
        self._short_length, self._has_state = short_length, memory.states.entry_bytes > 0
        self._shares_all_pages = prefix_cache and not self._has_state
        self._queues = {phase: OrderedDict[Request, int]() for phase in Phase}  # who waits, with their ranks
        self.running: dict[Request, Running] = {}
        self._ranks, self._turns = count(), cycle(Phase)
        self._rest = 0  # the steps until short prompts have their next turn, unless they fill a step
        self._is_crowded = False  # memory was short, and no request has left since
        self.preemptions = self.queried_tokens = self.cached_tokens = 0

    @property
    def waiting(self) -> int:
        return sum(map(len, self._queues.values()))

    def requests(self) -> list[Request]:
        return [*self.running.copy(), *(request for queue in self._queues.values() for request in list(queue))]

    def add(self, request: Request) -> None:
        self._queue_for(request)[request] = next(self._ranks)

    def remove(self, request: Request) -> None:
        """From wherever it is."""
        for queue in self._queues.values():
            queue.pop(request, None)
        if row := self.running.get(request):
            self._release(row)
            self._memory.return_excess()
        self._is_crowded = False

    def schedule(self) -> Step | None:
        """The step before may still be running, but no earlier one."""
        self._admit()
        self._rest = max(self._rest - 1, 0)
        for phase in islice(self._turns, len(Phase)):
            rows = [row for row in self.running.values() if row.phase is phase]
            if phase is Phase.SHORT and self._rest and sum(row.unread for row in rows) < self._chunk_tokens:
                continue
            if rows and (step := self._decode(rows) if phase is Phase.DECODE else self._read(rows, phase)):
                return step
        return None

    def decoding(self) -> list[Running]:
        """The requests that can run, if they are few and all are decoding."""
        self._admit()
        rows = list(self.running.values()) if len(self.running) <= _FEW else []
        return rows if all(row.phase is Phase.DECODE for row in rows) else []

    def reserve(self, row: Running, steps: int) -> int:
        """Takes pages for up to so many tokens, without preempting anyone. Returns the length they reach, or else 0."""
        window = self._memory.window
        length = min(row.length + min(steps, window.step_tokens if window else steps), row.request.limit - 1)
        if self._short_length and not row.rotary_offset:
            length = min(length, self._short_length)
        try:
            self._take_pages(row, length, may_exceed=False)
        except MemoryError:
            return 0
        return length if length > row.length else 0

    def advance(self, row: Running, length: int) -> None:
        """Once the work that brings its caches to `length` has been launched."""
        row.length = length
        if row.phase is not Phase.DECODE:
            row.phase = self._phase(row.request, length, row.phase is Phase.SCORE)
        if row.checkpoints:
            self._advance_checkpoints(row)
        elif self._shares_all_pages and length >= (len(row.path) + 1) * PAGE_TOKENS:
            self._share(row, length)
        if row.window:
            row.window.slide(length)

    def _decode(self, rows: list[Running]) -> Step | None:
        rows = [row for row in rows if row.length + 1 < row.request.limit]  # one token may be on its way already
        if self._short_length:
            rows = [row for row in rows if not self._outgrows_rotation(row)]
        if needy := [row for row in rows if row.length % PAGE_TOKENS == 0]:
            for row in sorted(needy, key=_RANK):
                self._make_room(row, row.length + 1)
            rows = [row for row in rows if row.request in self.running]
        rows.sort(key=_GROUP)
        segments = [row.segment(row.request.tokens[row.length :] or _UNKNOWN) for row in rows]
        return Step(rows, segments, len(rows)) if rows else None

    def _outgrows_rotation(self, row: Running) -> bool:
        """If so, it starts again as soon as its newest token has arrived."""
        outgrows = row.rotary_offset != rotary_offset(row.length + 1, self._short_length)
        if outgrows and row.unread:
            self._requeue(row)
        return outgrows

    def _read(self, rows: list[Running], phase: Phase) -> Step | None:
        """Only scoring cuts a prompt to fit beside others. Elsewhere its chunks are the same whoever else is there."""
        scores, ends = phase is Phase.SCORE, {}
        room = self._scored_tokens if scores else self._chunk_tokens
        for row in rows[:1] if phase is Phase.LONG else rows:
            last = row.request.prompt_length - 1 if scores else len(row.request.tokens)
            end = min(last, row.length + (room if scores else self._chunk_tokens))
            if len(row.checkpoints) > 1 and row.checkpoints[1] <= end:  # a step can save only one state of each
                end = row.checkpoints[0]
            if not 0 < end - row.length <= room:
                break
            ends[row], room = end, room - (end - row.length)
        for row in sorted((row for row in ends if row.window), key=_RANK):  # it has pages for one step at a time
            self._make_room(row, ends[row])
        if not (ends := {row: end for row, end in ends.items() if row.request in self.running}):
            return None

        if phase is Phase.SHORT:
            is_all = len(ends) == len(rows)
            self._rest = min((len(self.running) - len(rows)) // _REQUESTS_PER_REST, _LONGEST_REST) * is_all + 1
        drawing = sorted((row for row, end in ends.items() if end == len(row.request.tokens)), key=_GROUP)
        rows = [*drawing, *(row for row, end in ends.items() if end < len(row.request.tokens))]
        saved = set[tuple[str, bytes]]()
        return Step(rows, [self._segment(row, ends[row], saved) for row in rows], len(drawing), scores)

    def _segment(self, row: Running, end: int, saved: set[tuple[str, bytes]]) -> Segment:
        """`saved` has the prefixes whose states the step saves. A slot for a second copy might evict another's only."""
        salt, tokens, checkpoint = row.salt, row.request.tokens, None
        if row.checkpoints and (length := row.checkpoints[0]) <= end:
            prefix = salt, tokens[:length].tobytes()
            cached = self._prefixes.resumable(self._prefixes.match(salt, tokens[: length + 1]))
            if prefix not in saved and len(cached) * PAGE_TOKENS < length:
                with suppress(MemoryError):
                    (row.saving,) = self._memory.take(self._memory.states, 1, "a saved state", may_exceed=False)
                    checkpoint = length - row.length - 1, row.saving
                    saved.add(prefix)
        return row.segment(tokens[row.length : end], checkpoint)

    def _phase(self, request: Request, length: int, needs_scores: bool) -> Phase:
        if needs_scores and length < request.prompt_length - 1:
            return Phase.SCORE
        unread = len(request.tokens) - length
        return Phase.DECODE if unread <= 1 else Phase.SHORT if unread <= self._chunk_tokens else Phase.LONG

    def _queue_for(self, request: Request) -> OrderedDict[Request, int]:
        cached = self._prefixes.resumable(self._match(request)) if len(request.tokens) > self._chunk_tokens else []
        return self._queues[self._phase(request, len(cached) * PAGE_TOKENS, _needs_scores(request))]

    def _admit(self) -> None:
        """No more than the next steps will read, so that later requests can find those prompts in the prefix cache."""
        if not self.waiting or (self._is_crowded and self.running):
            return
        work = Counter[Phase]()
        for row in self.running.values():
            if row.phase is not Phase.DECODE:
                work[row.phase] += row.unread
        while len(self.running) < MOST_RUNNING:
            queues = [queue for phase, queue in self._queues.items() if queue and work[phase] < self._chunk_tokens]
            if not queues:
                return
            queue = min(queues, key=lambda queue: next(iter(queue.values())))
            (request, rank), held = next(iter(queue.items())), self._memory.nbytes
            try:
                row = self._start(request, rank)
                work[row.phase] += 0 if row.phase is Phase.DECODE else row.unread
            except MemoryError as error:
                if self.running:
                    self._is_crowded = True
                    return
                self._memory.reclaim()
                if self._memory.nbytes < held:  # its slot, or its cached prefix, may have lain at a pool's far end
                    continue
                request.fail(error)  # contexts or other programs have the memory, and may never let go of it
                wake([request])
            del queue[request]
            self._is_crowded = False

    def _start(self, request: Request, rank: int) -> Running:
        memory, prefixes, is_alone = self._memory, self._prefixes, not self.running
        (slot,) = memory.take(memory.states, 1, "a request's recurrent state", may_exceed=is_alone)
        offset = rotary_offset(len(request.tokens), self._short_length)
        row = self.running[request] = Running(request, rank, slot, self._salt(request), offset)
        try:
            matched = self._match(request)
            row.path = prefixes.resumable(matched)
            prefixes.acquire(row.path)
            row.pages, row.length = [node.page for node in row.path], len(row.path) * PAGE_TOKENS
            row.window = memory.window and SlidingPages(memory, memory.window, row.path)
            if row.path and self._has_state:
                prefixes.restore_state(row.path[-1], slot)
            else:
                memory.states.zero(slot)
            self._take_pages(row, len(request.tokens), may_exceed=is_alone)
        except MemoryError:
            self._release(row)
            raise

        row.phase = self._phase(request, row.length, _needs_scores(request))
        # Where this prompt parts from an earlier one, the next may too. And a chat's next turn repeats this one.
        pages = {len(matched), (request.prompt_length - _REPLY_HEADER) // PAGE_TOKENS}
        if self._caches_prefixes and self._has_state:
            row.checkpoints = [page * PAGE_TOKENS for page in sorted(pages) if page > len(row.path)]
        if row.window:
            row.window.resumed_at = [page * PAGE_TOKENS for page in pages]
        if not request.admitted:
            request.admitted, request.cached_tokens = time.perf_counter(), row.length
            self.queried_tokens += request.prompt_length if self._caches_prefixes else 0
            self.cached_tokens += row.length
        return row

    def _match(self, request: Request) -> list[Node]:
        return [] if _needs_scores(request) else self._prefixes.match(self._salt(request), request.tokens)

    def _salt(self, request: Request) -> str:
        """Pages that were rotated for a short sequence are of no use to a long one."""
        return f"{rotary_offset(len(request.tokens), self._short_length)} {request.options.cache_salt}"

    def _take_pages(self, row: Running, length: int, *, may_exceed: bool) -> None:
        memory, purpose = self._memory, f"a request of {length} tokens"
        if (missing := -(-length // PAGE_TOKENS) - len(row.pages)) > 0:
            row.pages += memory.take(memory.pages, missing, purpose, may_exceed=may_exceed)
        if row.window:
            row.window.take(length, purpose, may_exceed)

    def _make_room(self, row: Running, length: int) -> None:
        """Preempts requests until there are pages for so many tokens, and in the end this one."""
        while row.request in self.running:
            try:
                return self._take_pages(row, length, may_exceed=len(self.running) == 1)
            except MemoryError:
                self._requeue(max(self.running.values(), key=_RANK))
                self._is_crowded = True
                self.preemptions += 1
        return None

    def _requeue(self, row: Running) -> None:
        self._release(row)
        queue = self._queue_for(row.request)
        queue[row.request] = row.rank
        queue.move_to_end(row.request, last=False)

    def _release(self, row: Running) -> None:
        del self.running[row.request]
        if self._shares_all_pages and not row.request.error:
            self._share(row, row.length)
        if row.window:
            row.window.release()
        shared = {node.page for node in row.path}
        self._prefixes.release(row.path)
        self._memory.pages.give_back([page for page in row.pages if page not in shared])
        self._memory.states.give_back([row.slot] if row.saving is None else [row.slot, row.saving])

    def _share(self, row: Running, length: int) -> None:
        tokens = row.request.tokens
        self._prefixes.extend(row.salt, tokens, row.path, row.pages, min(length, len(tokens)))
        if row.window:
            row.window.share(row.path)

    def _advance_checkpoints(self, row: Running) -> None:
        self._share(row, min(row.length, row.checkpoints[-1]))  # later pages would be of no use to anyone
        if row.length >= row.checkpoints[0]:
            node, slot, row.saving = row.path[row.checkpoints.pop(0) // PAGE_TOKENS - 1], row.saving, None
            if slot is not None:
                self._prefixes.save_state(node, slot)


def _needs_scores(request: Request) -> bool:
    return request.options.prompt_logprobs is not None and len(request.prompt_logprobs) < request.prompt_length
