"""The calls of GLM-4.5 to 4.7, which have raw text for values. Before 4.7, each tag starts a line::

<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from nybble.text.grammar import Rules, any_of, literal
from nybble.text.replies.format import Format
from nybble.text.replies.parameters import KEY, Parameter, listed_keys
from nybble.text.replies.raw_values import read_json_string, write_value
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
        writer.arguments("{")
        tool, separator = tools.get(name, Tool(name, {}, strict=False)), ""
        while tag == _KEY and (key := (yield from _key(scanner))):
            writer.arguments(f"{separator}{literal(key)}: ")
            tag, _ = yield from write_value(writer, Parameter(tool, key), partial(_value, scanner))
            separator = ", "
        scanner.release()
        if tag == _CLOSE:
            writer.arguments("}")
            writer.end_call()
        elif (yield from scanner.peek()):
            writer.end_call(valid=False)

    def after_openers(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> Mapping[str, str]:
        functions = " | ".join(f"{literal(tool.name)} {_BREAK} {_parameters_rule(rules, tool)}" for tool in tools)
        call = rules.rule(f"({functions}) {literal(_CLOSE)}")
        return {_OPEN: f"{call} ({_BREAK} {literal(_OPEN)} {call})*" if parallel else call}


def _key(scanner: Scanner) -> Steps[str]:
    """Reads up to the value."""
    key = yield from scanner.whole_run(KEY)
    return key if (yield from scanner.take(_END_KEY)) and (yield from scanner.token(_VALUE)) else ""


def _value(scanner: Scanner, write: Callable[[str], object], is_json: bool) -> Steps[tuple[str, str]]:
    """Nothing is escaped in a value, so its tag ends it only before a key or the call's end, and never within JSON."""
    while found := (yield from scanner.until((_END_VALUE, '"') if is_json else (_END_VALUE,), write)):
        scanner.release()
        if found == '"':
            yield from read_json_string(scanner)
        elif (yield from scanner.take(_END_VALUE)) and (tag := (yield from scanner.token(_KEY, _CLOSE))):
            return tag, ""
        elif not (yield from scanner.peek()):
            break
        write(scanner.release())
    return "", ""


def _parameters_rule(rules: Rules, tool: Tool) -> str:
    """The declared parameters in their order, or else any."""
    before, end = rules.terminal(f"{literal(_END_KEY)} {_BREAK} {literal(_VALUE)}"), literal(_END_VALUE)
    text = rules.terminal(f"{rules.text_without(_END_VALUE)} {end}")
    if (keys := listed_keys(tool, KEY)) is None:
        return rf"({literal(_KEY)} /[^<>\n]+/ {before} {text} {_BREAK})*"

    def value(parameter: Parameter) -> str:
        if parameter.is_json:
            return f"{rules.json(parameter.schema())} {end}"
        return rules.terminal(f"({any_of(parameter.choices)} {end}) & {text}") if parameter.choices else text

    return " ".join(
        f"({literal(_KEY + key)} {before} {value(Parameter(tool, key))} {_BREAK}){'' if required else '?'}"
        for key, required in keys.items()
    )
