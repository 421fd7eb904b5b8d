"""The thread that runs a model's requests. It starts with the first, and ends with the last.

On a GPU the host stays one step ahead. While step n runs, it schedules and launches the forward of step n + 1, whose
input tokens come from step n on the device. Only then does it wait for those tokens, in time to sample step n + 1 with
penalties and grammars that have seen them. A request that ends at step n thus wastes one row of step n + 1.
"""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from nybble.dispatch.adapters.numpy import observing
from nybble.engine.batching import Drawn
from nybble.engine.draws import Draws, Scores
from nybble.engine.launches import Launch, Launches
from nybble.engine.memory import size_text
from nybble.engine.options import Options
from nybble.engine.requests import Request, wake
from nybble.engine.scheduler import Phase, Running, Scheduler, Step
from nybble.engine.sequence import Backend
from nybble.engine.speculation import Speculator
from nybble.frameworks import Array
from nybble.runtime.interrupts import uninterrupted
from nybble.text import Text

_SCORED_BYTES = 256 << 20  # of logits, in a step that scores prompts
_MOST_BYTES_PER_TOKEN, _LEAST_TEXT = 16, 1 << 20  # a token has about four


class Statistics(NamedTuple):
    running: int
    waiting: int
    cache_usage: float  # from 0 to 1
    preemptions: int  # this and the rest count from the start
    queried_tokens: int  # of prompts, in the prefix cache
    cached_tokens: int  # those that were found
    rounds: int  # of drafts
    drafted: int
    accepted: int


class _AbandonedError(Exception):
    """Nobody wants the step any more."""


class _Pause:
    def __init__(self) -> None:
        self.is_next = threading.Event()
        self.held = list[Request]()  # those that came after it, and before the next pause


