"""What a protocol must say about its choices: as a stream of events, or all at once."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable

from msgspec.json import encode

from nybble.server.choice import Choice, Delta
from nybble.server.errors import ApiError, Json

_LINE_ENDS = re.compile("\x85|\u2028|\u2029".encode())


class Answer(ABC):
    """A stream is the opening, the events of each delta, and then the closing or a failure."""

    def __init__(self, choices: list[Choice], streams: bool) -> None:
        self.choices, self.streams = choices, streams

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Json:
        """The body of an answer that is not streamed."""

    def opening(self) -> Iterable[bytes]:
        return ()

    @abstractmethod
    def events(self, delta: Delta) -> Iterable[bytes]: ...

    @abstractmethod
    def keep_alive(self) -> bytes:
        """What tells the client, and any proxy, that a silent stream is still there."""

    @abstractmethod
    def closing(self) -> Iterable[bytes]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> Iterable[bytes]: ...


def data_event(data: Json) -> bytes:
    return b"data: %b\n\n" % _one_line(data)


def named_event(name: str, /, **data: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), _one_line({"type": name, **data}))


def _one_line(data: Json) -> bytes:
    """JSON may hold three characters as they are at which some clients, such as httpx, end a line."""
    line = encode(data)
    return line if line.isascii() else _LINE_ENDS.sub(lambda end: b"\\u%04x" % ord(end[0].decode()), line)
