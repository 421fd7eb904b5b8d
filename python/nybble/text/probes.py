"""Finds out what a chat template renders, by trying it on a few small chats."""

from typing import Any, NamedTuple

from nybble.text import Text
from nybble.text.sandbox import TemplateError
from nybble.text.template import Message

PROBE = "nybble_probe"
QUESTION = {"role": "user", "content": "Why?"}

_ANSWER = {"role": "assistant", "content": "So."}
_RESULT_ROLES = ("tool", "environment")  # the second is OLMo 3's


class Shown(NamedTuple):
    system: bool
    system_with_results: bool  # when the chat ends with a result
    late_system: bool
    same_role_twice: bool
    calls: bool
    several_calls: bool
    content_with_calls: bool
    content_before_calls: bool  # in a turn of its own
    result_role: str  # or "" if it has none
    user_after_result: bool


def probe(text: Text, with_tools: bool) -> Shown:
    options = {"tools": [probe_tool("look")]} if with_tools else {}

    def shows(*chat: Message) -> bool:
        try:
            return PROBE in text.render(list(chat), options)
        except TemplateError:
            return False

    def calling(*names: str, content: str = "", as_ids: bool = False) -> list[Message]:
        """A turn of calls, and their results."""
        named = {name if as_ids else f"12345678{i}": name for i, name in enumerate(names)}
        calls = [{"id": key, "type": "function", "function": {"name": named[key], "arguments": {}}} for key in named]
        results = [{"role": "tool", "content": "Fine.", "tool_call_id": key, "name": "look"} for key in named]
        return [{"role": "assistant", "content": content, "tool_calls": calls}, *results]

    def shows_calls(*names: str, content: str = "") -> bool:
        """Some templates have no role for results, and others refuse a call without one. Kimi's shows only ids."""
        forms = (calling(*names, content=content, as_ids=as_ids) for as_ids in (False, True))
        return any(shows(QUESTION, turns[0]) or shows(QUESTION, *turns) for turns in forms)

    system, user = ({"role": role, "content": PROBE} for role in ("system", "user"))
    (call, result), calls = calling("look"), shows_calls(PROBE)
    call = call if calls else _ANSWER  # calls that it cannot show become content
    role = next((r for r in _RESULT_ROLES if shows(QUESTION, call, result | {"role": r, "content": PROBE})), "")
    return Shown(
        system=shows(system, QUESTION),
        system_with_results=role != "tool" or shows(system, QUESTION, call, result),
        late_system=shows(QUESTION, _ANSWER, system, QUESTION),
        same_role_twice=shows(QUESTION, user),
        calls=calls,
        several_calls=shows_calls("look", PROBE),
        content_with_calls=shows_calls("look", content=PROBE),
        content_before_calls=shows(QUESTION, _ANSWER, call, result, _ANSWER, user),
        result_role=role,
        user_after_result=role != "tool" or shows(QUESTION, call, result, user),
    )


def probe_tool(name: str) -> dict[str, Any]:
    function = {"name": name, "description": "Looks.", "parameters": {"type": "object", "properties": {}}}
    return {"type": "function", "function": function}
