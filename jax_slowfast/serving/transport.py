"""Connections, with bodies in, and JSON or server-sent events out."""

import asyncio
import json
from collections.abc import Coroutine, Iterable
from functools import partial
from typing import Any

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from jax_slowfast.serving.errors import ApiError

LARGEST_BODY = 4 * 2**20
BODY_SECONDS = 60
"""A client that stalls would otherwise keep its place in the queue, and hold up a shutdown."""
STALL_SECONDS, STOPPING_SECONDS = 30, 5
"""How long a client may leave its reply unread or its request unsent, and after SIGTERM."""
ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        # Its own access log is off, since a mistaken client may put its prompt or key in the URL.
        # uvicorn's own log_config would close every handler that the process already has.
        http: Any = partial(Connection, self)
        options: Any = {"lifespan": "off", "ws": "none", "access_log": False, "log_config": None}
        super().__init__(uvicorn.Config(app, http=http, **options))


class Connection(H11Protocol):
    """Cuts off a client that keeps the server waiting, for which uvicorn would wait for ever."""

    _waited, _is_stopping = 0, False
    _progress: object = None

    def __init__(self, owner: HttpServer, **options: Any) -> None:
        super().__init__(**options)
        self._owner = owner

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._look_again()
        if self._owner.should_exit:  # uvicorn tells only those that are there when it stops.
            self.shutdown()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._waited, self._is_stopping = 0, True
        super().shutdown()

    def look(self) -> None:
        """Counts one second. The time that the model takes never counts against a client."""
        unsent, cycle = self.transport.get_write_buffer_size(), self.cycle
        is_between_requests = not cycle or cycle.response_complete
        if self._is_stopping:  # Progress earns no more time, or a trickle would hold the process.
            self._waited += bool(unsent or is_between_requests or cycle.more_body)
        elif self._progress == (cycle, unsent) and (unsent or is_between_requests):
            self._waited += 1
        else:
            self._waited, self._progress = 0, (cycle, unsent)
        if self._waited >= (STOPPING_SECONDS if self._is_stopping else STALL_SECONDS):
            self.transport.abort()  # `close` would wait until all is sent.
        else:
            self._look_again()

    def _look_again(self) -> None:
        self._timer = self.loop.call_later(1, self.look)


async def read_body(request: Request) -> bytes:
    # Another site's page cannot send this type without a preflight, which needs --allow-origin.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise ApiError("the Content-Type header must be application/json", status=415)
    too_large = ApiError(f"the body is over the limit of {LARGEST_BODY:,} bytes", status=413)
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > LARGEST_BODY:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"the body took over {BODY_SECONDS} seconds to come", status=408) from None
    return bytes(body)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """If the client leaves, cancels the work and raises `ClientDisconnect`."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
    await asyncio.wait([working])
    if working.cancelled():
        raise ClientDisconnect
    working.result()


def json_response(body: Any, status: int = 200) -> Response:
    return Response(_json(body), status, ADVICE.get(status), "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body, error.status)


class Reply:
    """To one request: a whole body, or else a stream of events."""

    def __init__(self, request: Request, send: Send) -> None:
        self._request, self._send = request, send

    async def whole(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    async def open_stream(self) -> None:
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # Or nginx would hold the chunks back.
        ]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def event(self, event: Any) -> None:
        name = f"event: {event['type']}\n" if "type" in event else ""
        body = f"{name}data: {_json(event)}\n\n".encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def close_stream(self, last_events: Iterable[Any]) -> None:
        for event in last_events:
            await self.event(event)
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def _json(value: Any) -> str:
    """In ASCII, since some clients split a stream at Unicode's other line breaks too."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
