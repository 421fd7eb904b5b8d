"""A call as a JSON object, ``{"name": ..., "arguments": {...}}``, which several formats wrap in their own way."""

import json
import re
from collections.abc import Callable, Container, Sequence
from typing import Any, NoReturn

from nybble.text.grammar import COLON, COMMA, Rules, literal
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer
from nybble.text.tools import NAME, Tool

_ARGUMENTS = ('"arguments"', '"parameters"')
_IGNORED = ('"type"', '"id"')
_IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<]*')  # a "<" starts a tag, where a model forgot a brace


def read_call(scanner: Scanner, writer: Writer) -> Steps[bool]:
    """Reads an object that an opener has announced, with its keys in any order. Returns whether it was a call."""
    name, arguments = "", "{}"
    separator = yield from scanner.token("{")
    while separator in ("{", ","):
        key = yield from _key(scanner, '"name"', *_ARGUMENTS, *_IGNORED)
        if key in _ARGUMENTS and name and (yield from scanner.peek()) == "{":
            return (yield from _stream_call(scanner, writer, name))
        if key == '"name"':
            value = name = yield from _name(scanner)
        elif key in _ARGUMENTS:
            value = arguments = yield from _whole_arguments(scanner)
        else:
            value = key and (yield from _whole_value(scanner))
        separator = value and (yield from scanner.token(",", "}"))
    if not (separator and name):
        return False
    writer.start_call(name)
    writer.arguments(arguments)
    writer.end_call()
    scanner.release()
    return True


def read_unmarked_call(scanner: Scanner, writer: Writer, names: Container[str]) -> Steps[bool]:
    """Reads an object that may as well be an answer. A call has an offered name first, and then its arguments."""
    if not (yield from scanner.token("{")):
        return False
    key = yield from _key(scanner, '"type"', '"name"')
    if key == '"type"' and (yield from scanner.take('"function"')) and (yield from scanner.token(",")):
        key = yield from _key(scanner, '"name"')
    return bool(
        key == '"name"'
        and (name := (yield from _name(scanner))) in names
        and (yield from scanner.token(","))
        and (yield from _key(scanner, *_ARGUMENTS))
        and (yield from scanner.peek()) == "{"
        and (yield from _stream_call(scanner, writer, name))
    )


def stream_arguments(scanner: Scanner, writer: Writer) -> Steps[bool]:
    """Copies the object that comes next. Returns whether it is valid JSON."""
    pieces: list[str] = []

    def write(text: str) -> None:
        pieces.append(text)
        writer.arguments(text)

    yield from _value(scanner, write)
    return json_object("".join(pieces)) is not None


def _key(scanner: Scanner, *keys: str) -> Steps[str]:
    """Reads up to the value of one of the keys."""
    if not ((key := (yield from scanner.token(*keys))) and (yield from scanner.token(":"))):
        return ""
    yield from scanner.space()
    return key


def _name(scanner: Scanner) -> Steps[str]:
    name = (yield from scanner.take('"')) and (yield from scanner.whole_run(NAME))
    return name if name and (yield from scanner.take('"')) else ""


def _stream_call(scanner: Scanner, writer: Writer, name: str) -> Steps[bool]:
    """Reads from the start of the arguments to the end of the call. Returns false if the text ends within them."""
    writer.start_call(name)
    is_valid = yield from stream_arguments(scanner, writer)
    scanner.release()
    while (separator := (yield from scanner.token(",", "}"))) == ",":
        if not ((yield from _key(scanner, *_IGNORED)) and (yield from _whole_value(scanner))):
            break
        scanner.release()
    if separator == "}":
        scanner.release()
    elif not (is_valid or (yield from scanner.peek())):
        return False
    writer.end_call(valid=is_valid)
    return True


def call_rule(rules: Rules, tools: Sequence[Tool], key: str = "arguments", last: str = "") -> str:
    """Its terminals are those of any JSON, so that it can be an alternative to a schema. `last` ends the object."""
    head = f'"{{" {_quoted("name")} {COLON}'
    named = " | ".join(f"{_quoted(tool.name)} {after_name(rules, tool, key, last)}" for tool in tools)
    return rules.rule(f"{head} ({named})")


def after_name(rules: Rules, tool: Tool, key: str, last: str = "") -> str:
    return rules.rule(f'{COMMA} {_quoted(key)} {COLON} {rules.json(tool.parameters)} {last} "}}"')


def json_value(text: str) -> Any:
    """Raises ValueError for all that is not JSON, which includes NaN, or is nested too deeply to decode."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not JSON")

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError as error:
        raise ValueError(error) from None


def json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json_value(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _quoted(word: str) -> str:
    return literal(f'"{word}"')


def _whole_arguments(scanner: Scanner) -> Steps[str]:
    """An object, or "". Models also write null for none, and an object within a string."""
    if (yield from scanner.take("null")):
        return "{}"
    text = yield from _whole_value(scanner)
    if text.startswith('"'):
        inner = (json_object(f'{{"inner": {text}}}') or {}).get("inner", "")
        text = inner.encode(errors="backslashreplace").decode()  # half a surrogate pair stays an escape
    return "" if json_object(text) is None else text


def _whole_value(scanner: Scanner) -> Steps[str]:
    pieces: list[str] = []
    if (yield from scanner.peek()) in ('"', "{"):
        yield from _value(scanner, pieces.append)
    return "".join(pieces)


def _value(scanner: Scanner, write: Callable[[str], object]) -> Steps[None]:
    """Copies a string or an object. It only finds the end, and leaves it to the caller to check the rest."""
    depth = 0
    while (ahead := (yield from scanner.peek())) not in ("", "<"):
        if ahead == '"':
            yield from _string(scanner, write)
        elif ahead in "{}[]":
            depth += 1 if ahead in "{[" else -1
            write((yield from scanner.character()))
        else:
            write(scanner.run(_BETWEEN_STRINGS))
        if not depth:
            return


def _string(scanner: Scanner, write: Callable[[str], object]) -> Steps[None]:
    write((yield from scanner.character()))
    while (ahead := (yield from scanner.peek())) not in ("", '"'):
        if ahead == "\\":
            write((yield from scanner.character()) + (yield from scanner.character()))
        elif ahead < " ":  # models write line breaks as they are, which JSON forbids
            write(json.dumps((yield from scanner.character()))[1:-1])
        else:
            write(scanner.run(_IN_STRING))
    write((yield from scanner.character()))
