"""One prompt and its growing reply, which the engine's thread writes and any other thread or task may read."""

import asyncio
import sys
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, Literal, NamedTuple

from nybble.engine.options import Options
from nybble.text import Text
from nybble.text.detokenizer import Detokenizer, StopFinder

if TYPE_CHECKING:
    from nybble.text.grammar import Matcher

END = sys.maxsize
"""A count of tokens that no reply reaches, so waiting for it is waiting for the end."""


class Logprob(NamedTuple):
    """A token's log-probability under the model itself: before the temperature, penalties, bias and schema."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens in its place, best first


class Request:
    """Its lists only grow, so a reader needs no lock: a token is complete once it has its entry in `pieces`.

    Attributes:
        tokens: The prompt and then the reply.
        pieces: The text that each token of the reply set free, which may be none.
        prompt_logprobs: None for the first token. Complete once the reply has begun.
        limit: The most that `tokens` may hold.
        finished: Nothing will change any more.
        arrived, admitted, first_token, ended: Readings of `time.perf_counter`, or 0 until then.
    """

    def __init__(self, prompt: Sequence[int], options: Options, limit: int, text: Text | None) -> None:
        self.options, self.limit, self.prompt_length = options, limit, len(prompt)
        self.tokens = array("i", prompt)
        self.pieces: list[str] = []
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob | None] = [None]
        self.cached_tokens = self.drafted = self.accepted = 0
        self.finished = self.cancelled = False
        self.finish_reason: Literal["stop", "length", "error", "cancelled"] | None = None
        self.error: BaseException | None = None
        self.stop_string: str | None = None
        self.arrived = self.admitted = self.first_token = self.ended = 0.0
        self.on_cancel: Callable[[Request], object] = lambda _: None
        self.waiters: dict[SimpleQueue[Request] | asyncio.Future[None], int] = {}  # with the count that each waits for
        self._detokenizer = Detokenizer(text, prompt)
        self._stops = StopFinder(options.stop) if options.stop else None
        self._matcher: Matcher | None = None

    def reply_tokens(self, start: int, end: int) -> list[int]:
        return self.tokens[self.prompt_length + start : self.prompt_length + end].tolist()

    def cancel(self) -> None:
        """It takes no lock, so a signal handler or the garbage collector may call it."""
        if not (self.finished or self.cancelled):
            self.cancelled = True
            self.on_cancel(self)

    def has(self, count: int) -> bool:
        return self.finished or len(self.pieces) >= count

    def wait(self, count: int = END) -> None:
        """Until the reply has `count` tokens, or has ended."""
        self.waiters[queue := SimpleQueue[Request]()] = count
        try:
            if not self.has(count):  # only now, since the engine may have looked for waiters a moment ago
                queue.get()
        finally:
            self.waiters.pop(queue, None)

    async def wait_async(self, count: int = END) -> None:
        self.waiters[future := asyncio.get_running_loop().create_future()] = count
        try:
            if not self.has(count):
                await future
        finally:
            self.waiters.pop(future, None)

    # The rest is for the engine's thread.

    @property
    def matcher(self) -> "Matcher":
        if self._matcher is None:  # only now, so that a long queue holds none
            assert self.options.grammar
            self._matcher = self.options.grammar.matcher()
        return self._matcher

    def add(self, token: int) -> None:
        """Append a token to the reply, and end it if that token does."""
        self.first_token = self.first_token or time.perf_counter()
        self.tokens.append(token)
        is_stop = token in self.options.stop_tokens
        is_last = is_stop or len(self.tokens) == self.limit
        piece = "" if is_stop else self._detokenizer.push(token)
        if is_last:
            piece += self._detokenizer.rest()
        elif self._matcher:
            self._matcher.advance(token)
        if self._stops:
            piece = self._stops.push(piece, last=is_last)
            self.stop_string = self._stops.found
        if is_last or self.stop_string:
            self.finish_reason = "stop" if is_stop or self.stop_string else "length"
        self.pieces.append(piece)
        if self.finish_reason:
            self.end()

    def fail(self, error: BaseException) -> None:
        if not self.finished:
            self.error, self.finish_reason = error, "error"
            self.end()

    def end(self) -> None:
        self.finish_reason = self.finish_reason or "cancelled"
        self._matcher, self.ended = None, time.perf_counter()
        self.finished = True


def wake(requests: Iterable[Request]) -> None:
    """Those who wait for them. An event loop is woken once for all of its tasks, since that takes a system call."""
    futures = defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]](list)
    for request in requests:
        for waiter, count in request.waiters.copy().items():
            if request.has(count) and request.waiters.pop(waiter, None) is not None:
                if isinstance(waiter, SimpleQueue):
                    waiter.put(request)
                else:
                    futures[waiter.get_loop()].append(waiter)
    for loop, own in futures.items():
        with suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(_resolve, own)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
