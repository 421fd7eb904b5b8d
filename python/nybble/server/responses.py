"""OpenAI's Responses. Nothing is stored, so each request brings the whole conversation."""

import secrets
import time
from collections.abc import Iterator
from itertools import count

from msgspec.structs import asdict

from nybble.layers import Sampling
from nybble.server.answer import Answer, named_event
from nybble.server.bodies import parsed
from nybble.server.choice import Choice, Delta, Part
from nybble.server.errors import ApiError, Json
from nybble.server.response_input import ResponseBody
from nybble.server.served import ServedModel

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}
_REPEATED = ("instructions", "metadata", "tool_choice", "parallel_tool_calls", "max_output_tokens")
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
_FIXED = {"store": False, "background": False, "truncation": "disabled", "service_tier": "default", "top_logprobs": 0}
# fmt: off
_NULL = (
    "completed_at", "error", "incomplete_details", "usage",
    "previous_response_id", "max_tool_calls", "safety_identifier", "prompt_cache_key",
)
# fmt: on


def create(served: ServedModel, given: Json, tenant: str) -> "ResponseAnswer":
    body = parsed(ResponseBody, given)
    options = served.options(body, tenant, max_tokens=body.max_output_tokens)
    return ResponseAnswer(served.name, body, served.replies(body.chat(), body, options))


class ResponseAnswer(Answer):
    def __init__(self, model: str, body: ResponseBody, choices: list[Choice]) -> None:
        super().__init__(choices, body.stream)
        (self._choice,) = choices
        self._tools = {tool.full_name: tool for tool in body.offered()}
        self._numbers = count()
        self._head = _begun(model, body, self._choice.request.options.sampling)

    def whole(self, deltas: list[Delta]) -> Json:
        choice, request = self._choice, self._choice.first_request
        usage = {
            "input_tokens": request.prompt_length,
            "input_tokens_details": {"cached_tokens": request.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": choice.tokens,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": request.prompt_length + choice.tokens,
        }
        response = {**self._head, "output": [self._item(part, is_done=True) for part in choice.parts], "usage": usage}
        if choice.finish == "length":
            return response | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response | {"status": "completed", "completed_at": int(time.time())}

    def opening(self) -> Iterator[bytes]:
        yield self._event("created", response=self._head)
        yield self.keep_alive()

    def events(self, delta: Delta) -> Iterator[bytes]:
        for step, part, text in delta.changes:
            place: Json = {"item_id": _item_id(part), "output_index": part.index}
            place |= {} if part.kind == "call" else {"content_index": 0}
            scores: Json = {"logprobs": []} if part.kind == "content" else {}
            if step == "grow":
                yield self._event(f"{_STREAMS[part.kind]}.delta", **place, delta=text, **scores)
            elif step == "open":
                yield self._event("output_item.added", output_index=part.index, item=self._item(part, is_done=False))
                if part.kind != "call":
                    yield self._event("content_part.added", **place, part=_content(part, ""))
            else:
                item = self._item(part, is_done=True)
                whole = {"name": item["name"], "arguments": part.text} if part.kind == "call" else {"text": part.text}
                yield self._event(f"{_STREAMS[part.kind]}.done", **place, **whole, **scores)
                if part.kind != "call":
                    yield self._event("content_part.done", **place, part=_content(part, part.text))
                yield self._event("output_item.done", output_index=part.index, item=item)

    def keep_alive(self) -> bytes:
        return self._event("in_progress", response=self._head)  # Codex does not count a comment as a sign of life

    def closing(self) -> Iterator[bytes]:
        response = self.whole([])
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Iterator[bytes]:
        failed = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        yield self._event("failed", response=self._head | failed)

    def _event(self, kind: str, /, **data: object) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **data)

    def _item(self, part: Part, *, is_done: bool) -> Json:
        was_cut = self._choice.finish == "length" and part is self._choice.parts[-1] and part.kind != "call"
        status = "in_progress" if not is_done else "incomplete" if was_cut or part.is_broken else "completed"
        item: Json = {"id": _item_id(part), "status": status}
        if part.kind == "call":
            item |= {"type": "function_call", "call_id": f"call_{part.id}", "name": part.name}
            if (tool := self._tools.get(part.name)) and tool.namespace:
                item |= {"namespace": tool.namespace, "name": tool.function.name}
            return item | {"arguments": part.text if is_done else ""}
        item["content"] = [_content(part, part.text)] if is_done else []
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}


def _begun(model: str, body: ResponseBody, sampling: Sampling) -> Json:
    """A response before it has any output. Most of it repeats the request."""
    wanted = body.format()
    shown_format = {"type": wanted.type} if wanted.schema is None else {**asdict(wanted), "description": None}
    return {
        "id": f"resp_{secrets.token_hex(12)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
        "tools": [{"type": "function", **tool.described()} for tool in body.offered()],
        "text": {"format": shown_format},
        "reasoning": {"effort": body.reasoning and body.reasoning.effort, "summary": None},
        **{name: getattr(body, name) for name in _REPEATED},
        **{name: getattr(sampling, name) for name in _SAMPLING},
        **_FIXED,
        **dict.fromkeys(_NULL),
    }


def _item_id(part: Part) -> str:
    return f"{_ID_PREFIXES[part.kind]}_{part.id}"


def _content(part: Part, text: str) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
