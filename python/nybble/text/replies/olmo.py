"""The calls of OLMo 3, one on each line: ``<function_calls>NAME(KEY=VALUE, ...)</function_calls>``.

Its template writes values as JSON, and the model also as Python does.
"""

from collections.abc import Mapping, Sequence

from nybble.text.grammar import COMMA, Rules, literal
from nybble.text.replies.format import Format, Quote
from nybble.text.replies.literals import PLAIN_KEY, members_rule, read_arguments, spelled
from nybble.text.replies.parameters import KEY, Parameter, listed_keys
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer
from nybble.text.tools import NAME, Call, Tool

_OPEN, _CLOSE = "<function_calls>", "</function_calls>"


class Olmo(Format):
    signs = (_OPEN, "<functions>")
    openers = (_OPEN,)

    def read(self, scanner: Scanner, writer: Writer, tools: Mapping[str, Tool]) -> Steps[None]:
        yield from scanner.take(_OPEN)
        yield from scanner.space()
        while (name := (yield from scanner.whole_run(NAME))) and (yield from scanner.take("(")):
            writer.start_call(name)
            yield from read_arguments(scanner, writer, ")", _CLOSE)
            yield from scanner.token(",")
            if (yield from scanner.token(_CLOSE)):
                scanner.release()
                return

    def write(self, calls: Sequence[Call], quote: Quote) -> str:
        def written(call: Call) -> str:
            pairs = (f"{k if PLAIN_KEY.fullmatch(k) else quote(k)}={quote(v)}" for k, v in call["arguments"].items())
            name = call["name"]
            return f"{name if NAME.fullmatch(name) else quote(name)}({', '.join(pairs)})"

        return _OPEN + "\n".join(map(written, calls)) + _CLOSE

    def after_openers(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> Mapping[str, str]:
        call = rules.rule(
            " | ".join(f'{literal(f"{tool.name}(")} {_arguments_rule(rules, tool)} ")"' for tool in tools)
        )
        more = rf'("\n" {call})*' if parallel else ""
        return {_OPEN: f"{call} {more} {literal(_CLOSE)}"}


def _arguments_rule(rules: Rules, tool: Tool) -> str:
    """The declared parameters in their order, or else any."""
    if (keys := listed_keys(tool, KEY)) is None:
        pair = f"/{PLAIN_KEY.pattern}=/ {rules.json({})}"
        return f"({pair} ({COMMA} {pair})*)?"
    pairs = [(f"{literal(f'{spelled(k)}=')} {rules.json(Parameter(tool, k).schema())}", keys[k]) for k in keys]
    return members_rule(rules, pairs, COMMA)
