"""Collects a reply's events, and leaves out the whitespace that only sets its parts apart."""

from dataclasses import replace
from itertools import groupby

from nybble.text.replies.events import CallArguments, CallStart, Content, Event, Reasoning


class Writer:
    def __init__(self) -> None:
        self.calls = 0
        self.in_call = False
        self.broken: set[int] = set()
        self._events: list[Event] = []
        self.kind: type[Reasoning | Content] = Content
        self._space: list[str] = []  # held until it is known what follows
        self._begun = False  # whether there is any text of this kind
        self._after_markup = False

    def drain(self) -> list[Event]:
        """The events since the last time, with neighbours of one kind joined."""
        events: list[Event] = []
        for _, group in groupby(self._events, type):
            alike = list(group)
            if len(alike) > 1 and not isinstance(alike[0], CallStart):
                alike = [replace(alike[0], text="".join(e.text for e in alike if not isinstance(e, CallStart)))]
            events += alike
        self._events = []
        return events

    def begin(self, kind: type[Reasoning | Content]) -> None:
        """What `prose` writes from now on."""
        self.kind, self._begun = kind, False
        self._markup()

    def begin_paragraph(self, kind: type[Reasoning | Content]) -> None:
        """Like `begin`, but an empty line sets it apart from text of its kind just before."""
        if kind is self.kind and self._begun:
            self._space, self._after_markup = ["\n\n"], True
        else:
            self.begin(kind)

    def prose(self, text: str) -> None:
        words = text.rstrip()
        if words:
            whole = "".join([*self._space, words])
            self._events.append(self.kind(whole.lstrip("\n") if self._after_markup and not self._begun else whole))
            self._space, self._begun, self._after_markup = [], True, False
        self._space.append(text[len(words) :])

    def start_call(self, name: str) -> None:
        self._events.append(CallStart(self.calls, name))
        self.broken.add(self.calls)
        self.calls += 1
        self.in_call = True
        self._markup()

    def arguments(self, text: str) -> None:
        if text:
            self._events.append(CallArguments(self.calls - 1, text))

    def end_call(self, *, valid: bool = True) -> None:
        self.in_call = False
        if valid:
            self.broken.remove(self.calls - 1)

    def finish(self) -> None:
        if not self._after_markup and (space := "".join(self._space)):
            self._events.append(self.kind(space))

    def _markup(self) -> None:
        self._space, self._after_markup = [], True
