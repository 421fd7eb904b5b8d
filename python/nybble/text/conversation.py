"""Turns a conversation as clients send it into one that a chat template renders in full.

Templates differ in what they take, and most leave the rest out in silence. So each is tried on a few small chats.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from nybble._checks import show
from nybble.text import Text
from nybble.text.replies.format import Format
from nybble.text.replies.json_calls import json_object
from nybble.text.sandbox import TemplateError
from nybble.text.template import REASONING, Message, checked_message, plain
from nybble.text.tools import function_of

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TOOL_VARIABLES = ("tools", "xml_tools")
_HALF_A_PAIR = re.compile("[\ud800-\udfff]")  # JSON can spell one, but no text holds it
_PROBE = "nybble_probe"
_QUESTION = {"role": "user", "content": "Why?"}


class _Shown(NamedTuple):
    """What a template renders."""

    system: bool
    late_system: bool
    calls: bool
    several_calls: bool
    content_with_calls: bool
    results: bool


class Conversations:
    def __init__(self, text: Text, call_format: Format | None) -> None:
        self._text, self._format = text, call_format
        self._shown = cache(partial(_probe, text))

    def prompt(
        self, given: Sequence[object], tools: Sequence[object], options: Mapping[str, Any]
    ) -> tuple[list[Message], dict[str, Any]]:
        if not given:
            raise ValueError("messages is empty, but must have at least one")
        if taken := [key for key in (*_TOOL_VARIABLES, "chat_template") if key in options]:
            raise ValueError(f"the template's options have {show(taken[0])}, but that follows from the request's tools")
        if taken := [key for key in self._text.special if key in options]:
            raise ValueError(f"the template's options have {show(taken[0])}, but that is the tokenizer's to say")
        messages = _with_one_system([_message(f"messages[{i}]", message) for i, message in enumerate(given)])
        shown = self._shown(bool(tools))
        messages = _with_results_in_order(messages)
        if not shown.calls:
            messages = [self._with_calls_in_content(message) for message in messages]
        elif not (shown.several_calls and shown.content_with_calls):
            messages = list(_one_thing_a_turn(messages))
        messages = _with_known_roles(messages, shown)
        if tools:
            options = {**options, self._tool_variable(messages[0], options): [_tool(tool) for tool in tools]}
        return messages, dict(options)

    def _tool_variable(self, first: Message, options: Mapping[str, Any]) -> str:
        """This is tried for each request, since a system message or an option can turn a template's tools off."""
        chat = [first, _QUESTION] if first["role"] == "system" else [_QUESTION]
        options = {**options, "continue_final_message": False}
        for variable in _TOOL_VARIABLES:
            if _PROBE in self._text.render(chat, {**options, variable: [_probe_tool(_PROBE)]}):
                return variable
        raise ValueError("tools are offered, but the model's chat template leaves them out of this prompt")

    def _with_calls_in_content(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        calls = [self._text.quoted(call["function"]) for call in message["tool_calls"]]
        if self._format is None or (written := self._format.write(calls)) is None:
            raise ValueError("messages has tool calls, but the model's chat template cannot show them")
        return _without_calls(message) | {"content": "\n".join(filter(None, [message["content"], written]))}


def _probe(text: Text, with_tools: bool) -> _Shown:
    options = {"tools": [_probe_tool("look")]} if with_tools else {}

    def shows(*chat: Message) -> bool:
        try:
            return _PROBE in text.render(list(chat), options)
        except TemplateError:
            return False

    def calling(*names: str, content: str = "") -> Message:
        calls = [_call("", {"id": "123456789", "function": {"name": name}}) for name in names]
        return {"role": "assistant", "content": content, "tool_calls": calls}

    system, answer = {"role": "system", "content": _PROBE}, {"role": "assistant", "content": "So."}
    result = {"role": "tool", "content": _PROBE, "tool_call_id": "123456789", "name": "look"}
    return _Shown(
        system=shows(system, _QUESTION),
        late_system=shows(_QUESTION, answer, system, _QUESTION),
        calls=shows(_QUESTION, calling(_PROBE)),
        several_calls=shows(_QUESTION, calling("look", _PROBE)),
        content_with_calls=shows(_QUESTION, calling("look", content=_PROBE)),
        results=shows(_QUESTION, calling("look"), result),
    )


def _probe_tool(name: str) -> dict[str, Any]:
    return _tool({"function": {"name": name, "description": "Looks."}})


def _tool(given: object) -> dict[str, Any]:
    """Templates print a tool as it is, or count on its description and parameters. ``strict`` is not for the model."""
    function = plain("tools", function_of(given))
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    shown = {"name": function["name"], "description": function.get("description") or "", "parameters": parameters}
    return {"type": "function", "function": shown}


def _message(place: str, given: object) -> Message:
    """With a string for content, decoded arguments, and no empty list of calls or empty reasoning."""
    if isinstance(given, Mapping):
        given = {key: value for key, value in given.items() if value or key not in (*REASONING, "tool_calls")}
        if given.get("role") in ("assistant", "tool") and given.get("content") is None:
            given["content"] = ""
    message = checked_message(place, given)
    if (role := message["role"]) not in _ROLES:
        raise ValueError(f"{place} has the role {show(role)}, but must have one of {', '.join(_ROLES)}")
    if role != "assistant" and ("tool_calls" in message or "content" not in message):
        raise ValueError(f"{place} has the role {show(role)}, so it must have content and no tool calls")
    for key, kind in (("reasoning_content", str), ("tool_call_id", str), ("tool_calls", list)):
        if not isinstance(message.get(key, kind()), kind):
            raise TypeError(f"{place}.{key} is {show(message[key])}, but must be a {kind.__name__}")
    if isinstance(message["content"], list):
        message["content"] = ("" if role == "assistant" else "\n\n").join(part["text"] for part in message["content"])
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_call(f"{place}.tool_calls[{i}]", call) for i, call in enumerate(calls)]
    return message | {"role": "system"} if role == "developer" else message


