"""The replies of gpt-oss, which are a row of messages. A header names each one's channel, and a call's recipient::

<|channel|>analysis<|message|>REASONING<|end|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}

An answer is on the channel ``final``. The prompt has the first ``<|start|>assistant``, and a stop token ends a call.
"""

import re
from collections.abc import Mapping

from nybble.text.grammar import Rules, literal
from nybble.text.replies.events import CallArguments, CallStart, Content, Reasoning
from nybble.text.replies.json_calls import json_object, stream_arguments
from nybble.text.replies.layout import Answers, Layout
from nybble.text.replies.parser import Parser
from nybble.text.replies.scanner import Steps
from nybble.text.template import Message
from nybble.text.tools import NAME, Tool
from nybble.text.turns import HARMONY

_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END = HARMONY
_NEXT = f"{_START}assistant"
_TO, _FUNCTIONS = "to=", "functions."
_OPEN_MESSAGE = re.compile(r"assistant<\|channel\|>(\w+)<\|message\|>")


class Harmony(Layout):
    has_calls = True
    end_of_reasoning = f"{_END}{_NEXT}{_CHANNEL}"

    def parser(self, turn: str, tools: Mapping[str, Tool], json_answer: bool) -> Parser:
        return _HarmonyParser(_open_channel(turn), bool(tools), json_answer)

    def rule(self, rules: Rules, turn: str, answers: Answers) -> str:
        text, channel = rules.text_without(*HARMONY), literal(_CHANNEL)
        body = rules.terminal(f"{text} {literal(_END)}")
        typed = rules.terminal(f'(" "? {literal(f"{_CONSTRAIN}json")} | " json")? {literal(_MESSAGE)}')
        answer = text if answers.prose else answers.json
        if (open_channel := _open_channel(turn)) == "final":  # which no call can follow
            if answer is None:
                raise ValueError("the last message is to be continued, but this model cannot add a call to an answer")
            return answer

        def calls(after_name: str) -> str:
            each = (f"{literal(t.name)} {after_name} {typed} {rules.json(t.parameters)}" for t in answers.calls)
            return f"{literal(f' {_TO}{_FUNCTIONS}')} {rules.rule(' | '.join(each))}"

        choices = [f'"final" {typed} {answer}'] if answer else []
        early = ""  # a recipient may also come before its channel
        if answers.calls:
            late, early = '"commentary" ' + calls(""), " | " + calls(f'{channel} "commentary"')
            choices.append(late)
            if answers.prose:
                choices.append(f'"commentary" {typed} {body} {literal(_NEXT)} ({channel} {late}{early})')
        after_channel = rules.rule(" | ".join(choices))
        if self.needs_grammar(turn):
            return after_channel
        thoughts = f"{body} {literal(_NEXT)}"
        opening = thoughts if open_channel else f'({channel} "analysis" {literal(_MESSAGE)} {thoughts})?'
        return f"{opening} ({channel} {after_channel}{early})"

    def starts_reasoning(self, turn: str) -> bool:
        return _open_channel(turn) in ("", "analysis")

    def needs_grammar(self, turn: str) -> bool:
        """After `end_of_reasoning`, the model could choose to reason again."""
        return turn == f"assistant{_CHANNEL}"


def unpacked(message: Message) -> Message:
    """Moves the parts of a reply that is fed back as the model wrote it into the fields that the template takes."""
    content = message.get("content")
    if not (message["role"] == "assistant" and isinstance(content, str) and content.startswith((_CHANNEL, f" {_TO}"))):
        return message
    parser = _HarmonyParser("", has_tools=True, json_answer=False)
    texts: dict[type, list[str]] = {Reasoning: [], Content: []}
    calls: list[list[str]] = []
    for event in (*parser.push(content), *parser.finish(truncated=True)):
        if isinstance(event, CallStart):
            calls.append([event.name])
        else:
            (calls[-1] if isinstance(event, CallArguments) else texts[type(event)]).append(event.text)
    thoughts, answer = "".join(texts[Reasoning]), "".join(texts[Content])
    if not calls:
        return message | {"content": answer} | ({"thinking": thoughts} if thoughts else {})
    functions = [{"name": name, "arguments": json_object("".join(pieces)) or {}} for name, *pieces in calls]
    thoughts = "\n\n".join(filter(None, [thoughts, answer]))
    return message | {"content": "", "thinking": thoughts, "tool_calls": [{"function": f} for f in functions]}


def _open_channel(turn: str) -> str:
    """That of a message which the reply continues. A prompt that is no chat counts as an answer."""
    if turn and not turn.startswith("assistant") and _MESSAGE not in turn:
        return "final"
    match = _OPEN_MESSAGE.match(turn)
    return match[1] if match and not turn.endswith(_END) else ""


class _HarmonyParser(Parser):
    def __init__(self, open_channel: str, has_tools: bool, json_answer: bool) -> None:
        self._open_channel, self._has_tools, self._json_answer = open_channel, has_tools, json_answer
        super().__init__(_END)

    def _reply(self) -> Steps[None]:
        scanner, writer = self._scanner, self._writer
        if self._open_channel:
            if self._open_channel == "analysis":
                writer.begin(Reasoning)
            yield from self._text(self._open_channel)
        while (yield from scanner.peek()):
            scanner.release()
            self._in_markup = True
            channel, recipient = yield from self._header()
            self._in_markup = False
            if channel is None:  # so it is content, as from a model that has lost its way
                if writer.kind is Reasoning:
                    writer.begin(Content)
                writer.prose(scanner.release())
                yield from scanner.until((_NEXT,), writer.prose)
            elif recipient and self._has_tools:
                yield from self._call(recipient.removeprefix(_FUNCTIONS) or recipient)
            else:
                writer.begin_paragraph(Reasoning if channel == "analysis" else Content)
                yield from self._text(channel)

    def _header(self) -> Steps[tuple[str | None, str]]:
        """The channel and the recipient. The channel is None if this was no header after all."""
        scanner, channel, recipient = self._scanner, "", ""
        yield from scanner.take(_NEXT)
        while (word := (yield from scanner.token(_TO, _CHANNEL, _CONSTRAIN, _MESSAGE))) != _MESSAGE:
            is_type = not word and bool(channel or recipient)  # "json" may stand without its marker
            if not (name := (word or is_type) and (yield from scanner.whole_run(NAME))):
                return None, ""
            if word == _TO:
                recipient = name
            elif word == _CHANNEL:
                channel = name
            elif is_type and not (yield from scanner.ahead(_MESSAGE, f" {_TO}", _CHANNEL)):
                return None, ""
        return channel, recipient

    def _text(self, channel: str) -> Steps[None]:
        self.is_reasoning = channel == "analysis"
        ends = () if self._json_answer and channel == "final" else (_END,)
        yield from self._scanner.until(ends, self._writer.prose)
        self.is_reasoning = False
        yield from self._scanner.take(_END)

    def _call(self, name: str) -> Steps[None]:
        scanner, writer = self._scanner, self._writer
        writer.start_call(name)
        yield from scanner.space()
        is_valid = (yield from scanner.peek()) == "{" and (yield from stream_arguments(scanner, writer))
        if (yield from scanner.until((_END,), (lambda _: None) if is_valid else writer.arguments)) or is_valid:
            writer.end_call(valid=is_valid)
        yield from scanner.take(_END)
