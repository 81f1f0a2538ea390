"""The routes, and who may use them."""

import base64
import hashlib
import hmac
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from jax_slowfast.serving.errors import ApiError
from jax_slowfast.serving.exchange import Endpoint
from jax_slowfast.serving.records import ID_HEADER, Recorder
from jax_slowfast.serving.service import Service
from jax_slowfast.serving.transport import error_response, json_response

OPEN_PATHS = ("/", "/health", "/live")
PROBES = frozenset(["/health", "/live", "/metrics"])
FOREIGN_HOST = (
    "without --api-key, this server answers only to localhost or its address, "
    "and the Host header names something else"
)


def build_app(
    service: Service, api_key: str | None, on_loopback: bool, origins: Sequence[str]
) -> ASGIApp:
    """`origins` are the web sites whose pages may call it."""
    routes = _routes(service)
    app: ASGIApp = Starlette(
        routes=routes, exception_handlers={ApiError: _refuse, HTTPException: _refuse}
    )
    app = Guard(app, api_key, on_loopback)
    if origins:  # Outside the guard, since a browser's preflight has no key.
        app = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[ID_HEADER, "Retry-After"],
        )
    return Recorder(app, frozenset(route.path for route in routes), PROBES)


def _routes(service: Service) -> list[Route]:
    html = files(__package__).joinpath("page.html").read_text("utf-8")

    async def page(_: Request) -> Response:
        return HTMLResponse(html, headers={"Content-Security-Policy": _policy(html)})

    async def health(request: Request) -> Response:
        _ = service.model  # It raises a 503 while the model loads.
        return json_response({"status": "ok"})

    async def live(_: Request) -> Response:
        return json_response({"status": "ok"})

    async def models(_: Request) -> Response:
        return json_response({"object": "list", "data": service.model.cards()})

    async def model(request: Request) -> Response:
        return json_response(service.model.card(request.path_params["name"]))

    async def metrics(_: Request) -> Response:
        service.metrics.observe(service.model)
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return [
        Route("/", page),
        Route("/health", health),
        Route("/live", live),
        Route("/metrics", metrics),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/completions", Endpoint(service, "completions"), methods=["POST"]),
        Route("/v1/chat/completions", Endpoint(service, "chat"), methods=["POST"]),
        Route("/v1/responses", Endpoint(service, "responses"), methods=["POST"]),
    ]


@dataclass(frozen=True)
class Guard:
    app: ASGIApp
    api_key: str | None
    on_loopback: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = None if scope["path"] in OPEN_PATHS else self._refusal(Headers(scope=scope))
        if error:
            scope["record"].refused(error)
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


async def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        request.scope["record"].refused(refusal := ApiError.of(error))
        return error_response(refusal)
    message = f"{error.detail}: {request.method} {request.scope['path']}"
    response = error_response(ApiError(message, status=error.status_code))
    response.headers.update(error.headers or {})
    return response


def _policy(html: str) -> str:
    """The page may run only its own script, and reach only this server."""
    script = html.partition("<script>")[2].partition("</script>")[0]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"
    )
