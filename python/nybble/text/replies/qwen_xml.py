"""The calls of Qwen3.5 and Qwen3-Coder, which have a line for each tag and raw text for values::

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial

from nybble.text.grammar import Rules, any_of, literal
from nybble.text.replies.format import Format
from nybble.text.replies.parameters import KEY, Parameter, listed_keys, properties
from nybble.text.replies.raw_values import read_json_string, write_value
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer
from nybble.text.tools import NAME, Tool

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_TAGS = (_END_PARAMETER, _PARAMETER, _END_FUNCTION)
_AFTER_VALUE = literal(f"\n{_END_PARAMETER}\n")


class QwenXml(Format):
    signs = (_OPEN, _FUNCTION, _PARAMETER)
    openers = (_OPEN, _FUNCTION)  # Qwen3-Coder often leaves out the first

    def read(self, scanner: Scanner, writer: Writer, tools: Mapping[str, Tool]) -> Steps[None]:
        marked = yield from scanner.take(_OPEN)
        while (yield from scanner.token(_FUNCTION)):
            name = yield from scanner.whole_run(NAME)
            if not (name and (marked or name in tools) and (yield from scanner.take(">"))):
                return
            if not (tag := (yield from scanner.token(_PARAMETER, _END_FUNCTION))):
                return
            writer.start_call(name)
            yield from _arguments(scanner, writer, tools.get(name, Tool(name, {}, strict=False)), tag)
            if (yield from scanner.token(_CLOSE)):
                scanner.release()
                return

    def after_openers(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> Mapping[str, str]:
        functions = " | ".join(f"{_line(f'{tool.name}>')} {_parameters_rule(rules, tool)}" for tool in tools)
        call = rules.rule(f"({functions}) {_line(_END_FUNCTION)} {literal(_CLOSE)}")
        opening = rf'"\n" {literal(_FUNCTION)}'
        calls = rf'{call} ("\n" {literal(_OPEN)} {opening} {call})*' if parallel else call
        return {_OPEN: f"{opening} {calls}", _FUNCTION: calls}


def _arguments(scanner: Scanner, writer: Writer, tool: Tool, tag: str) -> Steps[None]:
    """Reads from after a call's first tag to its end."""
    unseen = set(properties(tool))
    key = (yield from _key(scanner)) if tag == _PARAMETER else ""
    separator = ""
    writer.arguments("{")
    while key:
        unseen.discard(key)
        writer.arguments(f"{separator}{literal(key)}: ")
        tag, key = yield from write_value(writer, Parameter(tool, key), partial(_value, scanner, unseen))
        separator = ", "
        scanner.release()
    if tag in (_END_FUNCTION, _CLOSE):
        scanner.release()
        writer.arguments("}")
        writer.end_call()
    elif (yield from scanner.peek()):
        writer.end_call(valid=False)


def _key(scanner: Scanner) -> Steps[str]:
    key = yield from scanner.whole_run(KEY)
    return key if key and (yield from scanner.take(">")) else ""


def _value(
    scanner: Scanner, unseen: Container[str], write: Callable[[str], object], is_json: bool
) -> Steps[tuple[str, str]]:
    """Writes a value without one newline on each side. Returns the tag that follows, if any, and a parameter's key.

    Nothing is escaped in a value, so a tag ends it only if what comes next is right as well, and never within a string
    of JSON.
    """
    newline = ""  # held, since it may be the last
    line_start = bool((yield from scanner.take("\n")))

    def add(text: str) -> None:
        nonlocal newline, line_start
        line_start = text.endswith("\n")
        write(newline + text.removesuffix("\n"))
        newline = "\n" if line_start else ""

    while found := (yield from scanner.until((*_TAGS, '"') if is_json else _TAGS, add)):
        scanner.release()
        if found == '"':
            yield from read_json_string(scanner)
            add(scanner.release())
            continue
        closed = yield from scanner.take(_END_PARAMETER)
        tag = yield from scanner.token(_PARAMETER, _END_FUNCTION, _CLOSE)
        if tag == _PARAMETER:
            key = yield from _key(scanner)
            if key and (closed or (line_start and key in unseen)):
                return tag, key
        elif tag and (closed or (line_start and (yield from scanner.token(_CLOSE)))):
            return tag, ""
        add(scanner.release())
    return "", ""


def _parameters_rule(rules: Rules, tool: Tool) -> str:
    """The declared parameters in their order, or else any."""
    text = rules.terminal(f"{rules.text_without(*_TAGS)} {_line(_END_PARAMETER)}")
    if (keys := listed_keys(tool, KEY)) is None:
        return rf"({literal(_PARAMETER)} /[^<>\n]+>/ {text})*"
    lines = {
        key: f"({literal(f'{_PARAMETER}{key}>')} {_value_rule(rules, Parameter(tool, key), text)})" for key in keys
    }
    return " ".join(line if keys[key] else f"{line}?" for key, line in lines.items())


def _value_rule(rules: Rules, parameter: Parameter, text: str) -> str:
    if parameter.is_json:
        return rf'"\n" {rules.json(parameter.schema())} {_AFTER_VALUE}'
    if parameter.choices:
        return rules.terminal(rf'("\n" {any_of(parameter.choices)} {_AFTER_VALUE}) & {text}')
    return text


def _line(text: str) -> str:
    return literal(f"{text}\n")
