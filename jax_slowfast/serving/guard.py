"""Decides who may ask."""

import hmac
import ipaddress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from jax_slowfast.serving.errors import ApiError
from jax_slowfast.serving.transport import error_response

OPEN_PATHS = ("/", "/health")
FOREIGN_HOST = (
    "without --api-key, this server answers only to localhost or its address, "
    "and the Host header names something else"
)


@dataclass(frozen=True)
class Guard:
    app: ASGIApp
    api_key: str | None
    on_loopback: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = None if scope["path"] in OPEN_PATHS else self._refusal(Headers(scope=scope))
        await (error_response(error) if error else self.app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if self.api_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode("latin-1"), self.api_key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                message = "the API key is missing or wrong: send it as Authorization: Bearer KEY"
                return ApiError(message, status=401, code="invalid_api_key")
        elif self.on_loopback and not _is_own_name(headers.get("host", "localhost")):
            return ApiError(FOREIGN_HOST, status=403)
        return None


def _is_own_name(host: str) -> bool:
    """Any other name could be a web site's, which has pointed it here (DNS rebinding)."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.lower() == "localhost"
    return True
