"""Anthropic's Messages."""

import hashlib
import secrets
from collections.abc import Iterator

from msgspec import Raw
from msgspec.json import encode

from nybble.server.answer import Answer, named_event
from nybble.server.bodies import parsed
from nybble.server.choice import Change, Choice, Delta, Part
from nybble.server.errors import ApiError, Json
from nybble.server.message_input import Conversation, MessageBody
from nybble.server.served import ServedModel

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_NO_ENDING: Json = dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container"))
_NO_USAGE = dict.fromkeys(
    ("cache_creation", "inference_geo", "output_tokens_details", "server_tool_use", "service_tier")
)


def create(served: ServedModel, given: Json, tenant: str) -> "MessageAnswer":
    body = parsed(MessageBody, given)
    options = served.options(body, tenant, max_tokens=body.max_tokens, stop=body.stop_sequences or body.stop)
    return MessageAnswer(served.name, body, served.replies(body.chat(served), body, options))


def count_tokens(served: ServedModel, given: Json, tenant: str) -> Json:
    body = parsed(Conversation, given)
    served.check_name(body.model)
    return {"input_tokens": len(served.chat_ids(body.chat(served)))}


class MessageAnswer(Answer):
    """A call's input must be an object, so it is sent once it is known to be one, unless its tool is eager."""

    def __init__(self, model: str, body: MessageBody, choices: list[Choice]) -> None:
        super().__init__(choices, body.stream)
        (self._choice,) = choices
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
        self._eager = {tool.name for tool in body.offered() if tool.eager_input_streaming}
        self._shows_thinking = not (body.thinking and body.thinking.display == "omitted")

    def whole(self, deltas: list[Delta]) -> Json:
        content = [self._block(part) for part in self._choice.parts]
        return {**self._head, "content": content, **self._ending(), "usage": self._usage()}

    def opening(self) -> Iterator[bytes]:
        yield named_event("message_start", message={**self._head, "content": [], **_NO_ENDING, "usage": self._usage()})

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
        if part.name in self._eager:
            return {"type": "input_json_delta", "partial_json": text} if step == "grow" else None
        return {"type": "input_json_delta", "partial_json": _input(part)} if step == "close" else None

    def _block(self, part: Part) -> Json:
        if part.kind == "reasoning":
            thoughts = part.text if self._shows_thinking else ""
            return _empty_block(part) | {"thinking": thoughts, "signature": _signature(part)}
        return _empty_block(part) | ({"text": part.text} if part.kind == "content" else {"input": Raw(_input(part))})

    def _ending(self) -> Json:
        finish, stop = self._choice.finish, self._choice.request.stop_string
        if finish == "stop" and stop:
            return _NO_ENDING | {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return _NO_ENDING | {"stop_reason": finish and _STOP_REASONS[finish]}

    def _usage(self) -> Json:
        request = self._choice.first_request
        return {
            "input_tokens": request.prompt_length - request.cached_tokens,
            "cache_read_input_tokens": request.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._choice.tokens,
            **_NO_USAGE,
        }


def _empty_block(part: Part) -> Json:
    if part.kind == "call":
        return {
            "type": "tool_use",
            "id": f"toolu_{part.id}",
            "name": part.name,
            "input": {},
            "caller": {"type": "direct"},
        }
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": "", "citations": None}


def _input(call: Part) -> str:
    return encode({"invalid_json": call.text}).decode() if call.is_broken else call.text


def _signature(thoughts: Part) -> str:
    """Clients need one. It is never checked, since a client may write the assistant's turns anyway."""
    return hashlib.sha256(thoughts.text.encode()).hexdigest()
