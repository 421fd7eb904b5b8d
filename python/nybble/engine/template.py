"""Chat templates, in the Jinja dialect that transformers defined, and in a sandbox since they come with checkpoints."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nybble._checks import one_line, show


def render(source: str, messages: Sequence[object], variables: Mapping[str, Any]) -> str:
    """The prompt that asks for the assistant's next message."""
    checked = [_message(f"prompt[{i}]", message) for i, message in enumerate(messages)]
    defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
    try:
        return _compile(source).render({**defaults, **variables, "messages": checked})
    except Exception as error:  # a template is a program, and may fail in any way
        raise ValueError(f"the chat template failed on this prompt: {one_line(error)}") from error


def _message(name: str, message: object) -> Mapping[str, Any]:
    if not isinstance(message, Mapping):
        raise TypeError(f"{name} is {show(message)}, but a message must be a dict with a role and content")
    if not isinstance(message.get("role"), str):
        raise ValueError(f"{name} is {show(message)}, but a message needs a role, such as 'user'")
    content = message.get("content")
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return message
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        return {**message, "content": "".join(part["text"] for part in content)}
    raise TypeError(f"{name}'s content is {show(content)}, but must be text")


class _Generation(Extension):
    """``{% generation %}`` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (declared by the base class)

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    jinja.filters["tojson"] = _to_json
    return jinja.from_string(source, {"raise_exception": _fail, "strftime_now": lambda f: datetime.now().strftime(f)})
