"""The way of every request with a body: admitted, read, prepared in a thread, run, and sent."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from msgspec.json import encode
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nybble.server import bodies
from nybble.server.answer import Answer
from nybble.server.choice import Choice, Delta
from nybble.server.errors import ApiError, Json
from nybble.server.served import ServedModel
from nybble.server.traffic import Traffic

_KEEP_ALIVE = 10.0  # seconds of silence
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
_WORDING = ThreadPoolExecutor(2)  # so that running streams do not wait behind new requests

_Result = TypeVar("_Result")

Handler = Callable[[ServedModel, Json, str], Answer | Json]
"""From a body and the caller's tenant to an answer. It raises ValueError or TypeError for bad input."""


@dataclass
class Endpoint:
    handler: Handler
    served: ServedModel
    traffic: Traffic

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.traffic.admitted() as start:
            try:
                data = await bodies.read(Request(scope, receive))
            except ClientDisconnect:
                return

            async def respond() -> None:
                answer = await _to_its_end(partial(self._prepare, data, scope["tenant"]))
                if isinstance(answer, Answer):
                    start(answer.choices)
                    if answer.streams:
                        return await _Stream(answer, self.traffic, send).run()
                    answer = await _worded(answer, partial(answer.whole, await _all_deltas(answer.choices)))
                return await json_response(answer)(scope, receive, send)

            await _while_connected(respond(), receive)

    def _prepare(self, data: bytearray, tenant: str) -> Answer | Json:
        try:
            return self.handler(self.served, bodies.decoded(data), tenant)
        except (ValueError, TypeError) as error:
            raise ApiError(400, error) from None
        except RecursionError:
            raise ApiError(400, "the body is nested too deeply") from None
        finally:
            data.clear()


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, "application/json")


class _Stream:
    """Tokens stay in their request until the connection can take them, so a slow reader builds up no events.

    The status goes out with the first token, so that a request that fails in the queue still gets its own.
    """

    def __init__(self, answer: Answer, traffic: Traffic, send: Send) -> None:
        self._answer, self._traffic, self._send = answer, traffic, send
        self._has_begun = False
        self._written_at = time.perf_counter()
        self._read_at = [0.0] * len(answer.choices)

    async def run(self) -> None:
        try:
            await self._follow()
        except ApiError as error:
            if not self._has_begun:
                raise
            await self._write(b"".join(self._answer.failure(error)), is_last=True)

    async def _follow(self) -> None:
        answer, live = self._answer, self._answer.choices
        while True:
            await _wait(live, self._written_at + _KEEP_ALIVE - time.perf_counter())
            deltas = [self._read(choice) for choice in live if choice.request.has(choice.awaited(next_token=True))]
            live = [choice for choice in live if not choice.finish]
            if not self._has_begun:
                await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            data = await _worded(answer, partial(self._events, deltas, is_last=not live))
            if not live:
                return await self._write(data, is_last=True)
            if data or time.perf_counter() >= self._written_at + _KEEP_ALIVE:
                await self._write(data or answer.keep_alive())
            await _yield_if_behind(live)

    def _read(self, choice: Choice) -> Delta:
        delta, now = choice.read(), time.perf_counter()
        if delta.start and delta.pieces:
            self._traffic.metrics.inter_token.observe((now - self._read_at[choice.index]) / len(delta.pieces))
        self._read_at[choice.index] = now
        return delta

    def _events(self, deltas: list[Delta], is_last: bool) -> bytes:
        events = [] if self._has_begun else [*self._answer.opening()]
        self._has_begun = True
        for delta in deltas:
            events += self._answer.events(delta)
        return b"".join([*events, *self._answer.closing()] if is_last else events)

    async def _write(self, data: bytes, *, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
        self._written_at = time.perf_counter()


async def _all_deltas(choices: Iterable[Choice]) -> list[Delta]:
    deltas = []
    for choice in choices:
        while not choice.finish:
            await choice.request.wait_async(choice.awaited(next_token=False))
            deltas.append(choice.read())
            await _yield_if_behind([choice])
    return deltas


async def _yield_if_behind(choices: list[Choice]) -> None:
    """A backlog is read without any waiting, and would keep the event loop to itself."""
    if any(not choice.finish and choice.request.has(choice.awaited(next_token=True)) for choice in choices):
        await asyncio.sleep(0)


async def _wait(choices: list[Choice], seconds: float) -> None:
    """Until any of them has a new token, or the time is up."""
    loop = asyncio.get_running_loop()
    woken: asyncio.Future[None] = loop.create_future()
    counts = {choice.request: choice.awaited(next_token=True) for choice in choices}
    for request, count in counts.items():
        request.waiters[woken] = count
    try:
        if not any(request.has(count) for request, count in counts.items()):
            timer = loop.call_later(seconds, lambda: None if woken.done() else woken.set_result(None))
            try:
                await woken
            finally:
                timer.cancel()
    finally:
        for request in counts:
            request.waiters.pop(woken, None)


async def _worded(answer: Answer, word: Callable[[], Any]) -> Any:
    """Spelling out log-probabilities is too much work for the event loop."""
    if answer.choices[0].request.options.logprobs is None:
        return word()
    return await asyncio.get_running_loop().run_in_executor(_WORDING, word)


async def _to_its_end(work: Callable[[], _Result]) -> _Result:
    """In a thread. That cannot be cancelled, so a request whose client has left keeps its place until it is done."""
    future = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        await asyncio.wait([future])
    finally:
        await asyncio.wait([future])
        future.exception()  # or asyncio would log one that nobody is left to hear
    return future.result()


async def _while_connected(work: Coroutine[None, None, None], receive: Receive) -> None:
    """Runs `work`, and cancels it if the client goes away."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(disconnect())
    watching.add_done_callback(lambda _: working.cancel())
    try:
        await working
    except asyncio.CancelledError:
        if not watching.done():
            raise
    finally:
        watching.cancel()
