"""Anthropic's Messages."""

import hashlib
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Raw
from msgspec.json import encode

from nybble.server.answer import Answer, named_event
from nybble.server.bodies import Body, Effort, Fields, Positive, Stops, parsed, unsupported
from nybble.server.choice import Change, Choice, Delta, Part
from nybble.server.errors import ApiError, Json
from nybble.server.served import Chat, ServedModel

# Claude Code starts its system prompt with a line that changes at each request, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class _Text(Fields, tag="text"):
    text: str


class _Thinking(Fields, tag="thinking"):
    thinking: str


class _RedactedThinking(Fields, tag="redacted_thinking"):
    """Only the server that wrote it can read it."""


class _ToolUse(Fields, tag="tool_use"):
    id: str
    name: str
    input: Json


class _ToolResult(Fields, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text] | None = None
    is_error: bool | None = None


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Text | _Thinking | _RedactedThinking | _ToolUse | _ToolResult]


class _Tool(Fields):
    unsupported: ClassVar[Mapping[str, object]] = {"type": "custom", "defer_loading": False, "input_examples": None}

    name: str
    input_schema: Json
    description: str = ""
    strict: bool = False
    eager_input_streaming: bool = False


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingOptions(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Positive | None = None
    display: Literal["summarized", "omitted"] | None = None


class _Format(Fields):
    type: Literal["json_schema"]
    schema: Json


class _Output(Fields):
    format: _Format | None = None
    effort: Effort | None = None


class _ContextManagement(Fields):
    edits: list[Json] = []


class _Conversation(Body, kw_only=True):
    unsupported: ClassVar[Mapping[str, object]] = {**Body.unsupported, "container": None, "mcp_servers": None, "n": 1}

    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[_Text] = ""
    tools: list[Json] = []
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingOptions | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None
    context_management: _ContextManagement | None = None

    def offered(self) -> list[_Tool]:
        return [parsed(_Tool, tool, f"tools[{i}]") for i, tool in enumerate(self.tools)]

    def chat(self, served: ServedModel) -> Chat:
        for edit in self.context_management.edits if self.context_management else ():
            if edit.get("keep") != "all":
                raise unsupported("context_management", edit)
        texts = [self.system] if isinstance(self.system, str) else [block.text for block in self.system]
        system = "\n\n".join(filter(None, (_BILLING_LINE.sub("", text) for text in texts)))
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        for i, message in enumerate(self.messages):
            messages += _translated(f"messages[{i}]", message)
        is_open = messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]

        choice, output = self.tool_choice or _ToolChoice(), self.output_config or _Output()
        wanted, thinking = output.format or self.output_format, self.thinking
        return Chat(
            messages,
            tools=[_function(tool) for tool in self.offered()],
            tool_choice={"any": "required", "tool": {"function": {"name": choice.name}}}.get(choice.type, choice.type),
            parallel=not choice.disable_parallel_tool_use,
            schema=wanted and wanted.schema,
            # This protocol's clients expect no thinking unless they ask for it.
            think=thinking.type != "disabled" if thinking else served.think or served.must_think,
            effort=output.effort,
            budget=thinking.budget_tokens if thinking else None,
            variables=self.chat_template_kwargs | ({"continue_final_message": True} if is_open else {}),
        )


class _Body(_Conversation, kw_only=True):
    max_tokens: Positive
    stop_sequences: Stops | None = None


def create(served: ServedModel, given: object, tenant: str) -> "MessageAnswer":
    body = parsed(_Body, given)
    options = served.options(body, tenant, max_tokens=body.max_tokens, stop=body.stop_sequences or body.stop)
    return MessageAnswer(served.name, body, served.replies(body.chat(served), body, options))


def count_tokens(served: ServedModel, given: object, tenant: str) -> Json:
    body = parsed(_Conversation, given)
    served.check_name(body.model)
    return {"input_tokens": len(served.chat_ids(body.chat(served)))}


def _function(tool: _Tool) -> Json:
    described = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": {**described, "strict": tool.strict}}


