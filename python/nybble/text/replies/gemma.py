"""The calls of Gemma 4: ``<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:[1,true]}<tool_call|>``."""

from collections.abc import Mapping, Sequence
from typing import Any

from nybble.text.grammar import Rules, any_of, literal
from nybble.text.replies.format import Format
from nybble.text.replies.literals import GEMMA_QUOTE, PLAIN_KEY, members_rule, read_arguments, spelled
from nybble.text.replies.parameters import ANNOTATIONS, rooted, target
from nybble.text.replies.scanner import Scanner, Steps
from nybble.text.replies.writer import Writer
from nybble.text.tools import NAME, Tool

_OPEN, _CALL, _CLOSE = "<|tool_call>", "call:", "<tool_call|>"
_ANY_TYPE = ["string", "number", "boolean", "null", "array", "object"]
_OF_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_OF_TYPES = {"type", "items", "minItems", "maxItems", "properties", "required", "additionalProperties", *_OF_NUMBERS}
_MOST_COUNTED = 100  # items of an array. A grammar has a rule for each


class Gemma(Format):
    signs = (_OPEN, GEMMA_QUOTE)
    openers = (_OPEN,)

    def read(self, scanner: Scanner, writer: Writer, tools: Mapping[str, Tool]) -> Steps[None]:
        yield from scanner.take(_OPEN)
        name = (yield from scanner.token(_CALL)) and (yield from scanner.whole_run(NAME))
        if name and (yield from scanner.token("{")):
            writer.start_call(name)
            yield from read_arguments(scanner, writer, "}", _CLOSE)
            if (yield from scanner.token(_CLOSE)):
                scanner.release()

    def after_openers(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> Mapping[str, str]:
        functions = " | ".join(f"{literal(_CALL + t.name)} {_Values(rules, t.parameters).rule()}" for t in tools)
        call = rules.rule(f"({functions}) {literal(_CLOSE)}")
        return {_OPEN: f"{call} ({literal(_OPEN)} {call})*" if parallel else call}


class _Values:
    """The grammar of a valid schema in Gemma's notation.

    llguidance knows only JSON, so what this cannot express, such as a string with a pattern, is written in JSON.
    """

    def __init__(self, rules: Rules, root: dict[str, Any]) -> None:
        self._rules, self._root = rules, root
        self._names: dict[int, str] = {}
        self._waiting: list[tuple[str, Any]] = []  # since references may chain too far for recursion

    def rule(self) -> str:
        start = self._name(self._root)
        while self._waiting:
            name, schema = self._waiting.pop()
            self._rules.define(name, self._body(schema) or self._rules.json(rooted(schema, self._root)))
        return start

    def _name(self, schema: Any) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = self._rules.declare()
            self._waiting.append((self._names[id(schema)], schema))
        return self._names[id(schema)]

    def _body(self, schema: Any) -> str | None:
        schema = {} if schema is True else schema
        keywords, types = schema.keys() - ANNOTATIONS, schema.get("type", _ANY_TYPE)
        types = types if isinstance(types, list) else [types]
        if keywords <= {"$ref", "type"} and "$ref" in keywords:
            found = target(schema["$ref"], self._root)
            fits = isinstance(found, dict) and ("type" not in keywords or schema["type"] == found.get("type"))
            return self._name(found) if fits else None
        if keywords == {"anyOf"}:
            return " | ".join(self._name(branch) for branch in schema["anyOf"] if branch is not False)
        if keywords - {"type"} in ({"enum"}, {"const"}):
            return self._listed(schema.get("enum", [schema.get("const")]), types)
        if not keywords <= _OF_TYPES:
            return None
        branches = [self._of_type(name, schema) for name in types]
        return " | ".join(filter(None, branches)) if all(branches) else None

    def _listed(self, values: list[Any], types: list[str]) -> str | None:
        if not all(v is None or (isinstance(v, str) and GEMMA_QUOTE not in v) for v in values):
            return None
        values = [value for value in values if ("null" if value is None else "string") in types]
        words = ["null" if value is None else f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" for value in values]
        return self._rules.terminal(any_of(words)) if words else None

    def _of_type(self, name: str, schema: dict[str, Any]) -> str | None:
        if name == "string":
            quote = literal(GEMMA_QUOTE)
            return self._rules.terminal(f"{quote} {self._rules.text_without(GEMMA_QUOTE)} {quote}")
        if name == "array":
            return self._array(schema.get("items", True), schema.get("minItems", 0), schema.get("maxItems"))
        if name == "object":
            return self._object(schema)
        return self._rules.json({"type": name, **{key: schema[key] for key in _OF_NUMBERS if key in schema}})

    def _array(self, items: Any, least: int, most: int | None) -> str | None:
        if not (items is True or isinstance(items, dict)) or most == 0 or max(least, most or 0) > _MOST_COUNTED:
            return None
        item, counts = self._name(items), f"{max(int(least) - 1, 0)},{'' if most is None else int(most) - 1}"
        more = "" if most == 1 else f'("," {item}){{{counts}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: dict[str, Any]) -> str | None:
        """Its declared properties, sorted as the template sorts them, or else any."""
        declared, required = schema.get("properties", {}), set(schema.get("required", ()))
        keys = sorted((key for key in declared if declared[key] is not False), key=str.lower)
        if not required.issubset(keys):
            return None
        if not declared and (others := schema.get("additionalProperties", True)) is not False:
            pair = f"/{PLAIN_KEY.pattern}:/ {self._name(others)}"
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        pairs = [(f"{literal(f'{spelled(key)}:')} {self._name(declared[key])}", key in required) for key in keys]
        return " ".join(['"{"', members_rule(self._rules, pairs, '","'), '"}"'])
