"""The HTTP process's end of the line to the engine. All of this but `request` runs on the event loop."""

import asyncio
import logging
import os
import pickle
import socket
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from nybble.engine.loop import Engine
from nybble.engine.requests import Request, wake
from nybble.server import wire


class RemoteEngine:
    """The requests here are copies, which grow as the engine's process reports on its own."""

    _writer: asyncio.StreamWriter

    def __init__(self, engine: Engine, line: socket.socket) -> None:
        """`engine` is this process's copy from before the fork. It checks requests, and runs none."""
        self.request, self._line = engine.request, line
        self._numbers = count()
        self._requests: dict[int, Request] = {}
        self._askers = deque[asyncio.Future[wire.Status]]()

    async def connect(self) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=self._line)
        self._listening = asyncio.create_task(self._listen(reader))

    def submit(self, requests: Sequence[Request]) -> None:
        message = wire.Start({}, {})
        for request, number in zip(requests, self._numbers, strict=False):
            self._requests[number] = request
            request.on_cancel = partial(self._cancel, number)
            message.requests[number] = request.tokens, replace(request.options, grammar=None), request.limit
            if grammar := request.options.grammar:
                message.grammars[number] = grammar.source
        self._send(message)

    async def status(self) -> wire.Status:
        answer: asyncio.Future[wire.Status] = asyncio.get_running_loop().create_future()
        self._askers.append(answer)
        self._send(wire.AskStatus())
        return await answer

    def _cancel(self, number: int, _: Request) -> None:
        self._send(wire.Cancel(number))

    def _send(self, message: wire.ToEngine) -> None:
        self._writer.write(wire.encoded(message))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                size = int.from_bytes(await reader.readexactly(wire.HEAD_BYTES))
                self._receive(pickle.loads(await reader.readexactly(size)))
        except Exception as error:  # nothing more can be answered
            if not isinstance(error, EOFError | ConnectionError):  # which mean that the engine's process has ended
                logging.getLogger("nybble.server").exception("the server failed")
            os._exit(1)

    def _receive(self, message: wire.FromEngine) -> None:
        if isinstance(message, list):
            wake([self._grown(progress) for progress in message])
        elif not (asker := self._askers.popleft()).done():
            asker.set_result(message)

    def _grown(self, progress: wire.Progress) -> Request:
        request = self._requests[progress.number]
        request.tokens += progress.tokens
        request.logprobs += progress.logprobs
        request.pieces += progress.pieces
        vars(request).update(progress.attributes)
        if request.finished:
            del self._requests[progress.number]
        return request
