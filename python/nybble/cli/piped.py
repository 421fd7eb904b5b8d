"""Text from a stdin that is a pipe or a file."""

import io
import os
import select
import stat
import sys
from collections.abc import Iterator

from nybble.cli.terminal import note

_MOST_CHARACTERS = 8_000_000  # about two million tokens, which is beyond any model's context
_PATIENCE_SECONDS = 3


def text() -> str:
    """All of it. A terminal, /dev/null and a closed stdin have none, and are not read."""
    try:
        if sys.stdin is None or stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode):
            return ""
    except io.UnsupportedOperation:  # a program that calls us has replaced it
        return ""
    if not select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0]:
        note("Waiting for piped text; if there is none, run with < /dev/null")
    _use_utf8()
    return _checked(sys.stdin.read(_MOST_CHARACTERS + 1))


def lines() -> Iterator[str]:
    _use_utf8()
    while line := sys.stdin.readline(_MOST_CHARACTERS + 1):
        yield _checked(line)


def _use_utf8() -> None:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)


def _checked(piped: str) -> str:
    if len(piped) > _MOST_CHARACTERS:
        raise ValueError(f"the piped text has more than {_MOST_CHARACTERS:,} characters, which no model can read")
    try:
        piped.encode()
    except UnicodeEncodeError as error:
        byte = ord(piped[error.start]) & 0xFF
        raise ValueError(f"the piped text is not UTF-8 (it has the byte {byte:#x}); save it as UTF-8") from None
    if "\0" in piped:
        raise ValueError("the piped text has NUL characters, as UTF-16 does; save it as UTF-8")
    return piped
