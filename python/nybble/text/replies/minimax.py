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
from nybble.text.replies.parameters import KEY
from nybble.text.replies.raw_values import closed_values_rule, read_closed_values
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer
from nybble.text.tools import NAME, Tool

_OPEN, _CLOSE = "<minimax:tool_call>", "</minimax:tool_call>"
_INVOKE, _END_INVOKE = '<invoke name="', "</invoke>"
_PARAMETER, _END_PARAMETER = '<parameter name="', "</parameter>"
_END_NAME, _BREAK = '">', r'"\n"'


class MiniMax(Format):
    signs = (_OPEN, _INVOKE, _PARAMETER)
    openers = (_OPEN,)

    def read(self, scanner: Scanner, writer: Writer, tools: Mapping[str, Tool]) -> Steps[None]:
        yield from scanner.take(_OPEN)
        while (yield from scanner.token(_INVOKE)) and (name := (yield from scanner.whole_run(NAME))):
            if not (
                tag := (yield from scanner.take(_END_NAME)) and (yield from scanner.token(_PARAMETER, _END_INVOKE))
            ):
                return
            writer.start_call(name)
            tool, tags = tools.get(name, Tool(name, {}, strict=False)), (_PARAMETER, _END_PARAMETER, _END_INVOKE)
            if not (yield from read_closed_values(scanner, writer, tool, tag, tags, _key)):
                return
            if (yield from scanner.token(_CLOSE)):
                scanner.release()
                return

    def after_openers(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> Mapping[str, str]:
        def rest(tool: Tool) -> str:
            values = closed_values_rule(rules, tool, _PARAMETER, literal(_END_NAME), _END_PARAMETER, _BREAK)
            return f"{literal(tool.name + _END_NAME)} {_BREAK} {values}"

        call = rules.rule(f"{literal(_INVOKE)} ({' | '.join(map(rest, tools))}) {literal(_END_INVOKE)} {_BREAK}")
        return {_OPEN: f"{_BREAK} {call}{'+' * parallel} {literal(_CLOSE)}"}


def _key(scanner: Scanner) -> Steps[str]:
    key = yield from scanner.whole_run(KEY)
    return key[:-1] if key.endswith('"') and (yield from scanner.take(">")) else ""
