"""The calls of Granite 3: ``<|tool_call|>[{"name": ..., "arguments": {...}}, ...]``."""

from collections.abc import Mapping, Sequence

from nybble.text.grammar import COMMA, Rules
from nybble.text.replies.format import Format
from nybble.text.replies.json_calls import call_rule, read_call
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer
from nybble.text.tools import Tool

_OPEN = "<|tool_call|>"


class Granite(Format):
    signs = (_OPEN, "<|start_of_role|>")
    openers = (_OPEN, "<tool_call>")  # Granite 3.1 writes the second, though its template asks for the first

    def read(self, scanner: Scanner, writer: Writer, tools: Mapping[str, Tool]) -> Steps[None]:
        yield from scanner.take(*self.openers)
        yield from scanner.token("[")
        while (yield from read_call(scanner, writer)):
            writer.prose(scanner.release())
            if (separator := (yield from scanner.token(",", "]"))) == "]":
                scanner.release()
            if separator != ",":
                return

    def write(self, calls: Sequence[str]) -> str:
        return f"{_OPEN}[{', '.join(calls)}]"

    def after_openers(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> Mapping[str, str]:
        call = call_rule(rules, tools)
        more = f"({COMMA} {call})*" if parallel else ""
        return dict.fromkeys(self.openers, rules.rule(f'"[" {call} {more} "]"'))
