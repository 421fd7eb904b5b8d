"""Speculative decoding: a request that runs alone gets drafts of its next tokens, and one step verifies them all.

Every token is still drawn from the model's own logits, with the noise of its position. A draft that equals the draw
only means that the next logits are there already. So drafts change how many steps a reply takes, and not its tokens.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate
from weakref import WeakKeyDictionary

from nybble.engine.batching import Segment
from nybble.engine.drafters import MOST_DRAFTS, longest_match, ngram_drafts
from nybble.engine.draws import Draws, draw_draft
from nybble.engine.requests import Request
from nybble.engine.scheduler import Running, Scheduler
from nybble.engine.sequence import Backend

_FIRST_HITS, _FIRST_MISSES, _DECAY = 4.0, 1.0, 0.85  # what is assumed before any round, and what each round keeps
_WASTE = 0.015  # the share of the time that drafts may take while they all fail
_LONGEST_PAUSE = 1024
# In the megakernel: as `Backend.round_costs`, and then the steps that are lost in changing launches for a try.
_LAUNCH_COSTS = {"ngram": (0.05, 0.08, 1.0), "mtp": (0.15, 0.16, 5.0)}
_MOST_MTP_DRAFTS = 3  # in the megakernel, where a fourth needs a second pass of the tensor cores
# N-grams are drafted after a long match, or after a short one while the reply has just been copying.
_LONG_MATCH, _SHORT_MATCH, _COPYING_TOKENS, _TOKENS_PER_LOOK = 12, 3, 16, 4


class Policy:
    """How many drafts one request's next round should have. It reads no clock, so it decides alike in every run.

    A round of ``n`` drafts takes as long as ``1 + per_round + per_draft * n`` plain steps. When no ``n`` is worth that,
    it pauses, and for twice as long each time that the next try fails too.

    Attributes:
        resume_at: It makes no drafts before the request has so many tokens.
    """

    def __init__(self, per_round: float, per_draft: float, per_try: float = 0.0, *, needs_match: bool = False) -> None:
        """Beginning and ending rounds costs `per_try`. `needs_match` is for n-grams."""
        self._per_round, self._per_draft, self._per_try, self._needs_match = per_round, per_draft, per_try, needs_match
        self._hits, self._misses = _FIRST_HITS, _FIRST_MISSES
        self.resume_at = self._pause = self._copies_until = 0
        self._has_hit = self._has_missed = False  # since it was last asked

    def drafts(self, tokens: Sequence[int], most: int) -> int:
        """Up to `most`, or 0 for a plain step. Asking again about the same tokens gives the same answer."""
        length = len(tokens)
        if self._has_missed and not self._best(MOST_DRAFTS):
            self.pause(length)
        elif self._has_hit:
            self._pause, self._copies_until = self._pause // 2, length + _COPYING_TOKENS
        self._has_hit = self._has_missed = False
        if length < self.resume_at or most < 1:
            return 0
        is_copying = length < self._copies_until
        if self._needs_match and longest_match(tokens).length < (_SHORT_MATCH if is_copying else _LONG_MATCH):
            self.resume_at = length + (1 if is_copying else _TOKENS_PER_LOOK)
            return 0
        count = self._best(most) or self._cheapest_try()
        return count if count <= most else 0

    def record(self, drafted: int, accepted: int) -> None:
        """Of one round."""
        if drafted:
            self._hits = _DECAY * self._hits + accepted
            self._misses = _DECAY * self._misses + (accepted < drafted)
            self._has_hit, self._has_missed = self._has_hit or accepted > 0, accepted < drafted

    def pause(self, length: int) -> None:
        """From this length on."""
        least = round((self._per_try + self._extra_steps(self._cheapest_try())) / _WASTE)
        self._pause = min(max(2 * self._pause, least, 1), _LONGEST_PAUSE)
        self.resume_at = length + self._pause

    def _cheapest_try(self) -> int:
        """The fewest drafts that gain something if they are right."""
        return next((n for n in range(1, MOST_DRAFTS) if self._extra_steps(n) < n), MOST_DRAFTS)

    def _extra_steps(self, drafts: int) -> float:
        return self._per_round + self._per_draft * drafts if drafts else 0.0

    def _best(self, most: int) -> int:
        """The count that gives the most tokens for its time, if each draft is right as often as the latest were."""
        rate = self._hits / (self._hits + self._misses)
        lengths = accumulate(rate**n for n in range(most + 1))
        speeds = [length / (1 + self._extra_steps(n)) for n, length in enumerate(lengths)]
        return speeds.index(max(speeds))


class Speculator:
    """Each request's policy, and rounds that the host drives where the megakernel has none.

    Its callers hold the backend's lock.

    Attributes:
        source: Of the drafts: "mtp", "ngram" or None.
        rounds, drafted, accepted: Counts from the start.
    """

    def __init__(self, backend: Backend, scheduler: Scheduler, speculate: str | None) -> None:
        self._backend, self._scheduler = backend, scheduler
        self.source = ("mtp" if backend.drafter else "ngram") if speculate == "auto" else speculate
        self._is_auto = speculate == "auto"
        self._runs_rounds = backend.verifies_exactly() if self._is_auto else speculate is not None
        self._policies = WeakKeyDictionary[Request, Policy]()
        self.rounds = self.drafted = self.accepted = 0

    @cached_property
    def _has_launches(self) -> bool:
        decoder = self._backend.decoder
        return bool(self.source and decoder and decoder.takes(2, self.source))

    def policy(self, request: Request) -> Policy:
        if request not in self._policies:
            assert self.source
            costs = (_LAUNCH_COSTS if self._has_launches else self._backend.round_costs)[self.source]
            self._policies[request] = Policy(*costs, needs_match=self.source == "ngram")
        return self._policies[request]

    def wanted(self, request: Request) -> int:
        """The drafts of a round of the host's for this request, if it ran alone."""
        count = self._asked(request, MOST_DRAFTS) if self._runs_rounds and not self._has_launches else 0
        return 0 if count and self._is_auto and not self._backend.verifies_exactly() else count  # after `tune`

    def wanted_in_launch(self, request: Request) -> int:
        """The same for a round within the megakernel. This needs no lock."""
        most = _MOST_MTP_DRAFTS if self.source == "mtp" else MOST_DRAFTS
        return self._asked(request, most) if self._has_launches else 0

    def record(self, request: Request, drafted: int, accepted: int) -> None:
        """Of one round. The request's own counts must be final before it ends, so they are the caller's to keep."""
        self.policy(request).record(drafted, accepted)
        self.rounds, self.drafted, self.accepted = self.rounds + 1, self.drafted + drafted, self.accepted + accepted

    def follow(self, request: Request, segment: Segment) -> None:
        """After a forward over this segment alone, whose logits are needed no more."""
        if drafter := self._backend.drafter:
            drafter.follow(request, segment.start, self._backend.stream[: len(segment.tokens)])

    def forget(self, request: Request) -> None:
        if drafter := self._backend.drafter:
            drafter.forget(request)

    def run_round(self, row: Running) -> None:
        """Adds tokens to a request that has none in flight. If there is no memory for that, its drafts pause."""
        backend, request, spares = self._backend, row.request, list[int]()
        count = self._scheduler.reserve(row, 1 + self.wanted(request)) - row.length - 1
        try:
            with suppress(MemoryError):
                for _ in range(count):
                    spares += backend.memory.take_for_drafts(backend.states, 1)
            drafts = self._drafts(row, len(spares))
            if drafts is None:
                self.policy(request).pause(len(request.tokens))
            else:
                self._verify(row, drafts, spares[: len(drafts)])
        finally:
            backend.states.give_back(spares)

    def _asked(self, request: Request, most: int) -> int:
        return self.policy(request).drafts(request.tokens, min(most, request.limit - len(request.tokens) - 1))

    def _drafts(self, row: Running, count: int) -> list[int] | None:
        """An MTP head that has missed the last token gets a round without drafts, to catch up."""
        drafter, request = self._backend.drafter, row.request
        if not (count and drafter):
            return ngram_drafts(request.tokens, count) or None
        if not drafter.is_current(request, row.length):
            return []
        try:
            return drafter.drafts(request, count, partial(draw_draft, self._backend, request)) or None
        except MemoryError:
            return None

    def _verify(self, row: Running, drafts: list[int], spares: list[int]) -> None:
        """Keys and values past the accepted tokens are never read. The recurrent state after each token has a slot."""
        backend, request, slots = self._backend, row.request, [row.slot, *spares]
        segment = row.segment([request.tokens[-1], *drafts])._replace(snapshots=slots if drafts else ())
        backend.states.copy(spares, [row.slot] * len(spares))
        logits = backend.forward([segment], bool(drafts))
        request.drafted += len(drafts)
        for accepted, draft in enumerate([*drafts, None]):
            Draws(backend, [request], logits[accepted:]).deliver()
            if request.finished or request.tokens[-1] != draft:
                break
            request.accepted += 1
        if accepted:
            backend.states.copy([row.slot], [slots[accepted]])
        self._scheduler.advance(row, row.length + 1 + accepted)
        self.follow(request, segment._replace(tokens=segment.tokens[: 1 + accepted]))
        if drafts:
            self.record(request, len(drafts), accepted)
