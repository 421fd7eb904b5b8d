"""Reads text that has not all arrived.

Parsers are generators that yield when they need more, so they read like parsers of whole texts, and how the text was
split cannot matter. They never go back, which keeps their time linear.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

_T = TypeVar("_T")
Steps = Generator[None, None, _T]

_SPACE = re.compile(r"[ \t\r\n]*")


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self._text, self._at = "", 0
        self._read: list[str] = []

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def release(self) -> str:
        """All that was read since the last release."""
        text = "".join(self._read)
        self._read.clear()
        return text

    def peek(self) -> Steps[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def character(self) -> Steps[str]:
        return self._advance(len((yield from self.peek())))

    def ahead(self, *words: str) -> Steps[str]:
        """The word that comes next, or "" if none does. No word may be the start of another."""
        while True:
            ahead = [(word, self._text[self._at : self._at + len(word)]) for word in words]
            if found := next((word for word, text in ahead if word == text), ""):
                return found
            if self.ended or not any(word.startswith(text) for word, text in ahead):
                return ""
            yield

    def take(self, *words: str) -> Steps[str]:
        """Reads the word that is `ahead`."""
        return self._advance(len((yield from self.ahead(*words))))

    def run(self, characters: re.Pattern[str]) -> str:
        """Reads what has arrived of a run, which is a pattern such as ``[a-z]*``."""
        match = characters.match(self._text, self._at)
        return self._advance(len(match[0]) if match else 0)

    def whole_run(self, characters: re.Pattern[str]) -> Steps[str]:
        pieces = []
        while (yield from self.peek()) and (piece := self.run(characters)):
            pieces.append(piece)
        return "".join(pieces)

    def space(self) -> Steps[str]:
        return self.whole_run(_SPACE)

    def token(self, *words: str) -> Steps[str]:
        """Like `take`, after any whitespace."""
        yield from self.space()
        return (yield from self.take(*words))

    def until(self, words: tuple[str, ...], write: Callable[[str], object]) -> Steps[str]:
        """Writes the text up to the first of the words, which it returns and leaves unread, or else up to the end."""
        pattern = _word_or_start(words)
        while True:
            match = pattern.search(self._text, self._at)
            found = match[0] if match and match[0] in words else ""
            end = match.start() if match and (found or not self.ended) else len(self._text)
            if end > self._at:
                write(self._advance(end - self._at))
            if found or self.ended:
                return found
            yield

    def _advance(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += count
        self._read.append(text)
        return text


@cache
def _word_or_start(words: tuple[str, ...]) -> re.Pattern[str]:
    """Matches a word, or the start of one where the text ends."""
    starts = [re.escape(word[:length]) + r"\Z" for word in words for length in range(1, len(word))]
    return re.compile("|".join([*map(re.escape, words), *starts]) or "(?!)")
