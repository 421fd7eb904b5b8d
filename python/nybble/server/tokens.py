"""The tokenizer's routes, in vLLM's form."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from msgspec import Meta

from nybble.server.bodies import Fields, parsed
from nybble.server.chat import ChatBody
from nybble.server.errors import Json
from nybble.server.served import ServedModel


class _Text(Fields):
    unsupported: ClassVar[Mapping[str, object]] = {"return_token_strs": False}

    prompt: str
    add_special_tokens: bool = True


class _Tokens(Fields):
    tokens: Annotated[list[int], Meta(max_length=1 << 20)]


def tokenize(served: ServedModel, given: Json, tenant: str) -> Json:
    given = _with_model(served, given)
    if "messages" in given:
        ids = served.chat_ids(parsed(ChatBody, given).chat())
    else:
        body = parsed(_Text, given)
        ids = served.prompt_ids(body.prompt) if body.add_special_tokens else served.bare_ids(body.prompt)
    return {"tokens": ids, "count": len(ids), "max_model_len": served.context}


def detokenize(served: ServedModel, given: Json, tenant: str) -> Json:
    return {"prompt": served.model.detokenize(parsed(_Tokens, _with_model(served, given)).tokens)}


def info(served: ServedModel) -> Json:
    return {**served.text.special, "model_max_length": served.context}


def _with_model(served: ServedModel, given: Json) -> Json:
    """These routes need not name it."""
    served.check_name(given.get("model") or served.name)
    return given | {"model": served.name}
