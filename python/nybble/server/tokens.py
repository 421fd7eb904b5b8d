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
    model: str = ""
    add_special_tokens: bool = True


class _Tokens(Fields):
    tokens: Annotated[list[int], Meta(max_length=1 << 20)]
    model: str = ""


def tokenize(served: ServedModel, given: object, tenant: str) -> Json:
    if isinstance(given, dict) and "messages" in given:
        chat = parsed(ChatBody, given)
        served.check_name(chat.model)
        ids = served.chat_ids(chat.chat())
    else:
        body = parsed(_Text, given)
        served.check_name(body.model)
        ids = served.prompt_ids(body.prompt) if body.add_special_tokens else served.bare_ids(body.prompt)
    return {"tokens": ids, "count": len(ids), "max_model_len": served.context}


def detokenize(served: ServedModel, given: object, tenant: str) -> Json:
    body = parsed(_Tokens, given)
    served.check_name(body.model)
    return {"prompt": served.model.detokenize(body.tokens)}


def info(served: ServedModel) -> Json:
    return {**served.text._special, "model_max_length": served.context}
