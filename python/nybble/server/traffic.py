"""The requests that the server has taken on. All of this runs on the event loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nybble.server.choice import Choice
from nybble.server.errors import ApiError
from nybble.server.metrics import Metrics
from nybble.server.remote import RemoteEngine


class Traffic:
    def __init__(self, engine: RemoteEngine, name: str, limit: int) -> None:
        """`limit` is the most replies that may be in preparation, waiting, running or being sent."""
        self.engine, self._limit = engine, limit
        self._choices: set[Choice] = set()
        self._is_closed = False
        self.load = 0
        self.metrics = Metrics(name, self._choices)

    @contextmanager
    def admitted(self) -> Iterator[Callable[[list[Choice]], None]]:
        """Holds a place for one request, and gives the function that starts its choices. They end with the block."""
        own: list[Choice] = []

        def start(choices: list[Choice]) -> None:
            if len(choices) > self._limit:
                raise ApiError(400, f"the request asks for {len(choices)} replies, but the limit is {self._limit}")
            self._take(len(choices) - 1)
            own.extend(choices)
            self._choices.update(choices)
            self.engine.submit([choice.request for choice in choices])

        self._take(1)
        try:
            yield start
        finally:
            self.load -= max(len(own), 1)
            for choice in own:
                choice.request.cancel()
                self._choices.remove(choice)
                self.metrics.record(choice)

    def close(self) -> None:
        """Ends every reply with an error."""
        self._is_closed = True
        for choice in self._choices:
            choice.request.cancel()

    def _take(self, places: int) -> None:
        if self._is_closed:
            raise ApiError(503, "the server is shutting down")
        if self.load + places > self._limit:
            message = f"the server is at its limit of {self._limit} requests; try again shortly"
            raise ApiError(429, message, code="rate_limit_exceeded")
        self.load += places
