"""What the parsers of whole replies share."""

from abc import ABC, abstractmethod

from nybble.text.replies.events import Event
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer


class Parser(ABC):
    """Takes one reply's text in pieces, with its markers and without its stop token, and gives events.

    However the text is split, the events join to the same reply. Text is held back only while it may be markup or
    the whitespace around it. What looked like a call, and was none, comes out as content.
    """

    def __init__(self, reasoning_close: str) -> None:
        self.reasoning_close = reasoning_close
        """The marker with which the model ends its reasoning."""
        self._scanner, self._writer = Scanner(), Writer()
        self._in_markup = self._was_interrupted = self.is_reasoning = False
        self._steps = self._reply()

    def push(self, text: str) -> list[Event]:
        """The events that this piece settles."""
        self._scanner.feed(text)
        next(self._steps, None)
        return self._writer.drain()

    def finish(self, *, truncated: bool = False, stopped: bool = False) -> list[Event]:
        """The last events. Call it once: `truncated` if the reply ran out of tokens, `stopped` at a stop string.

        A truncated reply loses the markup of a call that has no name yet. In any other reply that is content.
        """
        self._scanner.ended, self._was_interrupted = True, truncated or stopped
        if not (truncated and self._in_markup):
            next(self._steps, None)
            self._writer.finish()
        self._steps.close()
        return self._writer.drain()

    @property
    def calls(self) -> int:
        """How many calls have started."""
        return self._writer.calls

    @property
    def cut_off(self) -> bool:
        """After `finish`: whether the reply ended within its last call."""
        return self._writer.in_call

    @property
    def broken(self) -> frozenset[int]:
        """The calls that must not be run: a closed one whose arguments are no JSON, and after `finish` one cut off."""
        return frozenset(self._writer.broken)

    @abstractmethod
    def _reply(self) -> Steps[None]:
        """Reads all of the text."""
