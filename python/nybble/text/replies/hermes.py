"""The calls of Hermes, Qwen3, SmolLM3 and Granite 4: ``<tool_call>{"name": ..., "arguments": {...}}</tool_call>``."""

from collections.abc import Mapping, Sequence

from nybble.text.grammar import Rules, literal
from nybble.text.replies.format import Format, Quote
from nybble.text.replies.json_calls import call_rule, read_call
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer
from nybble.text.tools import Call, Tool

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class Hermes(Format):
    signs = (_OPEN, '"name":', '"arguments":')
    openers = (_OPEN,)

    def read(self, scanner: Scanner, writer: Writer, tools: Mapping[str, Tool]) -> Steps[None]:
        yield from scanner.take(_OPEN)
        while (yield from read_call(scanner, writer)):
            writer.prose(scanner.release())
            if (yield from scanner.token(_CLOSE)):
                scanner.release()
                return

    def write(self, calls: Sequence[Call], quote: Quote) -> str:
        return "\n".join(f"{_OPEN}\n{quote(call)}\n{_CLOSE}" for call in calls)

    def after_openers(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> Mapping[str, str]:
        call = rules.rule(rf'"\n"? {call_rule(rules, tools)} "\n"? {literal(_CLOSE)}')
        return {_OPEN: rf'{call} ("\n"? {literal(_OPEN)} {call})*' if parallel else call}
