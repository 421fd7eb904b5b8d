"""Reading an argument that a model writes as raw text between tags."""

import re
from collections.abc import Callable
from functools import partial

from nybble.text.grammar import Rules, any_of, literal
from nybble.text.replies.parameters import KEY, Parameter, listed_keys
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer
from nybble.text.tools import Tool

_IN_STRING = re.compile(r'[^"\\\n]*')

ReadKey = Callable[[Scanner, Tool], Steps[Parameter | None]]
ReadValue = Callable[[Callable[[str], object], bool], Steps[tuple[str, str]]]
"""Takes where to write a value's text, and whether that is JSON. Gives the tag after it, if any, and the next key."""


def write_value(writer: Writer, parameter: Parameter, read: ReadValue) -> Steps[tuple[str, str]]:
    """Writes a value as JSON. A string streams; any other value waits for its end, which settles its type."""
    if parameter.is_string:
        writer.arguments('"')
        tag, key = yield from read(lambda text: writer.arguments(literal(text)[1:-1]), False)
        writer.arguments('"' if tag else "")
    else:
        pieces: list[str] = []
        tag, key = yield from read(pieces.append, parameter.is_json)
        writer.arguments(parameter.to_json("".join(pieces)) if tag else "")
    return tag, key


def read_closed_values(
    scanner: Scanner, writer: Writer, tool: Tool, tag: str, tags: tuple[str, str, str], read_key: ReadKey
) -> Steps[bool]:
    """Reads a call's arguments, from after its first `tag`. Returns whether the call has its end.

    The `tags` start a key, end a value and end the call. `read_key` reads up to a value.
    """
    (start, end, close), separator = tags, ""
    writer.arguments("{")
    while tag == start and (parameter := (yield from read_key(scanner, tool))):
        writer.arguments(f"{separator}{literal(parameter.key)}: ")
        read = partial(_closed_value, scanner, end, (start, close))
        tag, _ = yield from write_value(writer, parameter, read)
        separator = ", "
    scanner.release()
    if tag == close:
        writer.arguments("}")
        writer.end_call()
    elif (yield from scanner.peek()):
        writer.end_call(valid=False)
    return tag == close


def _closed_value(
    scanner: Scanner, end: str, followers: tuple[str, ...], write: Callable[[str], object], is_json: bool
) -> Steps[tuple[str, str]]:
    """Nothing is escaped in a value, so `end` ends it only before one of the `followers`, and never within JSON."""
    while found := (yield from scanner.until((end, '"') if is_json else (end,), write)):
        scanner.release()
        if found == '"':
            yield from read_json_string(scanner)
        elif (yield from scanner.take(end)) and (tag := (yield from scanner.token(*followers))):
            return tag, ""
        elif not (yield from scanner.peek()):
            break
        write(scanner.release())
    return "", ""


def closed_values_rule(rules: Rules, tool: Tool, start: str, between: str, end: str, after: str) -> str:
    """The declared parameters in their order, or else any. Each is `start`, its key, `between`, its value and `end`.

    `between` and what comes `after` each are grammar, and the other two are text.
    """
    text = rules.terminal(f"{rules.text_without(end)} {literal(end)}")
    if (keys := listed_keys(tool, KEY)) is None:
        return rf'({literal(start)} /[^<>"\n]+/ {between} {text} {after})*'

    def value(parameter: Parameter) -> str:
        if parameter.is_json:
            return f"{rules.json(parameter.schema())} {literal(end)}"
        return rules.terminal(f"({any_of(parameter.choices)} {literal(end)}) & {text}") if parameter.choices else text

    return " ".join(
        f"({literal(start + key)} {between} {value(Parameter(tool, key))} {after}){'' if required else '?'}"
        for key, required in keys.items()
    )


def read_json_string(scanner: Scanner) -> Steps[None]:
    """Reads a string of JSON, or the rest of its line if it does not close."""
    yield from scanner.take('"')
    yield from scanner.whole_run(_IN_STRING)
    while (yield from scanner.take("\\")):
        yield from scanner.take('"', "\\")
        yield from scanner.whole_run(_IN_STRING)
    yield from scanner.take('"')
