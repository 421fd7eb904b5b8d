"""Who may call: holders of a key, and no web page that has not been allowed."""

import hmac
import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from nybble._checks import show
from nybble.server.endpoint import json_response
from nybble.server.errors import ApiError

_KEYLESS = ("/health", "/get_load")  # routers send no key to these


@dataclass(frozen=True)
class Access:
    keys: Sequence[str] = ()
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not all(re.fullmatch(r"[!-~]+", key) for key in self.keys):
            raise ValueError("an API key must be one or more visible ASCII characters")
        for origin in self.origins:
            if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
                raise ValueError(f"{show(origin)} is no origin, such as 'http://localhost:3000'")

    def tenant(self, path: str, headers: Headers) -> str:
        """Raises unless the request may pass. Tenants share no cached prefixes, since timing would reveal them."""
        if (origin := headers.get("origin")) is not None and origin not in self.origins:
            raise ApiError(403, f"pages of {show(origin)} may not call this server; see --allow-origin")
        if not self.keys:
            self._check_host(headers.get("host", ""))
        return self._key_number(headers) if self.keys and path not in _KEYLESS else ""

    def _check_host(self, header: str) -> None:
        """A page can point its own name at this machine, and is then of the same origin. It would not have a key."""
        host = re.sub(r":\d*$", "", header).strip("[]").lower()
        if host not in ("localhost", *map(str.lower, self.hosts)):
            try:
                ipaddress.ip_address(host)
            except ValueError:
                raise ApiError(403, f"Host is {show(host)}, which is not this server's; see --allow-host") from None

    def _key_number(self, headers: Headers) -> str:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for offered in (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            matches = [hmac.compare_digest(offered.encode(), key.encode()) for key in self.keys]
            if any(matches):
                return str(matches.index(True))
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")


@dataclass
class Guard:
    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            scope["tenant"] = self.access.tenant(scope["path"], Headers(scope=scope))
        except ApiError as error:
            return await refusal(scope, error)(scope, receive, send)
        return await self.app(scope, receive, send)


def refusal(scope: Scope, error: ApiError) -> Response:
    is_anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
    return json_response(error.for_anthropic() if is_anthropic else error.for_openai(), error.status, error.headers)
