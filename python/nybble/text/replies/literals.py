"""Arguments in a notation close to JSON, which become JSON as they stream: Python's, Gemma 4's, or a mixture."""

import re
from collections.abc import Callable, Sequence

from nybble.text.grammar import Rules, literal
from nybble.text.replies.json_calls import json_object
from nybble.text.replies.parameters import PYTHON_WORDS
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer

GEMMA_QUOTE = '<|"|>'
PLAIN_KEY = re.compile(r"[A-Za-z0-9_.$@-]+")  # what a grammar has the model write without quotes

_BARE_KEY = re.compile(r"""[^:=,{}()\[\]<"'\n]*""")
_QUOTES = (GEMMA_QUOTE, '"', "'")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_WORD = re.compile(r"[\w.+-]*")
_IN_STRING = re.compile(r"""[^"'\\]*""")
_ESCAPES = {"'": "'", "x": r"\u00", "\n": ""}  # Python's, as JSON has them
_KEPT_ESCAPES = frozenset('"\\/bfnrtu' + "01234567avNU")  # JSON lacks the second group, which so breaks the call

_Write = Callable[[str], object]


def read_arguments(scanner: Scanner, writer: Writer, closer: str, end_of_calls: str) -> Steps[None]:
    """Reads from after a call's opening bracket to its `closer`, and ends the call.

    After a mistake, all up to `end_of_calls` belongs to the call, which is broken.
    """
    pieces: list[str] = []

    def write(text: str) -> None:
        pieces.append(text)
        writer.arguments(text)

    if (yield from _object(scanner, write, closer)):
        writer.end_call(valid=json_object("".join(pieces)) is not None)
    elif (yield from scanner.until((end_of_calls,), writer.arguments)):
        writer.end_call(valid=False)
    scanner.release()


def spelled(key: str) -> str:
    return key if PLAIN_KEY.fullmatch(key) else literal(key)


def members_rule(rules: Rules, members: Sequence[tuple[str, bool]], separator: str) -> str:
    """Each member is a grammar and whether it is required. They keep their order, with `separator` between any two."""
    first, rest = '""', ""
    for member, required in reversed(members):
        own = rules.rule(f"{member} {rest}")
        first = own if required else rules.rule(f"{own} | {first}")
        rest = rules.rule(f"({separator} {member}){'' if required else '?'} {rest}")
    return first


def _object(scanner: Scanner, write: _Write, closer: str) -> Steps[bool]:
    """It keeps its own stack, since a reply may nest deeper than Python's allows."""
    stack, is_first = [(closer, True)], True
    write("{")
    while stack:
        closer, has_keys = stack[-1]
        comma = "" if is_first else (yield from scanner.token(","))
        if (yield from scanner.token(closer)):
            write("}" if has_keys else "]")
            stack.pop()
            is_first = False
            continue
        if not (is_first or comma):
            return False
        write("" if is_first else ", ")
        if has_keys and not (yield from _key(scanner, write)):
            return False
        if opener := (yield from scanner.token(*_CLOSERS)):
            write("{" if opener == "{" else "[")
            stack.append((_CLOSERS[opener], opener == "{"))
        elif not (yield from _scalar(scanner, write)):
            return False
        is_first = bool(opener)
    return True


def _key(scanner: Scanner, write: _Write) -> Steps[bool]:
    if quote := (yield from scanner.take(*_QUOTES)):
        yield from _string(scanner, write, quote)
    elif key := (yield from scanner.whole_run(_BARE_KEY)).strip():
        write(literal(key))
    else:
        return False
    if assigns := bool((yield from scanner.token(":", "="))):
        write(": ")
    return assigns


def _scalar(scanner: Scanner, write: _Write) -> Steps[bool]:
    if quote := (yield from scanner.take(*_QUOTES)):
        return (yield from _string(scanner, write, quote))
    word = yield from scanner.whole_run(_WORD)
    write(PYTHON_WORDS.get(word, word))
    return bool(word)


def _string(scanner: Scanner, write: _Write, quote: str) -> Steps[bool]:
    """Reads from after the opening quote. Between Gemma's, nothing is escaped."""

    def write_raw(text: str) -> None:
        write(literal(text)[1:-1])

    write('"')
    if quote == GEMMA_QUOTE:
        yield from scanner.until((quote,), write_raw)
    while quote != GEMMA_QUOTE and (ahead := (yield from scanner.peek())) not in ("", quote):
        if ahead == "\\":
            yield from scanner.character()
            escaped = yield from scanner.character()
            write(f"\\{escaped}" if escaped in _KEPT_ESCAPES else _ESCAPES.get(escaped, literal(f"\\{escaped}")[1:-1]))
        else:
            write_raw(scanner.run(_IN_STRING) or (yield from scanner.character()))
    if is_closed := bool((yield from scanner.take(quote))):
        write('"')
    return is_closed
