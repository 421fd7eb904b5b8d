"""Reading a request's JSON into typed fields, and the fields that all protocols share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request

from nybble._checks import show
from nybble.server.errors import ApiError, Json

_LARGEST_BODY = 16 << 20
_MOST_BRACKETS = 1_000_000  # decoding holds the GIL, and 16 MiB of empty arrays would stop every stream for a second

Positive = Annotated[int, Meta(ge=1)]
Ranks = Annotated[int, Meta(ge=0, le=20)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Stop = Annotated[str, Meta(max_length=256)]
Stops = Annotated[list[Stop], Meta(max_length=64)]

_Fields = TypeVar("_Fields", bound="Fields")


class Fields(Struct, kw_only=True):
    """A JSON object. Null counts as absent, and keys that are neither fields nor `unsupported` are passed over."""

    unsupported: ClassVar[Mapping[str, object]] = {}
    """Keys that would change the reply, each with the value at which it does not. Nor does it when it is empty.

    A field of the same name wins.
    """


class Body(Fields, kw_only=True):
    """What every protocol may say of sampling. The unsupported keys are other servers', and other protocols'."""

    # fmt: off
    unsupported: ClassVar[Mapping[str, object]] = {
        "allowed_token_ids": None, "bad_words": None, "best_of": 1, "chat_template": None, "documents": None,
        "dry_multiplier": 0, "dynatemp_range": 0, "ebnf": None, "grammar": None, "guided_choice": None,
        "guided_grammar": None, "guided_json": None, "guided_regex": None, "include_stop_str_in_output": False,
        "json_schema": None, "length_penalty": 1, "logits_processors": None, "lora_path": None, "max_new_tokens": None,
        "min_tokens": 0, "mirostat": 0, "moderation": None, "n_predict": -1, "no_repeat_ngram_size": 0,
        "no_stop_trim": False, "prompt_embeds": None, "prompt_logprobs": None, "regex": None, "repeat_penalty": 1,
        "return_token_ids": False, "return_tokens_as_token_ids": False, "separate_reasoning": True,
        "structured_outputs": None, "tfs_z": 1, "thinking_token_budget": None, "top_a": 0,
        "truncate_prompt_tokens": None, "typical_p": 1, "use_beam_search": False, "xtc_probability": 0,
        "min_new_tokens": 0, "stop_regex": None,

        "echo": False, "instructions": None, "logprobs": False, "max_completion_tokens": None,
        "max_output_tokens": None, "max_tokens": None, "n": 1, "output_config": None, "parallel_tool_calls": True,
        "reasoning": None, "reasoning_effort": None, "response_format": {"type": "text"}, "stop_sequences": None,
        "system": None, "text": None, "thinking": None, "tools": None, "top_logprobs": 0,
    }
    # fmt: on

    model: str
    stream: bool = False
    temperature: float | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], Meta(max_length=1024)] = {}
    seed: int | None = None
    stop: Stop | Stops | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    chat_template_kwargs: Json = {}


async def read(request: Request) -> bytearray:
    """A web page can post a form or plain text anywhere without asking, but not JSON."""
    if (kind := request.headers.get("content-type", "").partition(";")[0].strip().lower()) != "application/json":
        raise ApiError(415, f"Content-Type is {show(kind)}, but must be 'application/json'")
    declared, data = int(request.headers.get("content-length", 0)), bytearray()
    _check_size(declared)
    async for chunk in request.stream():
        data += chunk
        _check_size(len(data))
    return data


def decoded(data: bytearray) -> Json:
    if data.count(b"[") + data.count(b"{") > _MOST_BRACKETS:
        raise ApiError(413, f"the body has more than the limit of {_MOST_BRACKETS:,} opening brackets and braces")
    try:
        return msgspec.json.decode(data, type=Json)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"the body is not a JSON object: {error}") from None


def parsed(kind: type[_Fields], value: Json, place: str = "") -> _Fields:
    """`place` is the path to `value`, for errors."""
    value = {key: item for key, item in value.items() if item is not None}
    for key in sorted(value.keys() & kind.unsupported.keys() - {*kind.__struct_fields__}):
        if value[key] not in (kind.unsupported[key], "", [], {}):
            raise unsupported(f"{place}.{key}".lstrip("."), value[key])
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        reason, _, path = str(error).partition(" - at `$")
        param = f"{place}{path.rstrip('`')}".lstrip(".") or None
        raise ApiError(400, f"{param or 'the body'} is invalid: {reason[:200]}", param=param) from None


def unsupported(param: str, value: Any) -> ApiError:
    message = f"{param} is {show(value)}, which this server does not support"
    return ApiError(400, message, code="unsupported_parameter", param=param)


def _check_size(size: int) -> None:
    if size > _LARGEST_BODY:
        raise ApiError(413, f"the body is larger than the limit of {_LARGEST_BODY >> 20} MiB")
