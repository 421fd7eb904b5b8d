"""The calls of Granite 3 and Phi-4-mini: ``<|tool_call|>[{"name": ..., "arguments": {...}}, ...]``."""

from collections.abc import Mapping, Sequence

from nybble.text.grammar import COMMA, Rules, literal
from nybble.text.replies.format import Format, Quote
from nybble.text.replies.json_calls import call_rule, read_call
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer
from nybble.text.tools import Call, Tool

_OPEN = "<|tool_call|>"


class _JsonList(Format):
    closer = ""

    def read(self, scanner: Scanner, writer: Writer, tools: Mapping[str, Tool]) -> Steps[None]:
        yield from scanner.take(*self.openers)
        if (yield from read_list(scanner, writer)) and self.closer and (yield from scanner.token(self.closer)):
            scanner.release()

    def write(self, calls: Sequence[Call], quote: Quote) -> str:
        return f"{_OPEN}[{', '.join(map(quote, calls))}]{self.closer}"

    def after_openers(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> Mapping[str, str]:
        calls = list_rule(rules, call_rule(rules, tools), parallel)
        return dict.fromkeys(self.openers, f"{calls} {literal(self.closer)}" if self.closer else calls)


class Granite(_JsonList):
    signs = (_OPEN, "<|start_of_role|>")
    openers = (_OPEN, "<tool_call>")  # Granite 3.1 writes the second, though its template asks for the first


class Phi(_JsonList):
    signs = ("<|tool|>", "<|/tool|>")
    openers = (_OPEN,)
    closer = "<|/tool_call|>"


def read_list(scanner: Scanner, writer: Writer) -> Steps[bool]:
    """Models also leave out the brackets. Returns whether it ended with a call."""
    yield from scanner.token("[")
    while (yield from read_call(scanner, writer)):
        writer.prose(scanner.release())
        if (separator := (yield from scanner.token(",", "]"))) == "]":
            scanner.release()
        if separator != ",":
            return True
    return False


def list_rule(rules: Rules, call: str, parallel: bool) -> str:
    more = f"({COMMA} {call})*" if parallel else ""
    return rules.rule(f'"[" {call} {more} "]"')