def _translated(place: str, message: _Message) -> Iterator[Json]:
    blocks = [_Text(message.content)] if isinstance(message.content, str) else message.content
    texts = [block.text for block in blocks if isinstance(block, _Text)]
    results = [block for block in blocks if isinstance(block, _ToolResult)]
    if message.role == "assistant":
        if results:
            raise ValueError(f"{place} is the assistant's, so it cannot have a tool_result")
        calls = [block for block in blocks if isinstance(block, _ToolUse)]
        yield {
            "role": "assistant",
            "content": "".join(texts),
            "reasoning_content": "".join(block.thinking for block in blocks if isinstance(block, _Thinking)),
            "tool_calls": [{"id": call.id, "function": {"name": call.name, "arguments": call.input}} for call in calls],
        }
        return
    if len(texts) + len(results) < len(blocks):
        raise ValueError(f"{place} has thinking or a tool_use, so its role must be 'assistant'")
    for result in results:
        content = result.content or ""
        text = content if isinstance(content, str) else "\n\n".join(block.text for block in content)
        text = f"Error: {text}" if result.is_error else text
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
    if texts or not results:
        yield {"role": message.role, "content": "\n\n".join(texts)}


class MessageAnswer(Answer):
    """A call's input must be an object, so it is sent once it is known to be one, unless its tool is eager."""

    def __init__(self, model: str, body: _Body, choices: list[Choice]) -> None:
        super().__init__(choices, body.stream)
        (self._choice,) = choices
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
        self._eager = {tool.name for tool in body.offered() if tool.eager_input_streaming}
        self._shows_thinking = not (body.thinking and body.thinking.display == "omitted")

    def whole(self, deltas: list[Delta]) -> Json:
        content = [self._block(part) for part in self._choice.parts]
        return {**self._head, "content": content, **self._ending(), "usage": self._usage()}

    def opening(self) -> Iterator[bytes]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield named_event("message_start", message={**self._head, **empty, "usage": self._usage()})

    def events(self, delta: Delta) -> Iterator[bytes]:
        for change in delta.changes:
            index = change.part.index
            if change.step == "open":
                yield named_event("content_block_start", index=index, content_block=_empty_block(change.part))
            elif news := self._news(change):
                yield named_event("content_block_delta", index=index, delta=news)
            if change.step == "close":
                yield named_event("content_block_stop", index=index)

    def keep_alive(self) -> bytes:
        return named_event("ping")

    def closing(self) -> Iterator[bytes]:
        yield named_event("message_delta", delta=self._ending(), usage=self._usage())
        yield named_event("message_stop")

    def failure(self, error: ApiError) -> Iterator[bytes]:
        yield named_event("error", error=error.for_anthropic()["error"])

    def _news(self, change: Change) -> Json | None:
        step, part, text = change
        if part.kind == "content":
            return {"type": "text_delta", "text": text} if step == "grow" else None
        if part.kind == "reasoning" and step == "close":
            return {"type": "signature_delta", "signature": _signature(part)}
        if part.kind == "reasoning":
            return {"type": "thinking_delta", "thinking": text} if self._shows_thinking else None
        if (part.name in self._eager) == (step == "grow"):
            return {"type": "input_json_delta", "partial_json": text or _input(part)}
        return None

    def _block(self, part: Part) -> Json:
        if part.kind == "reasoning":
            thoughts = part.text if self._shows_thinking else ""
            return _empty_block(part) | {"thinking": thoughts, "signature": _signature(part)}
        return _empty_block(part) | ({"text": part.text} if part.kind == "content" else {"input": Raw(_input(part))})

    def _ending(self) -> Json:
        finish, stop = self._choice.finish, self._choice.request.stop_string
        if finish == "stop" and stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": finish and _STOP_REASONS[finish], "stop_sequence": None}

    def _usage(self) -> Json:
        request = self._choice.first_request
        return {
            "input_tokens": request.prompt_length - request.cached_tokens,
            "cache_read_input_tokens": request.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._choice.tokens,
        }


def _empty_block(part: Part) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{part.id}", "name": part.name, "input": {}}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _input(call: Part) -> str:
    return encode({"invalid_json": call.text}).decode() if call.is_broken else call.text


def _signature(thoughts: Part) -> str:
    """Clients need one. It is never checked, since a client may write the assistant's turns anyway."""
    return hashlib.sha256(thoughts.text.encode()).hexdigest()
