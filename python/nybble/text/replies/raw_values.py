"""Reading an argument that a model writes as raw text between tags."""

import re
from collections.abc import Callable

from nybble.text.grammar import literal
from nybble.text.replies.parameters import Parameter
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer

_IN_STRING = re.compile(r'[^"\\\n]*')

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


def read_json_string(scanner: Scanner) -> Steps[None]:
    """Reads a string of JSON, or the rest of its line if it does not close."""
    yield from scanner.take('"')
    yield from scanner.whole_run(_IN_STRING)
    while (yield from scanner.take("\\")):
        yield from scanner.take('"', "\\")
        yield from scanner.whole_run(_IN_STRING)
    yield from scanner.take('"')
