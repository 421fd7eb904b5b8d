"""Mistral's calls: ``[TOOL_CALLS]NAME[ARGS]{...}`` for each, or in older models ``[TOOL_CALLS]`` and a JSON list."""

from collections.abc import Mapping, Sequence

from nybble.text.grammar import COLON, COMMA, Rules, literal
from nybble.text.replies.format import Format
from nybble.text.replies.json_calls import call_rule, stream_arguments
from nybble.text.replies.json_list import list_rule, read_list
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer
from nybble.text.tools import NAME, Tool

_OPEN, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID = "[A-Za-z0-9]{9}"  # which the model makes up. The server gives each call an id of its own


class Mistral(Format):
    signs: tuple[str, ...] = (_OPEN, _ARGS)
    openers = (_OPEN,)

    def read(self, scanner: Scanner, writer: Writer, tools: Mapping[str, Tool]) -> Steps[None]:
        yield from scanner.take(_OPEN)
        yield from scanner.space()
        if not (name := (yield from scanner.whole_run(NAME))):
            yield from read_list(scanner, writer)
            return
        if (yield from scanner.take(_CALL_ID)):
            yield from scanner.whole_run(NAME)
        marked = yield from scanner.take(_ARGS)
        yield from scanner.space()
        if (marked or name in tools) and (yield from scanner.peek()) == "{":
            writer.start_call(name)
            is_valid = yield from stream_arguments(scanner, writer)
            scanner.release()
            if is_valid or (yield from scanner.peek()):
                writer.end_call(valid=is_valid)

    def after_openers(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> Mapping[str, str]:
        args = rules.terminal(f"({literal(_CALL_ID)} /{_ID}/)? {literal(_ARGS)}")
        call = rules.rule(" | ".join(f"{literal(tool.name)} {args} {rules.json(tool.parameters)}" for tool in tools))
        return {_OPEN: f"{call} ({literal(_OPEN)} {call})*" if parallel else call}


class MistralList(Mistral):
    signs = (_OPEN,)

    def after_openers(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> Mapping[str, str]:
        call = call_rule(rules, tools, last=rf'({COMMA} "\"id\"" {COLON} /"{_ID}"/)?')
        return {_OPEN: f'" "? {list_rule(rules, call, parallel)}'}
