"""What some families' templates ask of a conversation, and no probe could find out."""

import re
from collections.abc import Callable
from itertools import count
from typing import Any

from nybble.text.template import REASONING, Message
from nybble.text.turns import is_harmony

_Chat = tuple[list[Message], dict[str, Any]]
Habit = Callable[[list[Message], dict[str, Any]], _Chat]
"""Changes the messages and the template's options."""

_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
_NEAREST_EFFORT = {"minimal": "low", "xhigh": "high", "max": "high"}


def find_habits(templates: str) -> list[Habit]:
    if is_harmony(templates):
        return [_with_asides_as_reasoning, _with_three_efforts]
    if "<|tool_call>" in templates:
        return [_with_asides_as_reasoning]
    if "<|tool_call_argument_begin|>" in templates:
        return [_with_names_in_ids]
    return [_with_short_ids] if "[TOOL_CALLS]" in templates else []


def _with_asides_as_reasoning(messages: list[Message], options: dict[str, Any]) -> _Chat:
    """What the model said before a call joins its reasoning.

    gpt-oss's template takes only one of the two. Gemma 4's would put it after the results, and end the turn there.
    """

    def moved(message: Message) -> Message:
        thoughts = "\n\n".join(filter(None, [message.get("reasoning_content"), message["content"]]))
        return message | {"content": ""} | dict.fromkeys(REASONING, thoughts)

    return [moved(m) if "tool_calls" in m and m["content"] else m for m in messages], options


def _with_three_efforts(messages: list[Message], options: dict[str, Any]) -> _Chat:
    """gpt-oss knows low, medium and high, but its template prints any word."""
    if nearest := _NEAREST_EFFORT.get(str(options.get("reasoning_effort"))):
        options = options | {"reasoning_effort": nearest}
    return messages, options


def _with_short_ids(messages: list[Message], options: dict[str, Any]) -> _Chat:
    """Mistral's ids have nine letters or digits. Others are numbered as they come, which keeps a chat's prefix."""
    numbers: dict[str, str] = {}

    def short(given: str) -> str:
        return given if _MISTRAL_ID.fullmatch(given) else numbers.setdefault(given, f"call{len(numbers):05}")

    def changed(message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
        if message["role"] == "tool":
            return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
        return message

    return [changed(message) for message in messages], options


def _with_names_in_ids(messages: list[Message], options: dict[str, Any]) -> _Chat:
    """Kimi's template shows only a call's id, which must be ``functions.NAME:NUMBER``, counted through the chat."""
    ids, numbers, changed = dict[str, str](), count(), []
    for message in messages:
        if given := message.get("tool_calls"):
            calls = [call | {"id": f"functions.{call['function']['name']}:{next(numbers)}"} for call in given]
            ids |= {old["id"]: new["id"] for old, new in zip(given, calls, strict=True)}
            changed.append(message | {"tool_calls": calls})
        else:
            answered = ids.get(message.get("tool_call_id", "")) if message["role"] == "tool" else None
            changed.append(message | {"tool_call_id": answered} if answered else message)
    return changed, options
