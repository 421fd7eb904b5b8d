"""How one checkpoint writes tools, calls and reasoning. This is all that a server needs to know of its family."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nybble._checks import show
from nybble.text import Text
from nybble.text.conversation import Conversations
from nybble.text.grammar import Grammar, Rules, objection
from nybble.text.habits import find_habits
from nybble.text.replies import Parser, find_format
from nybble.text.replies.harmony import Harmony
from nybble.text.replies.layout import Answers, Layout
from nybble.text.replies.reasoning import find_tags
from nybble.text.replies.tagged import Tagged
from nybble.text.schemas import answer_schema
from nybble.text.template import Message
from nybble.text.tools import Tool, checked_tools, chosen
from nybble.text.turns import is_harmony

_KEPT_GRAMMARS = 8


class Dialect:
    """Messages, tools and ``tool_choice`` have the form of OpenAI's chat completions. Any thread may call any method.

    For each request::

        ids = text.encode_chat(*dialect.prompt(messages, tools, options))
        grammar = dialect.grammar(ids, vocab_size, stop_tokens, tools=tools, tool_choice=choice, json_schema=schema)
        parser = dialect.parser(ids, tools, json_answer=schema is not None)  # one for each reply

    Bad input raises ValueError or TypeError, in one line.
    """

    def __init__(self, text: Text, templates: Mapping[str, str]) -> None:
        self._text = text
        sources = "".join(templates.values())
        call_format = find_format(templates.get("tool_use", templates.get("default", "")))
        self._layout: Layout = Harmony() if is_harmony(sources) else Tagged(find_tags(sources), call_format)
        self._conversations = Conversations(text, call_format, find_habits(sources))
        self._compiled = functools.lru_cache(_KEPT_GRAMMARS)(Grammar)  # a batch, or an agent, repeats its schemas

    def prompt(
        self, messages: Sequence[object], tools: Sequence[object] = (), options: Mapping[str, Any] | None = None
    ) -> tuple[list[Message], dict[str, Any]]:
        """The messages and template options for `Text.encode_chat`, in a form that this template renders in full.

        `messages` may have the roles system, developer, user, assistant and tool, in any order. `options` are further
        variables for the template, such as ``enable_thinking``. Raises ValueError if the template cannot show the
        tools, or the calls in the messages.
        """
        self._checked(tools)
        return self._conversations.prompt(messages, tools, options or {})

    def parser(self, prompt_ids: Sequence[int], tools: Sequence[object] = (), *, json_answer: bool = False) -> Parser:
        """A parser for one reply to this prompt. Without `tools`, nothing is a call.

        `json_answer` says that the request has a schema, so that no string within the answer is taken for a call.
        """
        return self._layout.parser(self._text.open_turn(prompt_ids), self._checked(tools), json_answer)

    def grammar(
        self,
        prompt_ids: Sequence[int],
        vocab_size: int,
        stop_tokens: Collection[int],
        *,
        tools: Sequence[object] = (),
        tool_choice: object = "auto",
        parallel: bool = True,
        json_schema: object = None,
    ) -> Grammar | None:
        """The grammar of a reply to this prompt, or None if the request leaves it free. Reasoning is always free.

        Args:
            prompt_ids: The prompt, whose end says whether the model is thinking.
            vocab_size: The width of the logits.
            stop_tokens: The tokens that end a reply.
            tools: The arguments of a ``strict`` one always follow its schema.
            tool_choice: "auto", "none", "required" or ``{"function": {"name": ...}}``, which makes exactly one call.
            parallel: Whether a reply may make several calls.
            json_schema: What an answer must follow, if it is not a call. ``{"type": "object"}`` is any object.
        """
        offered = self._checked(tools)
        allowed, required = chosen(offered, tool_choice)
        parallel = parallel and isinstance(tool_choice, str)
        schema = None if json_schema is None else answer_schema("json_schema", json_schema)
        any_call = tool_choice == "auto" and parallel and not any(tool.strict for tool in allowed)
        turn = self._text.open_turn(prompt_ids)
        if schema is None and (any_call or not offered) and not self._layout.needs_grammar(turn):
            return None

        rules = Rules()
        answers = Answers(
            prose=schema is None and not required,
            json=None if schema is None or required else rules.json(schema),
            calls=[_enforced(tool, required) for tool in allowed],
            parallel=parallel,
            offered=offered,
        )
        return self.compiled(rules.source(self._layout.rule(rules, turn, answers)), vocab_size, stop_tokens)

    def starts_reasoning(self, prompt_ids: Sequence[int]) -> bool:
        """Whether any reply to this prompt starts with reasoning."""
        return self._layout.starts_reasoning(self._text.open_turn(prompt_ids))

    @property
    def end_of_reasoning(self) -> str:
        """What is added to reasoning that is cut short, so that the model answers."""
        return self._layout.end_of_reasoning

    def compiled(self, source: str, vocab_size: int, stop_tokens: Collection[int]) -> Grammar:
        return self._compiled(self._text.vocabulary(vocab_size, stop_tokens), source)

    def _checked(self, tools: Sequence[object]) -> dict[str, Tool]:
        if tools and not self._layout.has_calls:
            raise ValueError(
                "tools are offered, but the model's chat template has no format of calls that nybble knows"
            )
        return checked_tools(tools)


def _enforced(tool: Tool, required: bool) -> Tool:
    """The tool with the schema that its calls are held to. A call that the model was made to write gets that help."""
    if tool.strict and (reason := objection(tool.parameters)):
        raise ValueError(f"the schema of the strict tool {show(tool.name)} cannot be enforced: {reason}")
    if tool.strict or (required and not objection(tool.parameters)):
        return tool
    return tool._replace(parameters={"type": "object"})
