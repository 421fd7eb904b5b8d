"""The body of OpenAI's Responses, and its translation into a chat."""

from collections.abc import Iterator, Mapping
from typing import ClassVar, Literal, NamedTuple

from nybble.server.bodies import Body, Effort, Fields, Positive, parsed, unsupported
from nybble.server.errors import Json
from nybble.server.served import Chat

_MOST_REPEATED = 1 << 22  # characters of namespaces, which each of their functions shows


class _Text(Fields):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class _Message(Fields):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[_Text]


class _Reasoning(Fields):
    content: list[_Text] = []
    summary: list[_Text] = []


class _Call(Fields):
    call_id: str
    name: str
    arguments: str
    namespace: str = ""


class _Result(Fields):
    call_id: str
    output: str | list[_Text]


class _Function(Fields):
    unsupported: ClassVar[Mapping[str, object]] = {"type": "function", "defer_loading": False}

    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class _Namespace(Fields):
    name: str
    tools: list[Json]
    description: str = ""


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = ""
    schema: Json | None = None
    strict: bool = False


class _TextOptions(Fields):
    unsupported: ClassVar[Mapping[str, object]] = {"verbosity": "medium"}

    format: Json = {}


class _ReasoningOptions(Fields):
    effort: Effort | None = None


class Offered(NamedTuple):
    """A function, which the model knows by its name behind that of its namespace."""

    namespace: str
    function: _Function

    @property
    def full_name(self) -> str:
        return _full_name(self.namespace, self.function.name)

    def described(self) -> Json:
        own = self.function
        return {
            "name": self.full_name,
            "description": own.description,
            "parameters": own.parameters,
            "strict": own.strict,
        }


class ResponseBody(Body, kw_only=True):
    # fmt: off
    unsupported: ClassVar[Mapping[str, object]] = {
        **Body.unsupported, "background": False, "context_management": None, "conversation": None,
        "previous_response_id": None, "prompt": None,
    }
    # fmt: on

    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: list[Json] = []
    tool_choice: str | dict[str, str | None] = "auto"
    parallel_tool_calls: bool = True
    text: Json = {}
    reasoning: _ReasoningOptions | None = None
    include: list[str] = []
    metadata: dict[str, str] = {}

    def offered(self) -> Iterator[Offered]:
        """Codex offers web search unasked. Only a hosted API can run that, so the model is not told of it."""
        repeated = 0
        for i, tool in enumerate(self.tools):
            if tool.get("type") == "namespace":
                group = parsed(_Namespace, tool, f"tools[{i}]")
                repeated += (len(group.name) + len(group.description)) * len(group.tools)
                if repeated > _MOST_REPEATED:
                    raise ValueError(
                        f"the namespaces' functions repeat more than {_MOST_REPEATED:,} characters of them"
                    )
                for j, member in enumerate(group.tools):
                    function = parsed(_Function, member, f"tools[{i}].tools[{j}]")
                    function.description = "\n\n".join(filter(None, [group.description, function.description]))
                    yield Offered(group.name, function)
            elif not str(tool.get("type")).startswith("web_search"):
                yield Offered("", parsed(_Function, tool, f"tools[{i}]"))

    def format(self) -> _Format:
        return parsed(_Format, parsed(_TextOptions, self.text, "text").format, "text.format")

    def chat(self) -> Chat:
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "message.output_text.logprobs")
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for i, item in enumerate(
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        ):
            _add(messages, item, f"input[{i}]")
        for turn in (message for message in messages if message["role"] == "assistant"):
            turn |= {key: "\n\n".join(filter(None, turn[key])) for key in ("content", "reasoning_content")}
        wanted = self.format()
        if wanted.type == "json_schema" and wanted.schema is None:
            raise ValueError("text.format has the type 'json_schema', so it must have a schema")
        return Chat(
            messages,
            tools=[{"type": "function", "function": tool.described()} for tool in self.offered()],
            tool_choice=self._choice(),
            parallel=self.parallel_tool_calls,
            schema={"json_schema": wanted.schema, "json_object": {"type": "object"}}.get(wanted.type),
            effort=self.reasoning.effort if self.reasoning else None,
            variables=self.chat_template_kwargs,
        )

    def _choice(self) -> str | Json:
        if isinstance(self.tool_choice, str):
            return self.tool_choice
        name = parsed(_Function, self.tool_choice, "tool_choice").name
        return {"function": {"name": _full_name(self.tool_choice.get("namespace"), name)}}


def _add(messages: list[Json], item: Json, place: str) -> None:
    match item.get("type") or "message":
        case "message":
            message = parsed(_Message, item, place)
            if message.role == "assistant":
                _turn(messages)["content"].append(_joined(message.content, ""))
            else:
                messages.append({"role": message.role, "content": _joined(message.content, "\n\n")})
        case "reasoning":
            thoughts = parsed(_Reasoning, item, place)
            _turn(messages)["reasoning_content"].append(_joined(thoughts.content or thoughts.summary, ""))
        case "function_call":
            call = parsed(_Call, item, place)
            function = {"name": _full_name(call.namespace, call.name), "arguments": call.arguments}
            _turn(messages)["tool_calls"].append({"id": call.call_id, "function": function})
        case "function_call_output":
            result = parsed(_Result, item, place)
            messages.append({"role": "tool", "tool_call_id": result.call_id, "content": _joined(result.output, "\n\n")})
        case other:
            raise unsupported(f"{place}.type", other)


def _turn(messages: list[Json]) -> Json:
    """The assistant's message, which all of its items in a row make up. Its texts are lists until the end."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": [], "reasoning_content": [], "tool_calls": []})
    return messages[-1]


def _joined(content: str | list[_Text], separator: str) -> str:
    return content if isinstance(content, str) else separator.join(part.text for part in content)


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name
