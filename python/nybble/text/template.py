"""What transformers' ``apply_chat_template`` does around a template: the variables that it gets, and the open turn."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from numbers import Integral, Real
from typing import Any

from nybble._checks import show
from nybble.text import sandbox

Message = dict[str, Any]

REASONING = ("reasoning_content", "thinking", "reasoning")  # templates and clients differ on the name
_CUT = "CUT_THE_PROMPT_HERE"
_DEEPEST = 100


class Template:
    """One template at one moment, so that it gives the same date however often it is rendered."""

    def __init__(self, source: str) -> None:
        self.source, self._now = source, datetime.now()

    def render(self, messages: list[Message], options: Mapping[str, Any]) -> str:
        """The prompt that asks for the assistant's next message, or for the rest of the last one."""
        variables = {"tools": None, "documents": None, **options, "messages": messages}
        if not (field := variables.pop("continue_final_message", False)):
            return sandbox.run(self.source, {"add_generation_prompt": True, **variables}, self._now)
        if variables.setdefault("add_generation_prompt", False):
            raise ValueError("template_options has both continue_final_message and add_generation_prompt; choose one")

        variables["messages"] = [
            *messages[:-1],
            _with_cut(messages[-1], field if isinstance(field, str) else "content"),
        ]
        text, found, rest = sandbox.run(self.source, variables, self._now).rpartition(_CUT)
        if not found:
            raise sandbox.TemplateError(
                "continue_final_message is set, but the chat template leaves the last message out"
            )
        return text if rest.startswith(" ") else text.rstrip()  # a template that trims messages lost the cut's space

    def fit(self, messages: list[Message], options: Mapping[str, Any]) -> list[Message]:
        """Joins each content's parts into a string, unless the template reads parts itself."""
        listed = [i for i, message in enumerate(messages) if isinstance(message.get("content"), list)]
        if not listed:
            return messages
        probe, joined = messages.copy(), messages.copy()
        for i in listed:
            probe[i] = {**messages[i], "content": [{"type": "text", "text": "a\tprobe"}]}
            joined[i] = {**messages[i], "content": "".join(part["text"] for part in messages[i]["content"])}
        with suppress(sandbox.TemplateError):
            # A template that prints the list as it is escapes the tab.
            if self.render(probe, {**options, "continue_final_message": False}).count("\tprobe") >= len(listed):
                return messages
        return joined


def checked_messages(messages: Sequence[object]) -> list[Message]:
    return [checked_message(f"prompt[{i}]", message) for i, message in enumerate(messages)]


def plain(name: str, value: Any, depth: int = 0) -> Any:
    """A copy made of built-in types alone: a template gets data, and no objects with methods to call."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if depth > _DEEPEST:
        raise ValueError(f"{name} is nested more than {_DEEPEST} levels deep, or holds itself")
    if isinstance(value, Mapping):
        return {plain(name, key, depth + 1): plain(name, item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [plain(name, item, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, str):
        return str.__str__(value)  # of an enum, the value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain(name, {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, depth + 1)
    if hasattr(value, "model_dump"):  # pydantic, as in the tool calls that OpenAI's client returns
        return plain(name, value.model_dump(), depth + 1)
    raise TypeError(f"{name} holds {show(value)}, but a chat template takes only text, numbers, lists and dicts")


def checked_message(name: str, given: object) -> Message:
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} is {show(given)}, but a message must be a dict with a role and content")
    message: Message = plain(name, {key: value for key, value in given.items() if value is not None})
    if not isinstance(message.get("role"), str):
        raise ValueError(f"{name} is {show(given)}, but a message needs a role, such as 'user'")
    if thoughts := [message[key] for key in REASONING if key in message]:
        message = {"thinking": thoughts[0], **message, "reasoning_content": thoughts[0]}
    content = message.get("content")
    if isinstance(content, str) or (content is None and (message.get("tool_calls") or thoughts)):
        return message
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        return message
    raise TypeError(f"{name}'s content is {show(content)}, but must be text")


def _with_cut(message: Message, field: str) -> Message:
    """The message with `_CUT` at the end of the field that the model is to continue."""
    value = message.get(field)
    if isinstance(value, str):
        return message | dict.fromkeys(REASONING if field in REASONING else [field], f"{value}{_CUT} ")
    if field == "content" and value:
        return {**message, field: [*value[:-1], _with_cut(value[-1], "text")]}
    raise ValueError(f"continue_final_message is set, but the last message has no {show(field)} to continue")
