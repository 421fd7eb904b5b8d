"""What a protocol must say about its choices: as a stream of events, or all at once."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from msgspec.json import encode

from nybble.server.choice import Choice, Delta
from nybble.server.errors import ApiError, Json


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
    return b"data: %b\n\n" % encode(data)


def named_event(name: str, /, **data: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode({"type": name, **data}))
