"""The parts of a reply. No event's text is empty."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """Calls are numbered from 0. All of a call's arguments follow, before any other event."""

    index: int
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """A call's fragments join to a JSON object, unless its index ends up in `Parser.broken`."""

    index: int
    text: str


Event = Reasoning | Content | CallStart | CallArguments
