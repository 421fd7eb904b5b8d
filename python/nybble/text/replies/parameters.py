"""Gives types to arguments that a model writes as raw text, where only the tool's schema tells 1 from "1"."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from nybble._checks import show
from nybble.text.grammar import literal
from nybble.text.replies.json_calls import json_value
from nybble.text.tools import Tool

ANNOTATIONS = frozenset(
    {"$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated", "description", "examples", "title"}
)
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print past calls
KEY = re.compile(r"[^<>\n]*")  # within or between tags

_LIST_KEYWORDS = ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_BRANCHES = ("anyOf", "oneOf", "allOf")
_DATA = ("const", "enum")
_NAMING = ("properties", "$defs", "definitions")


class Parameter:
    """The schema may be invalid, since only a strict tool's is checked."""

    def __init__(self, tool: Tool, key: str) -> None:
        self._root, self.key = tool.parameters, key
        parts = list(_parts(properties(tool).get(key, {}), self._root))
        leaves = [part for part in parts if _types(part) or not any(k in part for k in ("$ref", *_BRANCHES))]
        self._types = {name for leaf in leaves for name in _types(leaf) or _TYPES.values()}

        listed = [_listed(leaf) or ([None] if _types(leaf) == {"null"} else []) for leaf in leaves]
        values = [value for values in listed for value in values]
        self._words = {value for value in values if isinstance(value, str)}
        textual = self._types <= {"string", "null"}
        self.choices = sorted(self._words) + ["null"] * (None in values) if textual and all(listed) else []
        """All that may be written, or nothing if any text will do."""

        self.is_string = self._types == {"string"}
        """Whether the value is its text, whatever that is."""
        self.is_json = "string" not in self._types
        """Whether a grammar has the model write it as JSON."""
        if tool.strict and not (textual and all(map(_is_simple, parts))):
            # llguidance can hold a string to a pattern, a format or a length only within JSON.
            self.is_string, self.is_json = False, True

    def to_json(self, text: str) -> str:
        """Text that is no value of the right type is a string, so that the tool can say what is wrong with it."""
        if text in self._words and not self.is_json:
            return literal(text)
        source = PYTHON_WORDS.get(text.strip(), text.strip())
        try:
            kind = _TYPES[type(json_value(source))]
        except ValueError:
            return literal(text)
        return source if self.is_json or (kind != "string" and kind in self._types) else literal(text)

    def schema(self) -> dict[str, Any]:
        return rooted(self._root["properties"][self.key], self._root)


def rooted(part: Any, root: Mapping[str, Any]) -> dict[str, Any]:
    """A part of `root` as a schema of its own, in which references still lead where they did."""
    if (moved := _moved(part)) == part:
        return {"allOf": [part]}
    return {"allOf": [moved], "$defs": {"root": _moved({key: root[key] for key in root if key != "$id"})}}


def listed_keys(tool: Tool, spelling: re.Pattern[str]) -> dict[str, bool] | None:
    """For a format that lists parameters: the declared ones, and whether each is required. None if any will do."""
    keys, required = properties(tool), set(tool.parameters.get("required", ()))
    others = tool.parameters.get("additionalProperties", True)
    obstacles = [keyword for keyword in tool.parameters if keyword not in _LIST_KEYWORDS]
    obstacles += [key for key in keys if not (key and spelling.fullmatch(key))] + sorted(required - keys.keys())
    obstacles += ["additionalProperties"] if isinstance(others, dict) and not keys else []
    if obstacles and tool.strict:
        raise ValueError(
            f"the strict tool {show(tool.name)} has {show(obstacles[0])}, but this model's calls can be held only to "
            "a list of properties"
        )
    return None if obstacles or (others and not keys) else {key: key in required for key in keys}


def properties(tool: Tool) -> Mapping[str, Any]:
    """Some generators of schemas make the whole a reference."""
    for schema in (tool.parameters, target(tool.parameters.get("$ref"), tool.parameters)):
        if isinstance(schema, dict) and isinstance(found := schema.get("properties"), dict):
            return found
    return {}


def _moved(schema: Any, *, are_names: bool = False) -> Any:
    """With its references changed for a root that is now at ``#/$defs/root``."""
    if isinstance(schema, list | tuple):
        return type(schema)(map(_moved, schema))
    if not isinstance(schema, dict):
        return schema
    if are_names:
        return {name: _moved(value) for name, value in schema.items()}
    moved = {key: value if key in _DATA else _moved(value, are_names=key in _NAMING) for key, value in schema.items()}
    if isinstance(path := schema.get("$ref"), str) and path.partition("/")[0] == "#":
        moved["$ref"] = f"#/$defs/root{path[1:]}"
    return moved


def _parts(schema: object, root: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A schema, and unless it has a type, its branches and what it refers to. Each comes once."""
    waiting, seen = [schema], set()
    while waiting:
        part = waiting.pop()
        if not isinstance(part, dict):
            yield {} if part is True else {"not": {}}
        elif id(part) not in seen:
            seen.add(id(part))
            yield part
            if _types(part):
                continue
            waiting += [branch for key in _BRANCHES if isinstance(part.get(key), list) for branch in part[key]]
            waiting += [target(part["$ref"], root)] if "$ref" in part else []


def target(reference: object, root: Mapping[str, Any]) -> object:
    start, *path = unquote(str(reference)).split("/")
    found: object = root if start == "#" else None
    for step in path:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def _listed(schema: Mapping[str, Any]) -> list[Any]:
    """The values of an enum or a constant that have the declared type."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    declared = _declared(schema)
    return [v for v in values if not declared or _TYPES.get(type(v)) in declared] if isinstance(values, list) else []


def _declared(schema: Mapping[str, Any]) -> set[str]:
    names = schema.get("type")
    names = names if isinstance(names, list) else [names]
    return {"number" if name == "integer" else name for name in names if isinstance(name, str)}


def _types(schema: Mapping[str, Any]) -> set[str]:
    return {_TYPES.get(type(value), "array") for value in _listed(schema)} or _declared(schema)


def _is_simple(schema: Mapping[str, Any]) -> bool:
    """Whether it only names types, lists values, offers branches or refers to another."""
    keywords = schema.keys() - ANNOTATIONS
    return any(keywords <= group for group in ({"type", "enum"}, {"type", "const"}, {"anyOf"}, {"$ref"}))
