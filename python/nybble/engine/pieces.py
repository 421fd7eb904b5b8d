"""Turning tokens into text while they arrive, holding back whatever later tokens could still change."""

from collections.abc import Callable

_BROKEN = "\ufffd"  # what the bytes of an unfinished character decode to


class Detokenizer:
    """Gives whole characters only.

    A token's text can depend on the one before (SentencePiece drops a leading space), so new tokens are decoded after
    some whose text is known, which is then cut off.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int]) -> None:
        self._decode = decode
        tails = (prompt[-length:] for length in range(1, 9))
        self._known = next((tail for tail in tails if (text := decode(tail)) and _BROKEN not in text), [])
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith(_BROKEN):
            return ""
        self._known, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        """The text that is being held back."""
        return self._decode(self._known + self._pending)[len(self._decode(self._known)) :]


class StopFinder:
    """Gives the text before the first stop string, and never a part of one."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def push(self, piece: str, *, last: bool = False) -> str:
        text = self._held + piece
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.found = True
            return text[: min(starts)]
        unsure = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        safe = len(text) if last else next(unsure, len(text))
        self._held = text[safe:]
        return text[:safe]
