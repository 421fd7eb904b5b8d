"""The tools that a request offers, and the choice that it leaves the model."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nybble._checks import show
from nybble.text.schemas import checked_schema

NAME = re.compile(r"[\w.:/-]*")  # no format has to escape these

Call = Mapping[str, Any]  # with a name and decoded arguments

_LONGEST_NAME = 256
_MOST_TOOLS = 1024
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any]  # the schema of an object
    strict: bool


def checked_tools(tools: Sequence[object]) -> dict[str, Tool]:
    """By name, from OpenAI's ``{"type": "function", "function": {"name", "parameters", "strict"}}``."""
    if len(tools) > _MOST_TOOLS:
        raise ValueError(f"tools has {len(tools):,} entries, but the limit is {_MOST_TOOLS:,}")
    found: dict[str, Tool] = {}
    for i, entry in enumerate(tools):
        tool = _tool(f"tools[{i}]", entry)
        if found.setdefault(tool.name, tool) is not tool:
            raise ValueError(f"tools[{i}] is named {show(tool.name)}, as an earlier one is, but names must differ")
    return found


def chosen(tools: Mapping[str, Tool], tool_choice: object) -> tuple[list[Tool], bool]:
    """The tools that may be called, and whether one must be."""
    if tool_choice in ("auto", "none"):
        return list(tools.values()) if tool_choice == "auto" else [], False
    if tool_choice == "required":
        if not tools:
            raise ValueError("tool_choice is 'required', but there are no tools")
        return list(tools.values()), True
    if (function := function_of(tool_choice)) is None:
        raise ValueError(f"tool_choice is {show(tool_choice)}, but must be 'auto', 'none', 'required' or a function")
    if function["name"] not in tools:
        raise ValueError(f"tool_choice names {show(function['name'])}, but must name one of {show(list(tools))}")
    return [tools[function["name"]]], True


def function_of(entry: object) -> Mapping[str, Any] | None:
    """The inner part of ``{"function": {"name": ...}}``, which is the form of a tool, a call and a choice alike."""
    function = entry.get("function") if isinstance(entry, Mapping) else None
    return function if isinstance(function, Mapping) and isinstance(function.get("name"), str) else None


def _tool(place: str, entry: object) -> Tool:
    if (function := function_of(entry)) is None:
        raise ValueError(f"{place} is {show(entry)}, but must have a function with a name")
    name, given = function["name"], function.get("parameters")
    if not (NAME.fullmatch(name) and 0 < len(name) <= _LONGEST_NAME):
        raise ValueError(
            f"{place} is named {show(name)}, but needs 1 to {_LONGEST_NAME} letters, digits or any of _-.:/"
        )
    schema = _NO_PARAMETERS if given is None else checked_schema(f"the schema of {place}", given)
    if schema.get("type", "object") != "object":
        raise ValueError(f"the schema of {place} has the type {show(schema['type'])}, but must be that of an object")
    return Tool(name, {**schema, "type": "object"}, bool(function.get("strict")))
