"""The limits on JSON schemas, which come with requests."""

import json
from collections.abc import Mapping
from typing import Any

from nybble._checks import one_line, show
from nybble.text.template import plain

_LONGEST = 1_000_000  # characters
_DEEPEST = 10_000  # levels, through references
_MOST_REQUIRED = 10_000  # in all
_MOST_OPTIONAL = 1_000  # in one object: the time of a step grows with their square


def checked_schema(name: str, schema: object) -> dict[str, Any]:
    """A plain copy, within the limits on size and nesting."""
    if not isinstance(schema, Mapping):
        raise TypeError(f"{name} is {show(schema)}, but must be a JSON schema, as a dict")
    copy: dict[str, Any] = plain(name, schema)
    try:
        text = json.dumps(copy, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not JSON: {one_line(error)}") from None
    if len(text) > _LONGEST:
        raise ValueError(f"{name} has {len(text):,} characters, but the limit is {_LONGEST:,}")
    return copy


def excess(schema: Mapping[str, Any]) -> str:
    """What makes a schema too much for a grammar, or "" if nothing does.

    A compiler follows each reference once. However they are chained, it goes no deeper than the sum of their depths.
    """
    references: dict[tuple[int, str], int] = {}  # by the part whose $id they are relative to
    waiting: list[tuple[object, int, int]] = [(schema, 1, 0)]
    all_required = 0
    while waiting:
        part, depth, base = waiting.pop()
        if isinstance(part, list | tuple):
            waiting += [(item, depth + 1, base) for item in part]
        elif isinstance(part, dict):
            base = id(part) if isinstance(part.get("$id", part.get("id")), str) else base
            waiting += [(item, depth + 1, base) for item in part.values()]
            if isinstance(target := part.get("$ref"), str):
                references[base, target] = max(depth, references.get((base, target), 0))
            required = _names(part.get("required"))
            all_required += len(required)
            if len(optional := _names(part.get("properties")) - required) > _MOST_OPTIONAL:
                return f"an object has {len(optional):,} optional properties, but the limit is {_MOST_OPTIONAL:,}"
    if all_required > _MOST_REQUIRED:
        return f"it has {all_required:,} required properties, but the limit is {_MOST_REQUIRED:,}"
    if (depth := sum(references.values())) > _DEEPEST:
        return f"its references may nest {depth:,} levels deep, but the limit is {_DEEPEST:,}"
    return ""


def _names(entry: object) -> set[str]:
    return set(map(str, entry)) if isinstance(entry, list | tuple | dict) else set()
