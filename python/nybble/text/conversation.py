"""Turns a conversation as clients send it into one that a chat template renders in full.

Templates differ in what they take, and most leave the rest out in silence. `probes` finds out what each one does.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import groupby, takewhile
from typing import Any

from nybble._checks import show
from nybble.text import Text
from nybble.text.habits import Habit
from nybble.text.probes import PROBE, QUESTION, Shown, probe, probe_tool
from nybble.text.replies.format import Format
from nybble.text.replies.json_calls import json_object
from nybble.text.template import REASONING, Message, checked_message, plain
from nybble.text.tools import function_of

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TOOL_VARIABLES = ("tools", "xml_tools")
_HALF_A_PAIR = re.compile("[\ud800-\udfff]")  # JSON can spell one, but no text holds it
# Other templates take the tools as JSON, in a field of the system message: Phi-4-mini's, and OLMo 3 Think's.
_TOOL_FIELDS: dict[str, Callable[[list[dict[str, Any]]], object]] = {
    "tools": lambda tools: [tool["function"] for tool in tools],
    "functions": lambda tools: tools,
}
_USUAL_SYSTEM = "You are a helpful assistant with some tools."


class Conversations:
    def __init__(self, text: Text, call_format: Format | None, habits: Sequence[Habit]) -> None:
        self._text, self._format, self._habits = text, call_format, habits
        self._shown = cache(partial(probe, text))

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
        messages, options = _with_results_in_order(messages), dict(options)
        for habit in self._habits:
            messages, options = habit(messages, options)
        if not shown.calls:
            messages = [self._with_calls_in_content(message) for message in messages]
        elif not shown.several_calls or (not shown.content_with_calls and shown.content_before_calls):
            messages = list(_one_thing_a_turn(messages))
        messages = _with_known_roles(messages, shown)
        if not shown.same_role_twice:
            messages = _alternating(messages)
        if not shown.user_after_result:
            messages = _joined(messages, lambda before, after: (before["role"], after["role"]) == ("tool", "user"))
        return self._with_tools(messages, options, [_tool(tool) for tool in tools]) if tools else (messages, options)

    def _with_tools(
        self, messages: list[Message], options: dict[str, Any], tools: list[dict[str, Any]]
    ) -> tuple[list[Message], dict[str, Any]]:
        """This is tried for each request, since a system message or an option can turn a template's tools off."""
        opening = messages[:1] if messages[0]["role"] == "system" else []
        probing, sought = {**options, "continue_final_message": False}, [probe_tool(PROBE)]
        for variable in _TOOL_VARIABLES:
            if PROBE in self._text.render([*opening, QUESTION], {**probing, variable: sought}):
                return messages, {**options, variable: tools}
        (system,) = opening or [{"role": "system", "content": _USUAL_SYSTEM}]
        for field, listed in _TOOL_FIELDS.items():
            if PROBE in self._text.render([system | {field: PROBE}, QUESTION], probing):
                described = json.dumps(listed(tools), ensure_ascii=False)
                return [system | {field: described}, *messages[len(opening) :]], options
        if self._format and (text := self._format.introduce([each["function"] for each in tools], self._text.quoted)):
            system = system | {"content": f"{system['content']}\n\n{text}"}
            if PROBE in self._text.render([system | {"content": PROBE}, QUESTION], probing):
                return [system, *messages[len(opening) :]], options
        raise ValueError("tools are offered, but the model's chat template leaves them out of this prompt")

    def _with_calls_in_content(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        calls = [call["function"] for call in message["tool_calls"]]
        if self._format is None or (written := self._format.write(calls, self._text.quoted)) is None:
            raise ValueError("messages has tool calls, but the model's chat template cannot show them")
        return _without_calls(message) | {"content": "\n".join(filter(None, [message["content"], written]))}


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
        unthinking = {key: value for key, value in message.items() if key not in REASONING}
        turns = [(unthinking if i else message) | {"content": "", "tool_calls": [call]} for i, call in enumerate(calls)]
        waiting = turns[::-1]
        if message["content"] or not calls:
            yield _without_calls(message)
    yield from reversed(waiting)


def _with_known_roles(messages: list[Message], shown: Shown) -> list[Message]:
    """What the template has no role for becomes the user's text. It joins its neighbours, as turns may alternate."""
    joining = () if shown.user_after_result else ("user", "system")  # these will become part of a result before them
    last = next((message["role"] for message in reversed(messages) if message["role"] not in joining), "user")
    system = shown.system and (shown.system_with_results or last != "tool")

    def known(i: int) -> bool:
        roles = {"system": shown.late_system if i else system, "tool": bool(shown.result_role)}
        return roles.get(messages[i]["role"], True)

    fitted = []
    for as_user, group in groupby(range(len(messages)), lambda i: messages[i]["role"] == "user" or not known(i)):
        places = list(group)
        if as_user and not all(map(known, places)):
            fitted.append({"role": "user", "content": "\n\n".join(messages[i]["content"] for i in places)})
        else:
            fitted += [messages[i] for i in places]
    return [message | {"role": shown.result_role} if message["role"] == "tool" else message for message in fitted]


def _alternating(messages: list[Message]) -> list[Message]:
    def repeats(before: Message, after: Message) -> bool:
        return before["role"] == after["role"] in ("user", "assistant") and "tool_calls" not in before | after

    return _joined(messages, repeats)


def _joined(messages: list[Message], belong_together: Callable[[Message, Message], bool]) -> list[Message]:
    """Adds the content of some messages to the one before."""
    groups: list[list[Message]] = []
    for message in messages:
        if groups and belong_together(groups[-1][0], message):
            groups[-1].append(message)
        else:
            groups.append([message])
    return [group[0] | {"content": "\n\n".join(message["content"] for message in group)} for group in groups]


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}
