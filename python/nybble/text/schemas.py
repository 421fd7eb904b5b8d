"""The limits on JSON schemas, which come with requests."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from nybble._checks import one_line, show
from nybble.text.template import plain

_LONGEST = 1_000_000  # characters
_DEEPEST = 10_000  # levels, through references
_MOST_REQUIRED = 10_000  # in all
_MOST_OPTIONAL = 1_000  # in one object: the time of a step grows with their square
# llguidance reads each number as a double, and takes a bound as an int64 or prints it. Multiples of _STEP survive both.
_EXACT, _STEP = 2**53, 2**10 * 5**4
_WIDEST = 2**63 // _STEP * _STEP
_INWARDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_VALUES = ("const", "enum", "default", "examples")  # keywords that hold no schemas
_NAMED = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")  # and those that name theirs
_SHAPES = {"type", "$ref", "const", "enum", "anyOf", "oneOf", "allOf", "not", "if", "items", "additionalProperties"}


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


def answer_schema(name: str, schema: object) -> dict[str, Any]:
    """Also refuses one that only wraps a schema. A validator would ignore the wrapper's keys, and so allow any JSON."""
    copy = checked_schema(name, schema)
    inner = [key for key, value in copy.items() if isinstance(value, dict) and key not in (*_VALUES, *_NAMED)]
    if inner and not copy.keys() & {*_SHAPES, "properties", "patternProperties"}:
        raise ValueError(
            f"{name} has no type, and its key {show(inner[0])} is no part of a JSON schema, so it would allow "
            'anything; give the schema itself, as in {"type": "object", "properties": {...}}'
        )
    return copy


def with_sound_bounds(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in which the bounds that llguidance would overstep, or refuse for their size, are moved inwards."""
    copy: dict[str, Any] = json.loads(json.dumps(schema))
    for part in _parts(copy):
        bounds = {key: part[key] for key in _INWARDS if isinstance(part.get(key), int | float)}
        if any(abs(bound) >= _EXACT for bound in bounds.values()):
            bounds = {"minimum": -_WIDEST, "maximum": _WIDEST} | bounds
        for key, bound in bounds.items():
            part[key] = _INWARDS[key] * _raised(_INWARDS[key] * bound, key.startswith("exclusive"))
    return copy


def _raised(least: float, is_exclusive: bool) -> float:
    if abs(least) >= _EXACT:
        return -(-max(int(least) + is_exclusive, -_WIDEST) // _STEP) * _STEP
    if is_exclusive and least >= 0 and least % 1 == 0:  # it takes 0 to be within (0, 0.5], and 1 within (1, 1.5]
        return least + max(math.ulp(least), 1e-20)
    return least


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
    for number in _integers([[part.get("const"), part.get("enum")] for part in _parts(schema)]):
        if abs(number) > _EXACT:
            return f"a const or enum has {show(number)}, but the limit for integers is 2^53; make it a string"
    return ""


def _parts(schema: object) -> Iterator[dict[str, Any]]:
    """The schema, and all those within it."""
    waiting = [schema]
    while waiting:
        part = waiting.pop()
        if isinstance(part, list | tuple):
            waiting += part
        elif isinstance(part, dict):
            yield part
            for key, value in part.items():
                if key not in _VALUES:
                    waiting += value.values() if key in _NAMED and isinstance(value, dict) else [value]


def _integers(value: object) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _integers(item)


def _names(entry: object) -> set[str]:
    return set(map(str, entry)) if isinstance(entry, list | tuple | dict) else set()
