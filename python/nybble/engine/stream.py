"""A reply, whole or while it is being generated."""

import threading
from dataclasses import dataclass, field
from typing import Literal, Self

from nybble.engine.requests import Logprob, Request

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True)
class Reply:
    """What a model generated. `tokens` include the stop token or stop string, and `text` leaves it out.

    Attributes:
        finish_reason: "error" only if a `Stream` has raised an exception, or for a failure within a batch.
        logprobs, prompt_logprobs: One for each token, if they were asked for. The prompt's first is None.
        prompt_tokens, cached_tokens: The prompt's length, and how much of it the prefix cache had.
        drafted, accepted: How many tokens were guessed ahead, and how many of those each saved a step.
        error: What went wrong, if anything.
    """

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    logprobs: list[Logprob] | None = field(default=None, repr=False)
    prompt_logprobs: list[Logprob | None] | None = field(default=None, repr=False)
    prompt_tokens: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)
    error: str | None = field(default=None, compare=False)
    drafted: int = field(default=0, compare=False, repr=False)
    accepted: int = field(default=0, compare=False, repr=False)


def reply_of(request: Request, count: int, error: BaseException | None) -> Reply:
    """Of its first `count` tokens."""
    is_cut_off = request.finish_reason == "length" and request.prompt_length + count == request.limit
    return Reply(
        "".join(request.pieces[:count]),
        request.reply_tokens(0, count),
        "error" if error else "length" if is_cut_off else "stop",
        None if request.options.logprobs is None else request.logprobs[:count],
        None if request.options.prompt_logprobs is None else request.prompt_logprobs.copy(),
        request.prompt_length,
        request.cached_tokens,
        (str(error) or type(error).__name__) if error else None,
        request.drafted,
        request.accepted,
    )


class Stream:
    """The pieces of a reply's text, for ``for`` or ``async for``. It is made by `Model.stream`.

    Any thread may read or close it. As a context manager it closes itself, and so it does when it is dropped.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self._read = 0  # tokens
        self._closed = False
        self._reply: Reply | None = None  # after a failure
        self._lock = threading.RLock()  # a signal handler may ask for `reply` in the middle of `__next__`

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            while (piece := self._take()) == "":
                self._request.wait(self._read + 1)
        except BaseException as error:
            self._fail(error)
            raise
        if piece is None:
            raise StopIteration
        return piece

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        try:
            while (piece := self._take()) == "":
                await self._request.wait_async(self._read + 1)
        except BaseException as error:
            self._fail(error)
            raise
        if piece is None:
            raise StopAsyncIteration
        return piece

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._request.cancel()

    def close(self) -> None:
        """Stop generating. `reply` then holds what has been read, with the finish reason "stop".

        If another thread is waiting for a piece, its loop ends once the current step is done.
        """
        self._closed = True
        self._request.cancel()

    @property
    def reply(self) -> Reply:
        """The whole reply, once the stream has ended or been closed."""
        if not self._closed:
            raise RuntimeError("the stream has no reply yet; read it to the end or close it first")
        with self._lock:
            return self._reply or reply_of(self._request, self._read, None)

    def _take(self) -> str | None:
        """The next piece; "" if there is none yet, and None if there will be none."""
        request = self._request
        with self._lock:
            is_last_look = request.finished
            while not self._closed and self._read < len(request.pieces):
                self._read += 1
                if piece := request.pieces[self._read - 1]:
                    return piece
            if self._closed or not is_last_look:
                return None if self._closed else ""
            if request.error:
                raise request.error
            self._closed = True
            return None

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            self._reply = reply_of(self._request, self._read, error)
            self.close()
