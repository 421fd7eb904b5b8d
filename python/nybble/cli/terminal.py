"""Printing text that a model or a file supplied, so that a terminal shows it and does not obey it."""

import re
import sys

# The C0 and C1 controls but tab and the line's end, and the two marks that make a line read backwards.
_CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202d\u202e]|\r(?!\n)")


def write(text: str, end: str = "\n") -> None:
    """To stdout. A pipe or a file gets the text unchanged."""
    print(_escaped(text) if sys.stdout.isatty() else text, end=end, flush=True)


def note(message: str, end: str = "\n") -> None:
    """To stderr, and always escaped, since a log is read on a terminal later."""
    if sys.stderr:  # if it is closed, print would use stdout
        print(_escaped(message), end=end, file=sys.stderr, flush=True)


def _escaped(text: str) -> str:
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
