"""OpenAI's chat completions."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

from nybble.server.bodies import Effort, Fields, Positive, Ranks, parsed, unsupported
from nybble.server.choice import Change, Choice, Delta, Part
from nybble.server.chunks import ChoicesBody, ChunkedAnswer, finite
from nybble.server.errors import Json
from nybble.server.served import Chat, ServedModel


class _Schema(Fields):
    schema: Json


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class ChatBody(ChoicesBody, kw_only=True):
    # fmt: off
    unsupported: ClassVar[Mapping[str, object]] = {
        **ChoicesBody.unsupported, "add_special_tokens": False, "audio": None, "enable_thinking": None,
        "function_call": "none", "functions": None, "include_reasoning": True, "modalities": ["text"],
        "think": None, "verbosity": "medium",
    }
    # fmt: on

    messages: list[Json]
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: _Format | None = None
    reasoning_effort: Effort | None = None
    logprobs: bool = False
    top_logprobs: Ranks = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    web_search_options: Any = None

    def chat(self) -> Chat:
        if self.web_search_options is not None:  # even an empty object asks for a search
            raise unsupported("web_search_options", self.web_search_options)
        for i, message in enumerate(self.messages):
            for key in ("audio", "function_call"):
                if message.get(key):
                    raise unsupported(f"messages[{i}].{key}", message[key])
        variables = dict(self.chat_template_kwargs)
        if self.continue_final_message:
            variables["continue_final_message"] = True
        elif not self.add_generation_prompt:
            variables["add_generation_prompt"] = False
        calls = self.tools, self.tool_choice, self.parallel_tool_calls
        return Chat(self.messages, *calls, self._schema(), effort=self.reasoning_effort, variables=variables)

    def _schema(self) -> Json | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return {"type": "object"}
        if wanted.json_schema is None:
            raise ValueError("response_format has the type 'json_schema', so it must have json_schema.schema")
        return wanted.json_schema.schema


def create(served: ServedModel, given: Json, tenant: str) -> "ChatAnswer":
    body = parsed(ChatBody, given)
    if body.top_logprobs and not body.logprobs:
        raise ValueError("top_logprobs is given, so logprobs must be true")
    most, ranks = body.max_completion_tokens or body.max_tokens, body.top_logprobs if body.logprobs else None
    options = served.options(body, tenant, max_tokens=most, logprobs=ranks)
    return ChatAnswer(served, body, served.replies(body.chat(), body, options, body.n))


class ChatAnswer(ChunkedAnswer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def whole(self, deltas: list[Delta]) -> Json:
        return self._with_usage([self._whole_choice(choice) for choice in self.choices])

    def opening(self) -> Iterator[bytes]:
        return (self._delta(choice.index, {"role": "assistant", "content": ""}) for choice in self.choices)

    def events(self, delta: Delta) -> Iterator[bytes]:
        logprobs = self._logprobs(delta.choice, delta.start, delta.start + len(delta.pieces))
        news = [_news(change) for change in delta.changes if change.step == "grow" or _starts_call(change)]
        for i, each in enumerate(news or ([{}] if logprobs and logprobs["content"] else [])):
            yield self._delta(delta.choice.index, each, None if i else logprobs)
        if delta.finish:
            yield self._delta(delta.choice.index, {}, finish=delta.finish)

    def _delta(self, index: int, news: Json, logprobs: Json | None = None, finish: str | None = None) -> bytes:
        return self._chunk({"index": index, "delta": news, "logprobs": logprobs, "finish_reason": finish})

    def _whole_choice(self, choice: Choice) -> Json:
        def joined(kind: str) -> str:
            return "".join(part.text for part in choice.parts if part.kind == kind)

        message: Json = {"role": "assistant", "content": joined("content"), "refusal": None, "annotations": []}
        if thoughts := joined("reasoning"):
            message |= _reasoning(thoughts)
        if calls := [_call(part, part.text) for part in choice.parts if part.kind == "call"]:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        logprobs = self._logprobs(choice, 0, choice.tokens)
        return {"index": choice.index, "message": message, "logprobs": logprobs, "finish_reason": choice.finish}

    def _logprobs(self, choice: Choice, start: int, end: int) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            name, data = self._spelled(token)
            return {"token": name, "logprob": finite(logprob), "bytes": list(data)}

        options = choice.request.options
        if options.logprobs is None:
            return None
        content = [
            {**entry(token, logprob), "top_logprobs": [entry(*other) for other in top.items()]}
            for token, logprob, top in choice.request.logprobs[start:end]
            if token not in options.stop_tokens
        ]
        return {"content": content, "refusal": None}


def _starts_call(change: Change) -> bool:
    return change.step == "open" and change.part.kind == "call"


def _news(change: Change) -> Json:
    step, part, text = change
    if part.kind == "call":
        call = _call(part, "") if step == "open" else {"function": {"arguments": text}}
        return {"tool_calls": [{"index": part.call_index, **call}]}
    return {"content": text} if part.kind == "content" else _reasoning(text)


def _reasoning(text: str) -> Json:
    return {"reasoning_content": text, "reasoning": text}  # clients differ on the name


def _call(part: Part, arguments: str) -> Json:
    return {"id": f"call_{part.id}", "type": "function", "function": {"name": part.name, "arguments": arguments}}
