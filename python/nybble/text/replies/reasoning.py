"""Reasoning between ``<think>`` and ``</think>``, which can only be the first part of a reply."""

import re
from enum import Enum, auto

from nybble.text.grammar import TEXT, Rules, literal
from nybble.text.replies.events import Content, Reasoning
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer

OPEN, CLOSE = "<think>", "</think>"

_OPENING = re.compile(rf"^[ \t]*{OPEN}|{OPEN}\s*\Z", re.MULTILINE)  # and no mention within a sentence


class Thinking(Enum):
    """Where a prompt leaves the model."""

    OFF = auto()
    POSSIBLE = auto()
    OPEN = auto()


def after(turn: str) -> Thinking:
    """For a model that can think, from what the prompt has of its turn."""
    if CLOSE in turn:
        return Thinking.OFF
    return Thinking.OPEN if _OPENING.search(turn) else Thinking.POSSIBLE


def opens(scanner: Scanner, writer: Writer, thinking: Thinking) -> Steps[bool]:
    """Whether the reply starts with reasoning. Some models open it again though the prompt has."""
    if thinking is Thinking.OFF:
        return False
    if thinking is Thinking.OPEN:
        writer.begin(Reasoning)
    writer.prose((yield from scanner.space()))
    if tag := (yield from scanner.take(OPEN)):
        writer.begin(Reasoning)
    return bool(tag) or thinking is Thinking.OPEN


def read(scanner: Scanner, writer: Writer, openers: tuple[str, ...]) -> Steps[str]:
    """Reads to the end of the reasoning.

    Models draft calls while they think, but some also make a call and forget to close the reasoning. Only the end
    tells which, so the text from the first of the `openers` is held. It is returned if the reasoning never closed.
    """
    held: list[str] = []
    yield from scanner.until((CLOSE, *openers), writer.prose)
    if not (yield from scanner.until((CLOSE,), held.append)):
        return "".join(held)
    writer.prose("".join(held))
    yield from scanner.take(CLOSE)
    writer.begin(Content)
    return ""


def rule(rules: Rules, thinking: Thinking) -> str:
    """What may come before the answer."""
    if thinking is Thinking.OFF:
        return ""
    rest = rules.terminal(f"{rules.text_without(CLOSE)} {literal(CLOSE)}") + r" /\n{1,2}/?"
    return rest if thinking is Thinking.OPEN else f"({literal(OPEN)} {rest})?"


def not_opening() -> str:
    """Any text that `opens` would not take for reasoning."""
    return rf"~(/[ \t\r\n]*/ {literal(OPEN)} {TEXT})"
