"""Turning tokens into text while they arrive, holding back whatever later tokens could still change."""

import codecs
from collections.abc import Sequence

from nybble.text import Text


class Detokenizer:
    """Gives whole characters only. It holds back at most three bytes, and a broken character becomes one U+FFFD.

    A token's text can depend on the one before (SentencePiece drops a leading space), so each is decoded after that
    one, whose own text is then cut off.
    """

    def __init__(self, text: Text | None, prompt: Sequence[int]) -> None:
        self._text, self._known = text, text.whole_tokens if text else {}
        self._previous = next((token for token in reversed(prompt) if text and text.spelling(token)), None)
        self._held = b""

    def push(self, token: int) -> str:
        if not self._held and (piece := self._known.get(token)):
            self._previous = token
            return piece
        if self._text is None or self._text.spelling(token) is None:
            return ""
        data = self._held + self._text.token_bytes(token, [] if self._previous is None else [self._previous])
        piece, length = codecs.utf_8_decode(data, "replace")
        self._previous, self._held = token, data[length:]
        return piece

    def rest(self) -> str:
        """What is left of an unfinished character, once no more tokens will come."""
        held, self._held = self._held, b""
        return held.decode(errors="replace")


class StopFinder:
    """Gives the text before the first stop string, and never a part of one."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def push(self, piece: str, *, last: bool = False) -> str:
        text = self._held + piece
        if starts := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            start, self.found = min(starts)
            return text[:start]
        unsure = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        safe = len(text) if last else next(unsure, len(text))
        self._held = text[safe:]
        return text[:safe]