def _call(place: str, call: Any) -> dict[str, Any]:
    if (function := function_of(call)) is None:
        raise ValueError(f"{place} is {show(call)}, but must have a function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # Clients send a call back even if it was cut off. Refusing it would refuse every later turn as well.
        decoded = json_object(arguments)
        is_usable = decoded is not None and not _HALF_A_PAIR.search(json.dumps(decoded, ensure_ascii=False))
        arguments = plain(place, decoded) if is_usable else {"invalid_json": arguments}
    if not isinstance(arguments, dict):
        raise TypeError(f"{place} has the arguments {show(arguments)}, but needs a JSON object")
    inner = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id", "")), "type": "function", "function": inner}


def _with_one_system(messages: list[Message]) -> list[Message]:
    leading = [message["content"] for message in takewhile(lambda message: message["role"] == "system", messages)]
    return [{"role": "system", "content": "\n\n".join(leading)}, *messages[len(leading) :]] if leading else messages


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Templates show no ids, so only their order tells the model which call each result answers."""
    ordered: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        turns = list(group)
        if role == "tool" and ordered:
            places = {call["id"]: i for i, call in enumerate(ordered[-1].get("tool_calls", ()))}
            turns.sort(key=lambda result: places.get(result.get("tool_call_id"), len(places)))
        ordered += turns
    return ordered


def _one_thing_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Gives content and each call a turn of their own, with each result right after its call."""
    waiting: list[Message] = []  # calls, last first
    for message in messages:
        if message["role"] == "tool":
            yield from [waiting.pop(), message] if waiting else [message]
            continue
        yield from reversed(waiting)
        calls = message.get("tool_calls", [])
        waiting = [message | {"content": "", "tool_calls": [call]} for call in reversed(calls)]
        if message["content"] or not calls:
            yield _without_calls(message)
    yield from reversed(waiting)


def _with_known_roles(messages: list[Message], shown: _Shown) -> list[Message]:
    """What the template has no role for becomes the user's text. It joins its neighbours, as turns may alternate."""

    def known(i: int) -> bool:
        return {"system": shown.late_system if i else shown.system, "tool": shown.results}.get(
            messages[i]["role"], True
        )

    fitted = []
    for as_user, group in groupby(range(len(messages)), lambda i: messages[i]["role"] == "user" or not known(i)):
        places = list(group)
        if as_user and not all(map(known, places)):
            fitted.append({"role": "user", "content": "\n\n".join(messages[i]["content"] for i in places)})
        else:
            fitted += [messages[i] for i in places]
    return fitted


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}
