"""The engine's end of the line: it submits what the HTTP process sends, and reports how each reply grows."""

import pickle
import socket
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from nybble.engine.model import Model
from nybble.engine.requests import END, Request
from nybble.server import wire

# A reply's first token and its end are reported at once. In between, replies take turns, so that a stream gets its
# tokens every 10 ms, and less often only where there are so many that writing them would fill the HTTP process's time.
_TURN_SECONDS, _REPORTS_IN_A_TURN = 0.01, 30

_AT_THE_START = ("arrived", "admitted", "first_token", "cached_tokens", "prompt_logprobs")
_AT_THE_END = ("ended", "finish_reason", "stop_string")


class Relay:
    def __init__(self, model: Model, line: socket.socket) -> None:
        self._model, self._engine, self._line = model, model._engine, line
        self._requests: dict[int, Request] = {}
        self._reported = OrderedDict[Request, tuple[int, int]]()  # each one's number, and the tokens reported so far
        self._due = SimpleQueue[Request]()
        self._lock = threading.Lock()  # of those two dicts, and of sending

    def run(self) -> None:
        """Until the other process has ended."""
        threading.Thread(target=self._keep_reporting, name="nybble relay", daemon=True).start()
        with suppress(ConnectionError), self._line.makefile("rb") as file:
            while (size := int.from_bytes(file.read(wire.HEAD_BYTES))) and len(data := file.read(size)) == size:
                self._receive(pickle.loads(data))

    def _receive(self, message: wire.ToEngine) -> None:
        match message:
            case wire.Start(requests, grammars):
                started = {
                    number: self._follow(number, Request(*own, self._model._text)) for number, own in requests.items()
                }
                if grammars:  # which can take seconds, and must hold up nobody else
                    threading.Thread(target=self._submit_with_grammars, args=(started, grammars), daemon=True).start()
                else:
                    self._engine.submit([*started.values()])
            case wire.Cancel(number):
                if request := self._requests.get(number):
                    request.cancel()
            case wire.AskStatus():
                with self._lock:
                    self._line.sendall(wire.encoded(wire.Status(self._engine.statistics(), self._model._backend.fault)))

    def _follow(self, number: int, request: Request) -> Request:
        request.waiters[self._due] = 1
        with self._lock:
            self._requests[number], self._reported[request] = request, (number, 0)
        return request

    def _submit_with_grammars(self, requests: dict[int, Request], sources: dict[int, str]) -> None:
        dialect, vocab_size = self._model._need_text("serving").dialect, self._model._architecture.vocab_size
        for number, source in sources.items():
            request = requests[number]
            try:
                grammar = dialect.compiled(source, vocab_size, request.options.stop_tokens)
                request.options = replace(request.options, grammar=grammar)
            except Exception as error:
                request.fail(error)
                self._due.put(request)
        self._engine.submit([*requests.values()])

    def _keep_reporting(self) -> None:
        next_turn = 0.0
        try:
            while True:
                due, patience = [], max(next_turn - time.perf_counter(), 0) if self._reported else None
                with suppress(Empty):
                    due.append(self._due.get(timeout=patience))
                    due += [self._due.get() for _ in range(self._due.qsize())]
                if takes_turn := time.perf_counter() >= next_turn:
                    next_turn = time.perf_counter() + _TURN_SECONDS
                self._report(due, takes_turn)
        except OSError:
            pass  # the other process has ended
        finally:  # a server that can report nothing must end, and not leave its clients waiting
            with suppress(OSError):
                self._line.shutdown(socket.SHUT_RDWR)

    def _report(self, due: list[Request], takes_turn: bool) -> None:
        with self._lock:
            if takes_turn:
                grown = (request for request, (_, count) in self._reported.items() if len(request.pieces) > count)
                due += islice(grown, _REPORTS_IN_A_TURN)
            if news := [self._progress(request) for request in dict.fromkeys(due) if request in self._reported]:
                self._line.sendall(wire.encoded(news))

    def _progress(self, request: Request) -> wire.Progress:
        request.waiters[self._due] = END
        has_ended = request.finished  # asked first, since the engine's thread may add tokens meanwhile
        (number, start), end = self._reported.pop(request), len(request.pieces)
        attributes: dict[str, Any] = {} if start else {name: getattr(request, name) for name in _AT_THE_START}
        if has_ended:
            del self._requests[number]
            kind = MemoryError if isinstance(request.error, MemoryError) else RuntimeError  # not every error unpickles
            attributes |= {name: getattr(request, name) for name in _AT_THE_END}
            attributes |= {"error": request.error and kind(str(request.error)), "finished": True}
        else:
            self._reported[request] = number, end
        tokens = request.tokens[request.prompt_length + start : request.prompt_length + end]
        return wire.Progress(number, tokens, request.pieces[start:end], request.logprobs[start:end], attributes)
