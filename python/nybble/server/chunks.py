"""What OpenAI's chat completions and completions have in common: choices, usage and the frame of a stream."""

import secrets
import time
from collections.abc import Iterator
from typing import Annotated, ClassVar

from msgspec import Meta

from nybble.server.answer import Answer, data_event
from nybble.server.bodies import Body, Fields
from nybble.server.choice import Choice
from nybble.server.errors import ApiError, Json
from nybble.server.served import ServedModel

_DONE = b"data: [DONE]\n\n"
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class StreamOptions(Fields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChoicesBody(Body, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    stream_options: StreamOptions | None = None


class ChunkedAnswer(Answer):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, served: ServedModel, body: ChoicesBody, choices: list[Choice]) -> None:
        super().__init__(choices, body.stream)
        self._text, self._per_prompt = served.text, body.n
        self._stream_options = body.stream_options or StreamOptions()
        self._before = served.text.encode("a")[-1:]  # SentencePiece drops the space of a token that comes first
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": served.name,
        }

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def closing(self) -> Iterator[bytes]:
        if self._stream_options.include_usage:
            yield data_event(self._with_usage([]))
        yield _DONE

    def failure(self, error: ApiError) -> Iterator[bytes]:
        yield data_event(error.for_openai())
        yield _DONE

    def _chunk(self, choice: Json) -> bytes:
        if self._stream_options.continuous_usage_stats:
            return data_event(self._with_usage([choice], is_final=False))
        return data_event({**self._head, "choices": [choice]})

    def _with_usage(self, choices: list[Json], *, is_final: bool = True) -> Json:
        prompts = [choice.request for choice in self.choices[:: self._per_prompt]]
        read, written = sum(request.prompt_length for request in prompts), self._completion_tokens()
        usage: Json = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        if is_final:
            usage["prompt_tokens_details"] = {"cached_tokens": sum(request.cached_tokens for request in prompts)}
            usage["completion_tokens_details"] = {"reasoning_tokens": sum(c.reasoning_tokens for c in self.choices)}
        return {**self._head, "choices": choices, "usage": usage}

    def _completion_tokens(self) -> int:
        return sum(choice.tokens for choice in self.choices)

    def _spelled(self, token: int) -> tuple[str, bytes]:
        """A token that is no whole characters is named by its bytes, so that no two look alike."""
        data = self._text.token_bytes(token, self._before)
        try:
            return data.decode(), data
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)
