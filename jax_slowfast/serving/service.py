"""What all requests share: the model, the queue's limit, the worker threads and the metrics."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from jax_slowfast.serving.dispatcher import Dispatcher
from jax_slowfast.serving.errors import ApiError
from jax_slowfast.serving.metrics import Metrics
from jax_slowfast.serving.model import ServedModel

Value = TypeVar("Value")


class Worker:
    """A thread for work that would hold up the event loop."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)

    async def __call__(self, function: Callable[..., Value], *arguments: Any) -> Value:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))


class Service:
    """It refuses requests until `start`."""

    def __init__(self, max_queue: int) -> None:
        self.metrics, self.max_queue, self._queued = Metrics(), max_queue, 0
        self._dispatcher: Dispatcher | None = None
        # One for each kind of work, so that a slow schema holds up no plain request or stream.
        self.encoding, self.constraining = Worker(), Worker()
        self.scoring, self.decoding = Worker(), Worker()

    def start(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def check_ready(self) -> None:
        if self._dispatcher is None:
            raise ApiError("the model is still loading", status=503, code="not_ready")

    @property
    def dispatcher(self) -> Dispatcher:
        self.check_ready()
        assert self._dispatcher
        return self._dispatcher

    @property
    def model(self) -> ServedModel:
        return self.dispatcher.model

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """In the queue, which counts every answer that is running or waiting."""
        if self._queued + count > self.max_queue:
            message = f"the queue is full: --max-queue allows {self.max_queue} answers at a time"
            raise ApiError(message, status=429, code="queue_full")
        self._queued += count
        try:
            yield
        finally:
            self._queued -= count
