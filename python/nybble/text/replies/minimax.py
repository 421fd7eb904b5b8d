"""The calls of MiniMax-M2, which share one pair of tags and have raw text for values::

<minimax:tool_call>
<invoke name="NAME">
<parameter name="KEY">VALUE</parameter>
</invoke>
</minimax:tool_call>
"""

from collections.abc import Mapping, Sequence

from nybble.text.grammar import Rules, literal
from nybble.text.replies.format import Format
from nybble.text.replies.parameters import KEY, Parameter
from nybble.text.replies.raw_values import closed_values_rule, read_closed_values
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer
from nybble.text.tools import NAME, Tool

_END_NAME, _BREAK = '">', r'"\n"'


class MiniMax(Format):
    block, invoke, parameter = "minimax:tool_call", "invoke", "parameter"  # the names of the tags

    def __init__(self) -> None:
        self._open, self._close = f"<{self.block}>", f"</{self.block}>"
        self._invoke, self._end_invoke = f'<{self.invoke} name="', f"</{self.invoke}>"
        self._parameter, self._end_parameter = f'<{self.parameter} name="', f"</{self.parameter}>"
        self.signs, self.openers = (self._open, self._invoke, self._parameter), (self._open,)

    def read(self, scanner: Scanner, writer: Writer, tools: Mapping[str, Tool]) -> Steps[None]:
        yield from scanner.take(self._open)
        while (yield from scanner.token(self._invoke)) and (name := (yield from scanner.whole_run(NAME))):
            tag = (yield from scanner.take(_END_NAME)) and (yield from scanner.token(self._parameter, self._end_invoke))
            if not tag:
                return
            writer.start_call(name)
            tool = tools.get(name, Tool(name, {}, strict=False))
            tags = self._parameter, self._end_parameter, self._end_invoke
            if not (yield from read_closed_values(scanner, writer, tool, tag, tags, self._key)):
                return
            if (yield from scanner.token(self._close)):
                scanner.release()
                return

    def after_openers(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> Mapping[str, str]:
        rests = " | ".join(
            f"{literal(tool.name + _END_NAME)} {_BREAK} {self._values_rule(rules, tool)}" for tool in tools
        )
        call = rules.rule(f"{literal(self._invoke)} ({rests}) {literal(self._end_invoke)} {_BREAK}")
        return {self._open: f"{_BREAK} {call}{'+' * parallel} {literal(self._close)}"}

    def _key(self, scanner: Scanner, tool: Tool) -> Steps[Parameter | None]:
        key = yield from scanner.whole_run(KEY)
        return Parameter(tool, key[:-1]) if key[1:].endswith('"') and (yield from scanner.take(">")) else None

    def _values_rule(self, rules: Rules, tool: Tool) -> str:
        return closed_values_rule(rules, tool, self._parameter, literal(_END_NAME), self._end_parameter, _BREAK)
