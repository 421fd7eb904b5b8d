"""One reply as the protocols see it: parts that open, grow and close."""

import logging
import secrets
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, NamedTuple

from nybble.engine.requests import END, Request
from nybble.server.errors import ApiError
from nybble.text import Text
from nybble.text.replies import CallStart, Content, Event, Parser, Reasoning

_MOST_AT_ONCE = 1024  # tokens in a delta, so that a backlog holds up nobody else

Finish = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class Part:
    """Reasoning, content, or a call, whose text is its arguments."""

    kind: Literal["reasoning", "content", "call"]
    index: int  # among the reply's parts
    name: str = ""
    call_index: int = 0
    is_broken: bool = False  # a call that must not be run; known once it has closed
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)


class Change(NamedTuple):
    step: Literal["open", "grow", "close"]
    part: Part
    text: str = ""


class Delta(NamedTuple):
    """What a choice has gained since it was last read."""

    choice: "Choice"
    start: int  # the tokens before these
    pieces: list[str]  # each token's text
    changes: list[Change]
    finish: Finish | None


class Budget(NamedTuple):
    """A limit on reasoning. Given the reply so far, `resume` starts a request in which the reasoning has ended."""

    tokens: int
    ending: str  # what is added to the reasoning
    resume: Callable[[list[int]], Request]


class Shown:
    """What a client sees of one reply's pieces: without special tokens, unless it has asked for them."""

    def __init__(self, text: Text, skips_special: bool) -> None:
        self.text, self._skips_special = text, skips_special
        self._unseen = deque[str]()  # text that may begin a stop string comes out with a later token

    def hides(self, token: int) -> bool:
        return self._skips_special and self.text.is_between_turns(token)

    def __call__(self, token: int, piece: str) -> str:
        if self.hides(token):
            self._unseen.append(self.text.decode([token]))
        while self._unseen and self._unseen[0] in piece:
            piece = piece.replace(self._unseen.popleft(), "", 1)
        return piece


class Choice:
    def __init__(
        self,
        index: int,
        request: Request,
        shown: Shown,
        parser: Parser | None = None,
        budget: Budget | None = None,
    ) -> None:
        """Without a parser, all of its text is content."""
        self.index, self.request, self.first_request = index, request, request
        self.parts: list[Part] = []
        self.finish: Finish | None = None
        self.shown, self._parser, self._budget = shown, parser, budget
        self._pieces: list[str] = []
        self._earlier = 0  # the tokens that came from a request before this one
        self._dropped = 0  # and those that it generated past the budget

    @property
    def tokens(self) -> int:
        """Those that have been read."""
        return len(self._pieces)

    @property
    def generated(self) -> int:
        return self._earlier + self._dropped + len(self.request.pieces)

    @property
    def reasoning_tokens(self) -> int:
        if not (self._parser and self.parts and self.parts[0].kind == "reasoning"):
            return 0
        before, tag, _ = "".join(self._pieces).partition(self._parser.reasoning_close)
        return bisect_left([0, *accumulate(map(len, self._pieces))], len(before + tag)) if tag else self.tokens

    def awaited(self, *, next_token: bool) -> int:
        """The length of the request's reply at which to read again."""
        if next_token:
            return self.tokens - self._earlier + 1
        return self._budget.tokens if self._budget else END

    def read(self) -> Delta:
        request, start = self.request, self.tokens
        if request.finished and request.finish_reason in ("error", "cancelled"):
            raise _failure(request)
        first = start - self._earlier
        end = min(len(request.pieces), first + _MOST_AT_ONCE, self.awaited(next_token=False))
        pieces = list(map(self.shown, request.reply_tokens(first, end), request.pieces[first:end]))
        self._pieces += pieces
        changes = self._push("".join(pieces))
        if request.finished and end == len(request.pieces):
            changes += self._end()
        elif self._budget and end == self._budget.tokens:
            changes += self._end_reasoning(self._budget)
        return Delta(self, start, pieces, changes, self.finish)

    def _push(self, text: str) -> list[Change]:
        return list(self._changes(self._parser.push(text) if self._parser else [Content(text)])) if text else []

    def _end(self) -> list[Change]:
        parser, truncated = self._parser, self.request.finish_reason == "length"
        events = parser.finish(truncated=truncated, stopped=bool(self.request.stop_string)) if parser else []
        changes = [*self._changes(events), *self._close()]
        has_calls = parser and parser.calls > parser.cut_off  # beside one that the end has cut off
        self.finish = "length" if truncated else "tool_calls" if has_calls else "stop"
        return changes

    def _end_reasoning(self, budget: Budget) -> list[Change]:
        """What the engine has generated past the budget is dropped, so the reply does not depend on timing."""
        self._budget = None
        if not (self._parser and self._parser.is_reasoning):
            return []
        thoughts, released = self.request.reply_tokens(0, self.tokens), self.request.pieces[: self.tokens]
        held = self.shown.text.decode(thoughts)[len("".join(released)) :]  # as the start of a stop string
        self.request.cancel()
        self._dropped = len(self.request.pieces) - self.tokens
        self.request, self._earlier = budget.resume(thoughts), self.tokens
        self._pieces[-1] += held + budget.ending
        return self._push(held + budget.ending)

    def _changes(self, events: list[Event]) -> Iterator[Change]:
        for event in events:
            if isinstance(event, CallStart):
                yield from self._open(Part("call", len(self.parts), event.name, event.index))
                continue
            if isinstance(event, Reasoning | Content):
                kind: Literal["reasoning", "content"] = "content" if isinstance(event, Content) else "reasoning"
                if not self.parts or self.parts[-1].kind != kind:
                    yield from self._open(Part(kind, len(self.parts)))
            self.parts[-1].texts.append(event.text)
            yield Change("grow", self.parts[-1], event.text)

    def _open(self, part: Part) -> Iterator[Change]:
        yield from self._close()
        self.parts.append(part)
        yield Change("open", part)

    def _close(self) -> Iterator[Change]:
        for part in self.parts[-1:]:
            part.is_broken = part.kind == "call" and self._parser is not None and part.call_index in self._parser.broken
            yield Change("close", part)


def _failure(request: Request) -> ApiError:
    if request.error is None:
        return ApiError(503, "the server is shutting down")
    logging.getLogger("nybble.server").error("a reply failed: %s", request.error)
    return ApiError(503 if isinstance(request.error, MemoryError) else 500, request.error)
