"""The calls of MiniMax-M2, which share one pair of tags and have raw text for values::

<minimax:tool_call>
<invoke name="NAME">
<parameter name="KEY">VALUE</parameter>
</invoke>
</minimax:tool_call>
"""

from collections.abc import Mapping, Sequence
from functools import partial

from nybble.text.grammar import Rules, literal
from nybble.text.replies.format import Format
from nybble.text.replies.parameters import KEY, Parameter
from nybble.text.replies.raw_values import closed_values_rule, read_closed_value, write_value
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
            if not (yield from _arguments(scanner, writer, tools.get(name, Tool(name, {}, strict=False)), tag)):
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


def _arguments(scanner: Scanner, writer: Writer, tool: Tool, tag: str) -> Steps[bool]:
    """Reads from after a call's first tag. Returns whether the call has its end."""
    read, separator = partial(read_closed_value, scanner, _END_PARAMETER, (_PARAMETER, _END_INVOKE)), ""
    writer.arguments("{")
    while tag == _PARAMETER and (key := (yield from _key(scanner))):
        writer.arguments(f"{separator}{literal(key)}: ")
        tag, _ = yield from write_value(writer, Parameter(tool, key), read)
        separator = ", "
    scanner.release()
    if tag == _END_INVOKE:
        writer.arguments("}")
        writer.end_call()
    elif (yield from scanner.peek()):
        writer.end_call(valid=False)
    return tag == _END_INVOKE


def _key(scanner: Scanner) -> Steps[str]:
    key = yield from scanner.whole_run(KEY)
    return key[:-1] if key.endswith('"') and (yield from scanner.take(">")) else ""
