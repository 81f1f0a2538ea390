"""Gives each request an id, and a line in the log that holds nothing of its prompt or answer."""

import json
import logging
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jax_slowfast.serving.errors import ApiError

ID_HEADER = "X-Request-Id"
LONGEST_VALUE = 64

log = logging.getLogger(__name__)


@dataclass
class Record:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    began: float = field(default_factory=time.perf_counter)
    status: int | None = None
    """That of the headers, unless a stream then fails or its client leaves."""
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.began

    def refused(self, error: ApiError) -> None:
        """Without the error's message, which may quote the request."""
        self.status = error.status
        self.notes |= {"field": error.param, "code": error.code}


@dataclass(frozen=True)
class Recorder:
    """Puts a `Record` in the scope. It names only known paths, since a URL may hold a secret."""

    app: ASGIApp
    paths: frozenset[str]
    probes: frozenset[str]
    """Paths that monitors ask for all the time, which only the debug level shows."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope["record"] = Record()

        async def with_the_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[ID_HEADER] = record.id
                record.status = message["status"]
            await send(message)

        try:
            await self.app(scope, receive, with_the_id)
        finally:
            path, status = scope["path"], record.status or 500
            line = {"id": record.id, "method": scope["method"]}
            line |= {"path": path if path in self.paths else None, "status": status}
            line |= record.notes | {"seconds": record.seconds}
            level = logging.ERROR if status == 500 else logging.INFO
            level = logging.DEBUG if path in self.probes else level
            log.log(level, " ".join(f"{k}={_shown(v)}" for k, v in line.items() if v is not None))


def _shown(value: Any) -> str:
    """A client chooses the name of an unknown field, which must not pass for more of the log."""
    if isinstance(value, float):
        return f"{value:.3f}"
    text = str(value)[:LONGEST_VALUE]
    is_plain = text.isascii() and text.replace("_", "").replace("/", "").isalnum()
    return text if is_plain else json.dumps(text)
