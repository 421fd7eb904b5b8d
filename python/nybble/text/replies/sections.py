"""The calls of DeepSeek-V3 and of Kimi: markers around all of them and around each, which is a name and then JSON."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from nybble.text.grammar import Rules, literal
from nybble.text.replies.format import Format, Quote
from nybble.text.replies.json_calls import stream_arguments
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer
from nybble.text.tools import NAME, Call, Tool

_FENCE = "```"


def _deepseek(words: str) -> str:
    return f"<\uff5c{words.replace(' ', '▁')}\uff5c>"


class _Section(Format):
    open: str
    close: str
    open_call: str
    close_call: str
    tail = ""  # after the arguments

    def __init__(self) -> None:
        self.signs, self.openers = (self.open, self.open_call), (self.open,)

    @abstractmethod
    def _read_name(self, scanner: Scanner) -> Steps[str]:
        """Reads up to the arguments."""

    @abstractmethod
    def _name_rule(self, rules: Rules, name: str) -> str: ...

    def read(self, scanner: Scanner, writer: Writer, tools: Mapping[str, Tool]) -> Steps[None]:
        yield from scanner.take(self.open)
        while (yield from scanner.token(self.open_call)) and (name := (yield from self._read_name(scanner))):
            yield from scanner.space()
            if (yield from scanner.peek()) != "{":
                return
            writer.start_call(name)
            is_valid = yield from stream_arguments(scanner, writer)
            scanner.release()
            if not (is_valid or (yield from scanner.peek())):
                return
            writer.end_call(valid=is_valid)
            for marker in (_FENCE, self.close_call, self.close):
                if found := (yield from scanner.token(marker)):
                    scanner.release()
            if found:
                return

    def after_openers(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> Mapping[str, str]:
        named = " | ".join(f"{self._name_rule(rules, tool.name)} {rules.json(tool.parameters)}" for tool in tools)
        call = rules.rule(f"{literal(self.open_call)} ({named}) {literal(self.tail + self.close_call)}")
        further = rf'("\n"? {call})*' if parallel else ""
        return {self.open: f"{call} {further} {literal(self.close)}"}


class DeepSeek(_Section):
    """Since V3.1, a call is ``NAME<tool sep>{...}``. Its templates leave it to the system message to list the tools."""

    open, close = _deepseek("tool calls begin"), _deepseek("tool calls end")
    open_call, close_call, separator = _deepseek("tool call begin"), _deepseek("tool call end"), _deepseek("tool sep")
    between = ""

    def write(self, calls: Sequence[Call], quote: Quote) -> str:
        return self._joined([(quote(call["name"])[1:-1], quote(call["arguments"])) for call in calls])

    def introduce(self, functions: Sequence[Call], quote: Quote) -> str:
        entries = (
            f"### {each['name']}\nDescription: {quote(each['description'])}\n\nParameters: {quote(each['parameters'])}"
            for each in functions
        )
        form = self._joined([("NAME", "ARGUMENTS")])
        usage = f"Call a tool in exactly this form, where ARGUMENTS is a JSON object that follows its schema:\n{form}"
        return "\n\n".join(["## Tools", *entries, usage])

    def _joined(self, calls: list[tuple[str, str]]) -> str:
        each = (f"{self.open_call}{self._head(name)}{text}{self.tail}{self.close_call}" for name, text in calls)
        return f"{self.open}{self.between.join(each)}{self.close}"

    def _head(self, name: str) -> str:
        return name + self.separator

    def _name_rule(self, rules: Rules, name: str) -> str:
        return literal(self._head(name))

    def _read_name(self, scanner: Scanner) -> Steps[str]:
        """In either form."""
        name = yield from scanner.whole_run(NAME)
        if not (yield from scanner.take(self.separator)):
            return ""
        if name == "function" and (own := (yield from scanner.whole_run(NAME))):
            yield from scanner.token(f"{_FENCE}json")
            return own
        return name


class FencedDeepSeek(DeepSeek):
    """In V3 and R1, it is ``function<tool sep>NAME``, and then a fenced block of JSON."""

    tail, between = f"\n{_FENCE}", "\n"

    def __init__(self) -> None:
        super().__init__()
        self.signs += (f"{_FENCE}json",)

    def _head(self, name: str) -> str:
        return f"function{self.separator}{name}\n{_FENCE}json\n"


class Kimi(_Section):
    """A call starts with its id, ``functions.NAME:NUMBER``. The server gives each an id of its own."""

    open, close = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    open_call, close_call, separator = "<|tool_call_begin|>", "<|tool_call_end|>", "<|tool_call_argument_begin|>"

    def _name_rule(self, rules: Rules, name: str) -> str:
        return rules.terminal(f"{literal(f'functions.{name}:')} /[0-9]{{1,6}}/ {literal(self.separator)}")

    def _read_name(self, scanner: Scanner) -> Steps[str]:
        yield from scanner.space()
        whole = (yield from scanner.whole_run(NAME)).removeprefix("functions.")
        name, _, number = whole.rpartition(":")
        return (name if number.isdigit() else whole) if (yield from scanner.token(self.separator)) else ""
