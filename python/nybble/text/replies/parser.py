"""The parser of a whole reply: reasoning, and then content and calls in any order."""

from collections.abc import Mapping

from nybble.text.replies import reasoning
from nybble.text.replies.events import Event
from nybble.text.replies.format import Format
from nybble.text.replies.reasoning import Thinking
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer
from nybble.text.tools import Tool


class Parser:
    """Takes one reply's text in pieces, with its markers and without its stop token, and gives events.

    However the text is split, the events join to the same reply. Text is held back only while it may be markup or
    the whitespace around it. What looked like a call, and was none, comes out as content.
    """

    def __init__(
        self, thinking: Thinking, call_format: Format | None, tools: Mapping[str, Tool], *, json_answer: bool = False
    ) -> None:
        self._format, self._tools, self._json_answer = call_format if tools else None, tools, json_answer
        self._scanner, self._writer = Scanner(), Writer()
        self._in_markup = self._was_interrupted = self.is_reasoning = False
        self._steps = self._reply(thinking)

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

    def _reply(self, thinking: Thinking) -> Steps[None]:
        scanner, writer = self._scanner, self._writer
        if (yield from reasoning.opens(scanner, writer, thinking)):
            self.is_reasoning = True
            unclosed = yield from reasoning.read(scanner, writer, self._format.openers if self._format else ())
            self.is_reasoning = False
            if self._was_interrupted:  # so a call in it was only a draft
                writer.prose(unclosed)
            else:
                scanner.feed(unclosed)
        if self._format:
            yield from self._calls(self._format)
        yield from scanner.until((), writer.prose)

    def _calls(self, call_format: Format) -> Steps[None]:
        """Reads for as long as calls may come."""
        scanner, writer = self._scanner, self._writer
        writer.prose((yield from scanner.space()))
        scanner.release()
        is_json = self._json_answer and (yield from scanner.peek()) != "<"
        yield from call_format.read_unmarked(scanner, writer, self._tools)
        writer.prose(scanner.release())
        while not is_json and (yield from scanner.until(call_format.openers, writer.prose)):
            scanner.release()
            self._in_markup = True
            yield from call_format.read(scanner, writer, self._tools)
            self._in_markup = False
            writer.prose(scanner.release())
