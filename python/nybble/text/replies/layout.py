"""How a whole reply is put together from reasoning, content and calls."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nybble.text.grammar import Rules
from nybble.text.replies.parser import Parser
from nybble.text.tools import Tool


class Answers(NamedTuple):
    """What a grammar allows after the reasoning."""

    prose: bool
    json: str | None  # a rule
    calls: Sequence[Tool]
    parallel: bool
    offered: Mapping[str, Tool]  # the tools that the parser knows


class Layout(ABC):
    """In each method, `turn` is what the prompt already has of the model's turn."""

    has_calls: bool
    end_of_reasoning: str
    """What is added to reasoning that is cut short, so that the model answers."""

    @abstractmethod
    def parser(self, turn: str, tools: Mapping[str, Tool], json_answer: bool) -> Parser: ...

    @abstractmethod
    def rule(self, rules: Rules, turn: str, answers: Answers) -> str:
        """The grammar of the rest of the turn."""

    @abstractmethod
    def starts_reasoning(self, turn: str) -> bool:
        """Whether the reply starts with reasoning, whatever it is asked."""

    def needs_grammar(self, turn: str) -> bool:
        """Whether even a reply that the request leaves free must follow `rule`."""
        return False
