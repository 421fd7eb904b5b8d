"""The routes."""

import time
from datetime import UTC, datetime

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nybble._checks import show
from nybble.server import chat, completions, messages, responses, tokens
from nybble.server.endpoint import Endpoint, Handler, json_response
from nybble.server.errors import ApiError, Json
from nybble.server.guards import Access, Guard, refusal
from nybble.server.served import ServedModel
from nybble.server.traffic import Traffic

_HANDLERS: dict[str, Handler] = {
    "/v1/chat/completions": chat.create,
    "/v1/completions": completions.create,
    "/v1/responses": responses.create,
    "/v1/messages": messages.create,
    "/v1/messages/count_tokens": messages.count_tokens,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}


def application(served: ServedModel, traffic: Traffic, access: Access) -> Starlette:
    card = _model_card(served)

    async def models(_: Request) -> Response:
        page = {"has_more": False, "first_id": served.name, "last_id": served.name}
        return json_response({"object": "list", "data": [card], **page})

    async def model(request: Request) -> Response:
        served.check_name(request.path_params["name"])
        return json_response(card)

    async def tokenizer_info(_: Request) -> Response:
        return json_response(tokens.info(served))

    async def health(_: Request) -> Response:
        if (await traffic.engine.status()).fault:
            raise ApiError(503, "the device has failed; restart the server")
        return json_response({"status": "ok"})

    async def load(_: Request) -> Response:
        return json_response({"load": traffic.load})

    async def metrics(_: Request) -> Response:
        status = await traffic.engine.status()
        return Response(traffic.metrics.text(status.statistics), media_type=CONTENT_TYPE_LATEST)

    routes = [Route(path, Endpoint(handler, served, traffic), methods=["POST"]) for path, handler in _HANDLERS.items()]
    routes += [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/tokenizer_info", tokenizer_info),
        Route("/health", health),
        Route("/get_load", load),
        Route("/metrics", metrics),
    ]
    cors = Middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    middleware = [*([cors] if access.origins else []), Middleware(Guard, access)]
    handlers = dict.fromkeys((ApiError, HTTPException, Exception), _error)
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)


def _model_card(served: ServedModel) -> Json:
    """It has the fields of both OpenAI's and Anthropic's."""
    now = int(time.time())
    openai = {"id": served.name, "object": "model", "created": now, "owned_by": "nybble"}
    anthropic = {"type": "model", "display_name": served.name, "created_at": datetime.fromtimestamp(now, UTC)}
    return {**openai, **anthropic, "lifecycle": "active", "max_model_len": served.context}


async def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"there is no {request.method} {show(request.scope['path'])}")
    return refusal(request.scope, error if isinstance(error, ApiError) else ApiError(500, "the server failed"))
