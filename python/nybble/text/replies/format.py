"""What a format of tool calls must know: how to read them, how to write them, and their grammar."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence

from nybble.text.grammar import Rules, literal
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer
from nybble.text.tools import Call, Tool

Quote = Callable[[object], str]
"""Gives a value as JSON that stays text within an assistant's content."""


class Format(ABC):
    signs: tuple[str, ...]
    """A chat template that has all of these uses this format."""
    openers: tuple[str, ...]

    @abstractmethod
    def read(self, scanner: Scanner, writer: Writer, tools: Mapping[str, Tool]) -> Steps[None]:
        """Reads from an opener on, and releases what belonged to calls. Whatever else it read becomes content."""

    def read_unmarked(self, scanner: Scanner, writer: Writer, tools: Mapping[str, Tool]) -> Steps[None]:
        """Like `read`, at the start of the answer, where a format may need no opener."""
        yield from ()

    def write(self, calls: Sequence[Call], quote: Quote) -> str | None:
        """Calls as the model writes them, if its templates may leave them out."""
        return None

    def introduce(self, functions: Sequence[Call], quote: Quote) -> str | None:
        """What a system message says of the tools, if the model's templates leave them out."""
        return None

    @abstractmethod
    def after_openers(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> Mapping[str, str]:
        """For each opener, the grammar from there to the end of the last call."""

    def calls(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        """The grammar of an answer that has only calls."""
        rests = self.after_openers(rules, tools, parallel)
        return " | ".join(f"{literal(opener)} {rest}" for opener, rest in rests.items())

    def prose(self, rules: Rules, names: Collection[str]) -> str:
        """A terminal for any text in which the parser would find no call."""
        return rules.text_without(*self.openers)

    def calls_after(self, prose: str, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        """The grammar of calls that follow the terminal `prose`, which may be empty."""
        rests = self.after_openers(rules, tools, parallel)
        return " | ".join(f"{rules.terminal(f'{prose} {literal(opener)}')} {rest}" for opener, rest in rests.items())
