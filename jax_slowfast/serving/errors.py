"""Errors in OpenAI's shape."""

import logging
import traceback
from dataclasses import dataclass
from typing import Any

from jax_slowfast.errors import InputError

LONGEST_MESSAGE = 600
"""A message may quote the value that it refuses, which can be as long as the body."""

log = logging.getLogger(__name__)


@dataclass(eq=False)
class ApiError(Exception):
    message: str
    param: str | None = None
    """The request's field that is at fault."""
    status: int = 400
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """What the client is told. An error that is not its own goes to the log."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InputError):
            return cls(str(error), error.field, code=error.code)
        # The error's own message is left out, since it could quote a prompt.
        frames = "".join(traceback.format_tb(error.__traceback__))
        log.error("a request failed with %s, at\n%s", type(error).__name__, frames)
        return cls("the server failed on this request: see its log", status=500)

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {
                "message": self.message[:LONGEST_MESSAGE],
                "type": "rate_limit_error" if self.status == 429 else kind,
                "param": self.param and self.param[:LONGEST_MESSAGE],
                "code": self.code,
            }
        }
