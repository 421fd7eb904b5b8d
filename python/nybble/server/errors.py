"""Errors, in the form that each protocol's clients read."""

from typing import Any

from nybble._checks import one_line

Json = dict[str, Any]

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_OPENAI_TYPES = _TYPES | {500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: object, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(one_line(message))
        self.status, self.code, self.param = status, code, param
        self.headers = _HEADERS.get(status, {})

    def for_openai(self) -> Json:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


def too_long(size: int, limit: int, unit: str) -> ApiError:
    """Agents shorten their history when they see this code, or these words."""
    return ApiError(400, f"prompt is too long: {size} {unit} > {limit} maximum", code="context_length_exceeded")
