"""A few requests that only decode run in long launches of the megakernel, which samples, and drafts for a lone one.

A launch takes its pages in advance. The host follows its tokens, and ends it for a newcomer or for a change of mind
about drafts. Without drafts, a lone request's launch follows its prompt or its last launch at once, and begins by
drawing from their logits. Otherwise that token is drawn as after any other step.
"""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING

from nybble.engine.draws import Draws, add
from nybble.engine.requests import Request, wake
from nybble.engine.scheduler import Running, Scheduler
from nybble.engine.sequence import Backend
from nybble.engine.speculation import Speculator
from nybble.frameworks import Array

if TYPE_CHECKING:
    from nybble.engine.decoder import Decoder

Launch = Callable[[], "Outcome"]
Outcome = Launch | Draws | None
"""How the requests go on after a launch, if they do."""

_SHARED_STEPS = 256  # with several requests, so that none holds many pages that another may need
_WATCHED_STEPS = 16  # where a display's watchdog ends kernels after a few seconds
_SETTLED_ROUNDS = 32  # before a launch ends for another number of drafts


class Launches:
    """Its callers hold the backend's lock, but not while they run a `Launch`."""

    def __init__(
        self,
        backend: Backend,
        decoder: "Decoder",
        scheduler: Scheduler,
        speculator: Speculator,
        has_mail: Callable[[], object],
    ) -> None:
        self._backend, self._decoder, self._scheduler = backend, decoder, scheduler
        self._speculator, self._has_mail = speculator, has_mail

    def takes(self, rows: list[Running]) -> bool:
        """Only the host sees a stop string, some steps late, and the others' rounding must not depend on how many."""
        options = [row.request.options for row in rows]
        suits = all(each.suits_megakernel and not (each.stop and len(rows) > 1) for each in options)
        return suits and self._decoder.suits([row.length for row in rows])

    def prepare(self, rows: list[Running]) -> Launch | None:
        """For rows that have no token in flight, or None if memory is short."""
        if len(rows) > 1:
            rows, most = sorted(rows, key=attrgetter("request.options.group")), self._most_steps(_SHARED_STEPS)
            steps = min(self._scheduler.reserve(row, most) - row.length for row in rows)
            return partial(self._run_together, rows, steps) if steps > 0 else None
        (row,) = rows
        if wanted := self._speculator.wanted_in_launch(row.request):
            if launch := self._prepare_drafts(row, wanted):
                return launch
            self._speculator.policy(row.request).pause(len(row.request.tokens))
        length = self._scheduler.reserve(row, self._decoder.most_steps)
        return partial(self._run_alone, row, length) if length else None

    def prepare_from(self, row: Running, logits: Array) -> Launch | None:
        """For the only request, whose next token these logits will give."""
        if self._has_mail() or self._scheduler.waiting or not self.takes([row]):
            return None
        if self._speculator.wanted(row.request) or self._speculator.wanted_in_launch(row.request):
            return None
        if not (length := self._scheduler.reserve(row, self._decoder.most_steps)):
            return None
        self._decoder.continue_from(logits)
        return partial(self._run_alone, row, length)

    def _most_steps(self, steps: int) -> int:
        return min(steps, self._decoder.most_steps, _WATCHED_STEPS if self._backend.has_watchdog else steps)

    def _prepare_drafts(self, row: Running, wanted: int) -> Launch | None:
        """Every round writes keys and values for all its drafts, so those of the last need pages too."""
        backend, mtp = self._backend, self._backend.drafter
        count = next(n for n in range(wanted, 0, -1) if self._decoder.takes(1 + n, self._speculator.source))
        steps = self._scheduler.reserve(row, self._most_steps(self._decoder.most_steps) + count) - row.length - count
        with suppress(MemoryError):
            if steps > 1:
                pages = mtp.reserve(row.request, steps + count) if mtp else None
                spares = backend.memory.take_for_drafts(backend.states, count)
                return partial(self._run_with_drafts, row, steps, spares, pages)
        return None

    def _run_alone(self, row: Running, length: int) -> Outcome:
        request = row.request
        tokens, options = request.tokens.tolist(), request.options
        drawn = self._decoder.decode(tokens, row.segment(()), length, options.sampling, options.stop_tokens)
        with closing(drawn):
            for token in drawn:
                add(request, token)
                wake([request])
                if request.finished or self._has_mail() or self._speculator.wanted_in_launch(request):
                    break
        while not request.finished and len(request.tokens) < len(tokens):  # the kernel was ahead of this loop
            add(request, tokens[len(request.tokens)])
        return self._finish([row], [len(tokens)])

    def _run_together(self, rows: list[Running], steps: int) -> Outcome:
        requests, lengths = [row.request for row in rows], [row.length + 1 for row in rows]
        for i, token, _ in self._decoder.decode_together(requests, [row.segment(()) for row in rows], steps):
            lengths[i] += 1
            if self._add(requests[i], token):
                self._decoder.several.cancel()
        self._fail_rows(requests)
        return self._finish(rows, lengths)

    def _run_with_drafts(self, row: Running, steps: int, spares: list[int], pages: list[int] | None) -> Outcome:
        request, count, length = row.request, len(spares), row.length + 1
        reports = self._decoder.decode_with_drafts(request, row.segment(()), steps, spares, pages)
        rounds, accepted, at_first = 0, 0, self._speculator.wanted_in_launch(request)
        try:
            for _, token, was_drafted in reports:
                length += 1
                if not request.finished:
                    request.drafted += 0 if accepted else count
                    request.accepted += was_drafted
                accepted += was_drafted
                should_end = self._add(request, token)
                if not (was_drafted or request.finished):
                    self._speculator.record(request, count, accepted)
                    rounds, accepted, wanted = rounds + 1, 0, self._speculator.wanted_in_launch(request)
                    should_end |= not wanted or (rounds % _SETTLED_ROUNDS == 0 and wanted != at_first)
                if should_end:
                    self._decoder.several.cancel()
        finally:
            self._backend.states.give_back(spares)
        self._fail_rows([request])
        if mtp := self._backend.drafter:
            mtp.length, mtp.position = mtp.length + length - row.length, length
        return self._finish([row], [length])

    def _add(self, request: Request, token: int) -> bool:
        """Returns whether the launch should end."""
        if not request.finished:
            add(request, token)
            wake([request])
        return bool(request.finished or self._has_mail())

    def _fail_rows(self, requests: list[Request]) -> None:
        for i, request in enumerate(requests):
            if error := self._decoder.several.error(i):
                request.fail(error)

    def _finish(self, rows: list[Running], lengths: list[int]) -> Outcome:
        requests = [row.request for row in rows]
        with self._backend.lock:
            for row, length in zip(rows, lengths, strict=True):
                if not row.request.error:
                    self._scheduler.advance(row, length)
            if all(request.finished for request in requests):
                return None
            launch = self.prepare_from(rows[0], self._decoder.logits) if len(rows) == 1 else None
            return launch or Draws(self._backend, requests, self._decoder.logits)
