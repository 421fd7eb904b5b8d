"""A reply, whole or while it is being generated."""

import threading
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from inspect import GEN_RUNNING, getgeneratorstate
from typing import Literal, Self

from nybble.text.detokenizer import Detokenizer, StopFinder

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True)
class Reply:
    """What a model generated. `tokens` include the stop token or stop string, and `text` leaves it out.

    `finish_reason` is "error" only in the reply of a `Stream` that has raised an exception.
    """

    text: str
    tokens: list[int]
    finish_reason: FinishReason


@dataclass
class _Draft:
    """The reply so far. The generator holds this and not its `Stream`, so that dropping a stream closes it at once."""

    pieces: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason = "stop"
    closed: bool = False


class Stream:
    """An iterator over the pieces of a reply's text, made by `Model.stream`. As a context manager it closes itself.

    Any thread may read or close it.
    """

    def __init__(
        self,
        tokens: Generator[int, None, None],
        stop_tokens: frozenset[int],
        detokenizer: Detokenizer,
        stop_finder: StopFinder,
    ) -> None:
        self._draft = _Draft()
        self._pieces = _pieces(self._draft, tokens, stop_tokens, detokenizer, stop_finder)
        self._lock = threading.RLock()  # a signal handler may call `close` in the middle of `__next__`

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        with self._lock:
            try:
                if self._draft.closed:
                    raise StopIteration
                piece = next(filter(None, self._pieces))
            except BaseException as end:
                if not isinstance(end, StopIteration):
                    self._draft.finish_reason = "error"
                self.close()
                raise
            self._draft.pieces.append(piece)
            return piece

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop generating. `reply` then holds what has been read, with the finish reason "stop".

        If another thread is waiting for a piece, its loop ends, and this returns, once the current token is done.
        """
        self._draft.closed = True
        with self._lock:
            if getgeneratorstate(self._pieces) != GEN_RUNNING:  # or else this thread's own `__next__` will end it
                self._pieces.close()

    @property
    def reply(self) -> Reply:
        """The whole reply, once the stream has ended or been closed."""
        if not self._draft.closed:
            raise RuntimeError("the stream has no reply yet; read it to the end or close it first")
        with self._lock:
            return Reply("".join(self._draft.pieces), self._draft.tokens.copy(), self._draft.finish_reason)


def _pieces(
    draft: _Draft,
    tokens: Generator[int, None, None],
    stop_tokens: frozenset[int],
    detokenizer: Detokenizer,
    stop_finder: StopFinder,
) -> Generator[str, None, None]:
    stopped, piece = False, ""
    with closing(tokens):
        for token in tokens:
            if draft.closed:
                return
            draft.tokens.append(token)
            if stopped := token in stop_tokens:
                break
            piece = stop_finder.push(detokenizer.push(token))
            if stop_finder.found:
                break
            yield piece
    if not stop_finder.found:
        piece = stop_finder.push(detokenizer.rest(), last=True)
    draft.finish_reason = "stop" if stopped or stop_finder.found else "length"
    yield piece
