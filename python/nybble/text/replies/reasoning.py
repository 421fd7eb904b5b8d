"""Reasoning between two tags, such as ``<think>`` and ``</think>``, which can only be the first part of a reply."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from nybble.text.grammar import TEXT, Rules, literal
from nybble.text.replies.events import Content, Reasoning
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer

_BREAK = r"/\n{1,2}/?"


class Thinking(Enum):
    """Where a prompt leaves the model."""

    OFF = auto()
    POSSIBLE = auto()
    OPEN = auto()
    JUST_CLOSED = auto()  # so the line break that sets the answer apart is yet to come


@dataclass(frozen=True)
class Tags:
    open: str
    close: str
    ending: str
    """What ends the reasoning when it is cut short."""
    leading_breaks: bool = False
    """Whether a line break starts each part of a turn, so that the model writes it, and not the prompt."""

    def after(self, turn: str) -> Thinking:
        """From what the prompt has of the model's turn."""
        if self.close in turn:
            return Thinking.JUST_CLOSED if self.leading_breaks and turn.endswith(self.close) else Thinking.OFF
        tag = re.escape(self.open)
        is_open = re.search(rf"^[ \t]*{tag}|{tag}\s*\Z", turn, re.MULTILINE)  # and no mention within a sentence
        return Thinking.OPEN if is_open else Thinking.POSSIBLE

    def opens(self, scanner: Scanner, writer: Writer, thinking: Thinking) -> Steps[bool]:
        """Whether the reply starts with reasoning. Some models open it again though the prompt has."""
        if thinking is Thinking.JUST_CLOSED:
            writer.begin(Content)
        if thinking in (Thinking.OFF, Thinking.JUST_CLOSED):
            return False
        if thinking is Thinking.OPEN:
            writer.begin(Reasoning)
        writer.prose((yield from scanner.space()))
        if tag := (yield from scanner.take(self.open)):
            writer.begin(Reasoning)
        return bool(tag) or thinking is Thinking.OPEN

    def read(self, scanner: Scanner, writer: Writer, openers: tuple[str, ...]) -> Steps[str]:
        """Reads to the end of the reasoning.

        Models draft calls while they think, but some also make a call and forget to close the reasoning. Only the end
        tells which, so the text from the first of the `openers` is held. It is returned if the reasoning never closed.
        """
        held: list[str] = []
        yield from scanner.until((self.close, *openers), writer.prose)
        if not (yield from scanner.until((self.close,), held.append)):
            return "".join(held)
        writer.prose("".join(held))
        yield from scanner.take(self.close)
        writer.begin(Content)
        return ""

    def rule(self, rules: Rules, thinking: Thinking) -> str:
        """What may come before the answer."""
        if thinking in (Thinking.OFF, Thinking.JUST_CLOSED):
            return "" if thinking is Thinking.OFF else _BREAK
        rest = f"{rules.terminal(f'{rules.text_without(self.close)} {literal(self.close)}')} {_BREAK}"
        opening = rules.terminal(rf'"\n"? {literal(self.open)}') if self.leading_breaks else literal(self.open)
        return rest if thinking is Thinking.OPEN else f"({opening} {rest})?"

    def not_opening(self) -> str:
        """Any text that `opens` would not take for reasoning."""
        return rf"~(/[ \t\r\n]*/ {literal(self.open)} {TEXT})"


THINK = Tags("<think>", "</think>", "\n</think>\n\n")
_GLM = Tags("<think>", "</think>", "</think>", leading_breaks=True)
_DEEPSEEK_V4 = Tags("<think>", "</think>", "</think>")
_MISTRAL = Tags("[THINK]", "[/THINK]", "[/THINK]")
_GEMMA = Tags("<|channel>thought", "<channel|>", "\n<channel|>")


def find_tags(templates: str) -> Tags | None:
    """Those that the chat templates mention. OLMo 3's only opens the reasoning."""
    known = (_GLM if "[gMASK]" in templates else _DEEPSEEK_V4 if "DSML" in templates else THINK, _MISTRAL, _GEMMA)
    return next((tags for tags in known if tags.open in templates or tags.close in templates), None)
