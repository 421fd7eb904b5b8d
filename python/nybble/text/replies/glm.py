"""The calls of GLM-4.5 to 4.7, which have raw text for values. Before 4.7, each tag starts a line::

<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>
"""

from collections.abc import Mapping, Sequence

from nybble.text.grammar import Rules, literal
from nybble.text.replies.format import Format
from nybble.text.replies.parameters import KEY, Parameter
from nybble.text.replies.raw_values import closed_values_rule, read_closed_values
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer
from nybble.text.tools import NAME, Tool

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_KEY, _END_KEY = "<arg_key>", "</arg_key>"
_VALUE, _END_VALUE = "<arg_value>", "</arg_value>"
_BREAK = r'"\n"?'


class Glm(Format):
    signs = (_OPEN, _KEY, _VALUE)
    openers = (_OPEN,)

    def read(self, scanner: Scanner, writer: Writer, tools: Mapping[str, Tool]) -> Steps[None]:
        yield from scanner.take(_OPEN)
        yield from scanner.space()
        name = yield from scanner.whole_run(NAME)
        if not (tag := name and (yield from scanner.token(_KEY, _CLOSE))):
            return
        writer.start_call(name)
        tool = tools.get(name, Tool(name, {}, strict=False))
        yield from read_closed_values(scanner, writer, tool, tag, (_KEY, _END_VALUE, _CLOSE), _key)

    def after_openers(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> Mapping[str, str]:
        functions = " | ".join(f"{literal(tool.name)} {_BREAK} {_parameters_rule(rules, tool)}" for tool in tools)
        call = rules.rule(f"({functions}) {literal(_CLOSE)}")
        return {_OPEN: f"{call} ({_BREAK} {literal(_OPEN)} {call})*" if parallel else call}


def _key(scanner: Scanner, tool: Tool) -> Steps[Parameter | None]:
    """Reads up to the value."""
    key = yield from scanner.whole_run(KEY)
    is_closed = (yield from scanner.take(_END_KEY)) and (yield from scanner.token(_VALUE))
    return Parameter(tool, key) if key and is_closed else None


def _parameters_rule(rules: Rules, tool: Tool) -> str:
    between = rules.terminal(f"{literal(_END_KEY)} {_BREAK} {literal(_VALUE)}")
    return closed_values_rule(rules, tool, _KEY, between, _END_VALUE, _BREAK)
