"""The calls of Llama 3: ``{"name": ..., "parameters": {...}}``, as the whole answer or after ``<|python_tag|>``."""

from collections.abc import Collection, Mapping, Sequence

from nybble.text.grammar import TEXT, Rules, any_of, literal
from nybble.text.replies.format import Format
from nybble.text.replies.json_calls import after_name, call_rule, read_call, read_unmarked_call
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer
from nybble.text.tools import Tool

_OPEN = "<|python_tag|>"
_KEY = "parameters"
# What `read_unmarked_call` reads before a name.
_BEFORE_NAME = r'/ \{ ("type" : "function" , )?"name" : /'.replace(" ", r"[\x20\t\r\n]*")


class Llama(Format):
    signs = ("<|start_header_id|>", '"parameters":')
    openers = (_OPEN,)

    def read(self, scanner: Scanner, writer: Writer, tools: Mapping[str, Tool]) -> Steps[None]:
        yield from scanner.take(_OPEN)
        while (yield from read_call(scanner, writer)):
            writer.prose(scanner.release())
            yield from scanner.token(";")

    def read_unmarked(self, scanner: Scanner, writer: Writer, tools: Mapping[str, Tool]) -> Steps[None]:
        while (yield from read_unmarked_call(scanner, writer, tools)):
            writer.prose(scanner.release())
            yield from scanner.token(";")

    def after_openers(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> Mapping[str, str]:
        return {_OPEN: f"{call_rule(rules, tools, _KEY)} {_more(rules, tools, parallel)}"}

    def calls(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        return f"{literal(_OPEN)}? {self.after_openers(rules, tools, parallel)[_OPEN]}"

    def prose(self, rules: Rules, names: Collection[str]) -> str:
        return rules.terminal(f"{super().prose(rules, names)} & ~({_up_to_name(rules, names)} {TEXT})")

    def calls_after(self, prose: str, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        # Up to its name, a call without the tag is also prose. So that much must be one terminal.
        first = " | ".join(f"{_up_to_name(rules, [tool.name])} {after_name(rules, tool, _KEY)}" for tool in tools)
        return f"{super().calls_after(prose, rules, tools, parallel)} | ({first}) {_more(rules, tools, parallel)}"


def _up_to_name(rules: Rules, names: Collection[str]) -> str:
    return rules.terminal(f"{_BEFORE_NAME} {any_of([literal(name) for name in names])}")


def _more(rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
    return f"(/; ?/ {call_rule(rules, tools, _KEY)})*" if parallel else ""
