"""The usual layout of a reply: reasoning between tags, and then content and calls in any order."""

from collections.abc import Mapping

from nybble.text.grammar import Rules
from nybble.text.replies.format import Format
from nybble.text.replies.layout import Answers, Layout
from nybble.text.replies.parser import Parser
from nybble.text.replies.reasoning import THINK, Tags, Thinking
from nybble.text.replies.scanner import Steps
from nybble.text.tools import Tool


class Tagged(Layout):
    def __init__(self, tags: Tags | None, call_format: Format | None) -> None:
        self._thinks, self._tags, self._format = tags is not None, tags or THINK, call_format
        self.has_calls, self.end_of_reasoning = call_format is not None, self._tags.ending

    def parser(self, turn: str, tools: Mapping[str, Tool], json_answer: bool) -> Parser:
        return _TaggedParser(self._tags, self._thinking(turn), self._format if tools else None, tools, json_answer)

    def rule(self, rules: Rules, turn: str, answers: Answers) -> str:
        choices = [answers.json] if answers.json else []
        if self._format and answers.prose:
            prose = rules.terminal(f"{self._format.prose(rules, answers.offered)} & {self._tags.not_opening()}")
            choices.append(prose)
            if answers.calls:
                choices.append(self._format.calls_after(prose, rules, answers.calls, answers.parallel))
        elif self._format and answers.calls:
            choices.append(self._format.calls(rules, answers.calls, answers.parallel))
        return f"{self._tags.rule(rules, self._thinking(turn))} ({' | '.join(choices)})"

    def starts_reasoning(self, turn: str) -> bool:
        return self._thinking(turn) is Thinking.OPEN

    def _thinking(self, turn: str) -> Thinking:
        return self._tags.after(turn) if self._thinks else Thinking.OFF


class _TaggedParser(Parser):
    def __init__(
        self, tags: Tags, thinking: Thinking, call_format: Format | None, tools: Mapping[str, Tool], json_answer: bool
    ) -> None:
        self._tags, self._thinking, self._format = tags, thinking, call_format
        self._tools, self._json_answer = tools, json_answer
        super().__init__(tags.close)

    def _reply(self) -> Steps[None]:
        scanner, writer = self._scanner, self._writer
        if (yield from self._tags.opens(scanner, writer, self._thinking)):
            self.is_reasoning = True
            unclosed = yield from self._tags.read(scanner, writer, self._format.openers if self._format else ())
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
        is_json = self._json_answer and not (yield from scanner.ahead(*call_format.openers))
        yield from call_format.read_unmarked(scanner, writer, self._tools)
        writer.prose(scanner.release())
        while not is_json and (yield from scanner.until(call_format.openers, writer.prose)):
            scanner.release()
            self._in_markup = True
            yield from call_format.read(scanner, writer, self._tools)
            self._in_markup = False
            writer.prose(scanner.release())
