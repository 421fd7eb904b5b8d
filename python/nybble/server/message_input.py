"""The body of Anthropic's Messages, and its translation into a chat."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from nybble.server.bodies import Body, Effort, Fields, Positive, Stops, parsed, unsupported
from nybble.server.errors import Json
from nybble.server.served import Chat, ServedModel

# Claude Code starts its system prompt with a line that changes at each request, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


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
    edits: list[Json] | None = None


class Conversation(Body, kw_only=True):
    unsupported: ClassVar[Mapping[str, object]] = {**Body.unsupported, "container": None, "mcp_servers": None}

    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: Positive | None = None
    stop_sequences: Stops | None = None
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
        for edit in (self.context_management and self.context_management.edits) or ():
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


class MessageBody(Conversation, kw_only=True):
    max_tokens: Positive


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