class Engine:
    def __init__(self, backend: Backend, text: Text | None, prefix_cache: bool, speculate: str | None = None) -> None:
        self._backend, self._text = backend, text
        self._prefix_cache, self._speculate = prefix_cache, speculate
        self._reset()
        _ENGINES.add(self)

    def _reset(self) -> None:
        backend, scored_tokens = self._backend, self._backend.tokens_with_logits_in(_SCORED_BYTES)
        options = self._prefix_cache, backend.architecture.short_length
        self._scheduler = Scheduler(backend.memory, backend.chunk_tokens, scored_tokens, *options)
        self._speculator = Speculator(backend, self._scheduler, self._speculate)
        self._in_flight: Draws | Scores | None = None
        self._arrivals, self._cancellations = arrivals, cancellations = deque[Request](), deque[Request]()
        self._launches = backend.decoder and Launches(
            backend, backend.decoder, self._scheduler, self._speculator, lambda: arrivals or cancellations
        )
        self._lock, self._pauses = threading.Lock(), list[_Pause]()
        self._thread: threading.Thread | None = None
        self._idle = threading.Event()  # not `join`, which after Ctrl-C takes a live thread for ended
        self._idle.set()

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its reply together, whose last one is never cached."""
        return min(self._backend.architecture.max_positions, self._backend.memory.most_tokens + 1)

    @property
    def longest_text(self) -> int:
        """In bytes. More cannot be a prompt, and would only take seconds and gigabytes to tokenize."""
        return max(_MOST_BYTES_PER_TOKEN * self.context, _LEAST_TEXT)

    def request(self, prompt: Sequence[int], options: Options) -> Request:
        """One for `submit`. What could never run is refused here."""
        positions, memory = self._backend.architecture.max_positions, self._backend.memory
        if not prompt:
            raise ValueError("prompt is empty, but must hold at least one token")
        if len(prompt) >= positions:
            raise ValueError(
                f"prompt has {len(prompt)} tokens, but must leave room for a reply within the model's {positions}"
            )
        limit = self.context if options.max_tokens is None else min(positions, len(prompt) + options.max_tokens)
        # Without a limit on memory, a reply gets it for as long as there is any.
        self._check_room(len(prompt), max(limit - len(prompt), 1) if memory.limit else 1)
        return Request(prompt, options, limit, self._text)

    def submit(self, requests: Sequence[Request]) -> None:
        """From any thread. Those of one call are scheduled alike each time, if nothing else runs."""
        now = time.perf_counter()
        for request in requests:
            request.arrived, request.on_cancel = now, self._cancellations.append
            if request.cancelled:
                self._cancellations.append(request)
        with uninterrupted(), self._lock:
            self._queue_behind(self._pauses, requests)

    def statistics(self) -> Statistics:
        scheduler, waiting = self._scheduler, len(self._arrivals) + len(self._held())
        return Statistics(
            *(len(scheduler.running), scheduler.waiting + waiting, self._backend.memory.usage),
            *(scheduler.preemptions, scheduler.queried_tokens, scheduler.cached_tokens),
            *(self._speculator.rounds, self._speculator.drafted, self._speculator.accepted),
        )

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for the requests and pauses so far to end. Later ones wait for the block to end."""
        pause, pauses = _Pause(), self._pauses
        try:
            with uninterrupted(), self._lock:
                pauses.append(pause)
                pauses[0].is_next.set()
            pause.is_next.wait()
            self._idle.wait()
            yield
        finally:
            with uninterrupted(), self._lock:
                if pause in pauses:
                    self._queue_behind(pauses[: pauses.index(pause)], pause.held)
                    pauses.remove(pause)
                if pauses:
                    pauses[0].is_next.set()

    def settle(self, seconds: float = 1.0) -> None:
        """If no request has work left, wait for the thread to let go of the model and its locks."""
        thread, has_work = self._thread, not all(each.finished or each.cancelled for each in self._requests())
        if thread and thread is not threading.current_thread() and not has_work and self._idle.wait(seconds):
            thread.join(seconds)

    def shut_down(self) -> None:
        self._backend.fault = "the program is ending"
        for request in self._requests():
            request.cancel()
        self.settle(10.0)

    def recover_from_fork(self) -> None:
        """The child has no other threads, so what they were doing and the locks that they held are lost."""
        if is_free := self._backend.lock.acquire(blocking=False):
            self._backend.lock.release()
        if self._pauses or not (is_free and self._idle.is_set()):
            self._backend.fault = "this process was forked while the model was in use; load the model again"
            for request in self._requests():
                request.fail(RuntimeError(self._backend.fault))
            self._backend.lock = threading.RLock()
            self._reset()

    def _check_room(self, prompt: int, reply: int) -> None:
        memory = self._backend.memory
        if prompt + reply - 1 > memory.most_tokens:
            room = f"cache_memory is {size_text(memory.limit)}" if memory.limit else f"{self._backend.device} has less"
            raise MemoryError(
                f"a prompt of {prompt} tokens and a reply of {reply} need "
                f"{size_text(memory.bytes_for(prompt + reply - 1))} for their caches, but {room}"
            )

    def _requests(self) -> list[Request]:
        return [*self._held(), *self._arrivals.copy(), *self._scheduler.requests()]

    def _held(self) -> list[Request]:
        return [request for pause in self._pauses.copy() for request in pause.held]

    def _queue_behind(self, pauses: list[_Pause], requests: Sequence[Request]) -> None:
        if pauses:
            pauses[-1].held += requests
        elif requests:
            self._enqueue(requests)

    def _enqueue(self, requests: Sequence[Request]) -> None:
        if self._idle.is_set():
            self._thread = threading.Thread(target=self._serve, name="nybble engine", daemon=True)
            self._thread.start()
            self._idle.clear()
        self._arrivals.extend(requests)

    # The rest runs in the engine's thread.

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._arrivals:
                    self._idle.set()
                    return
            try:
                with self._backend.memory.busy():
                    while self._read_mail():
                        self._turn()
            except Exception as error:  # of the device, or of the engine itself: nobody must be left waiting
                self._in_flight = None
                with suppress(Exception):
                    self._fail([*self._scheduler.requests(), *self._take_arrivals()], error)

    def _take_arrivals(self) -> list[Request]:
        with self._lock:
            return [self._arrivals.popleft() for _ in range(len(self._arrivals))]

    def _read_mail(self) -> bool:
        """Whether there is work to do."""
        if self._arrivals or self._cancellations:
            arrivals = self._take_arrivals()
            self._end([self._cancellations.popleft() for _ in range(len(self._cancellations))])
            if self._backend.fault:
                self._fail(arrivals, RuntimeError(self._backend.fault))
            with self._backend.lock:
                for request in arrivals:
                    if not request.finished:
                        self._scheduler.add(request)
        return bool(self._scheduler.running or self._scheduler.waiting or self._in_flight)

    def _turn(self) -> None:
        with self._backend.lock:
            launch = self._advance()
        if launch:
            self._run_launch(launch, list(self._scheduler.running))

    def _advance(self) -> Launch | None:
        """Does the next piece of work, unless that is a launch for all running requests, which needs no lock."""
        rows, launches = self._scheduler.decoding(), self._launches
        has_round = len(rows) == 1 and self._speculator.wanted(rows[0].request)
        takes_all = rows and launches and launches.takes(rows)
        if self._in_flight and (has_round or takes_all):
            self._deliver()
        elif has_round:
            self._run_round(rows[0])
        elif launches and takes_all and (launch := launches.prepare(rows)):
            return launch
        elif step := self._scheduler.schedule():
            return self._run(step)
        else:
            self._deliver()
        return None

    def _run_round(self, row: Running) -> None:
        try:
            self._speculator.run_round(row)
        except Exception as error:
            self._fail([row.request], error)
        self._publish([row.request])

    def _run(self, step: Step) -> Launch | None:
        """The caller holds the backend's lock, so nothing overwrites the logits before they have been sampled."""
        backend, requests = self._backend, [row.request for row in step.rows]

        def give_up_if_abandoned(_: object) -> None:
            if all(request.cancelled for request in requests):  # a chunk can take the CPU many seconds
                raise _AbandonedError

        try:
            is_prefill = step.rows[0].phase is not Phase.DECODE
            with observing(give_up_if_abandoned):
                logits = self._forward(step, self._in_flight.for_next_step(requests) if self._in_flight else [])
            for row, segment in zip(step.rows, step.segments, strict=True):
                self._scheduler.advance(row, segment.start + len(segment.tokens))
            self._deliver()
            is_lone_prompt, launch = is_prefill and list(self._scheduler.running.values()) == step.rows[:1], None
            if is_lone_prompt and step.draws and self._launches:
                launch = self._launches.prepare_from(step.rows[0], logits)
            if step.scores:
                self._in_flight = Scores(backend, requests, step.segments, logits)
            elif not launch:
                self._in_flight = Draws(backend, requests[: step.draws], logits)
            if is_lone_prompt:
                self._speculator.follow(requests[0], step.segments[0])
            if launch:
                return launch
        except _AbandonedError:
            self._end(requests)
        except Exception as error:
            self._deliver()
            self._fail(requests, error)
        # Queueing a second chunk of a long prompt behind the first would double the wait of a newcomer.
        if not (backend.runs_ahead and (step.draws or step.scores)):
            self._deliver()
        return None

    def _forward(self, step: Step, drawn: list[Drawn]) -> Array:
        decoder, rows = self._backend.decoder, step.rows
        decodes = rows[0].phase is Phase.DECODE
        if decoder and decodes and (decoder.takes_turns(len(rows)) or decoder.suits([row.length for row in rows])):
            return decoder.step(step.segments, drawn)
        return self._backend.forward(step.segments, step.scores, drawn)

    def _run_launch(self, launch: Launch, requests: list[Request]) -> None:
        try:
            outcome = launch()
            while callable(outcome):
                outcome = outcome()
            self._in_flight = outcome
        except Exception as error:
            self._fail(requests, error)
        self._publish(requests)

    def _deliver(self) -> None:
        results, self._in_flight = self._in_flight, None
        if results:
            try:
                results.deliver()
            except Exception as error:
                self._fail(results.requests, error)
            self._publish(results.requests)

    def _end(self, cancelled: list[Request]) -> None:
        for request in cancelled:
            if self._backend.fault:  # its reader must not take what there is for a whole reply
                request.fail(RuntimeError(self._backend.fault))
            elif not request.finished:
                request.end()
        self._publish(cancelled)

    def _fail(self, requests: list[Request], error: Exception) -> None:
        for request in requests:
            request.fail(error)
        self._backend.check_health()
        self._publish(requests)

    def _publish(self, requests: list[Request]) -> None:
        try:
            with self._backend.lock:
                for request in requests:
                    if request.finished:
                        self._scheduler.remove(request)
                        self._speculator.forget(request)
        finally:
            wake(requests)


_ENGINES = weakref.WeakSet[Engine]()


def _for_each_engine(method: Callable[[Engine], object]) -> None:
    for engine in list(_ENGINES):
        method(engine)


atexit.register(_for_each_engine, Engine.shut_down)  # the interpreter must not be torn down under a kernel or a GEMM
os.register_at_fork(
    before=partial(_for_each_engine, Engine.settle), after_in_child=partial(_for_each_engine, Engine.recover_from_fork)
)
