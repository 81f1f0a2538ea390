"""The routes."""

import base64
import hashlib
from importlib.resources import files

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from jax_slowfast.serving.errors import ApiError
from jax_slowfast.serving.exchange import Endpoint
from jax_slowfast.serving.service import Service
from jax_slowfast.serving.transport import error_response, json_response


def build_app(service: Service) -> Starlette:
    html = files(__package__).joinpath("page.html").read_text("utf-8")

    async def page(_: Request) -> Response:
        return HTMLResponse(html, headers={"Content-Security-Policy": _policy(html)})

    async def health(_: Request) -> Response:
        service.check_ready()
        return json_response({"status": "ok"})

    async def models(_: Request) -> Response:
        return json_response({"object": "list", "data": [service.model.card()]})

    async def model(request: Request) -> Response:
        service.model.check_name(request.path_params["name"])
        return json_response(service.model.card())

    async def metrics(_: Request) -> Response:
        service.metrics.observe(service.model)
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = [
        Route("/", page),
        Route("/health", health),
        Route("/metrics", metrics),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/completions", Endpoint(service, chat=False), methods=["POST"]),
        Route("/v1/chat/completions", Endpoint(service, chat=True), methods=["POST"]),
    ]
    return Starlette(routes=routes, exception_handlers={ApiError: _refuse, HTTPException: _refuse})


async def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(ApiError.of(error))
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
