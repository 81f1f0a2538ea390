"""What all requests share: the model, the queue's limit, the worker threads and the metrics."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from jax_slowfast.serving.api.choices import Usage
from jax_slowfast.serving.dispatcher import Dispatcher
from jax_slowfast.serving.errors import ApiError
from jax_slowfast.serving.model import ServedModel

Value = TypeVar("Value")
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    """The figures at /metrics, for Prometheus."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "slowfast_requests",
            "Requests for completions by status, which is 499 if the client left",
            ["status"],
            registry=self.registry,
        )
        self._tokens = Counter(
            "slowfast_tokens", "Tokens of answered requests", ["kind"], registry=self.registry
        )
        self._steps, self._passes = (
            Counter(f"slowfast_{name}", text, ["preset"], registry=self.registry)
            for name, text in [
                ("steps", "The sampler's steps, summed over the answers"),
                ("passes", "Forward passes, summed over the answers that shared them"),
            ]
        )
        self.first_text, self._duration = (
            Histogram(f"slowfast_{name}_seconds", text, buckets=SECONDS, registry=self.registry)
            for name, text in [
                ("time_to_first_text", "From a request's arrival to its first text"),
                ("request_duration", "From a request's arrival to the end of its answers"),
            ]
        )
        self._sequences = Gauge(
            "slowfast_sequences",
            "Sequences that have a slot, or wait for one",
            ["preset", "state"],
            registry=self.registry,
        )

    def count(self, preset: str, usage: Usage, seconds: float) -> None:
        """A request that was answered."""
        self._duration.observe(seconds)
        self._tokens.labels("prompt").inc(usage.prompt_tokens)
        self._tokens.labels("completion").inc(usage.completion_tokens)
        self._steps.labels(preset).inc(usage.steps)
        self._passes.labels(preset).inc(usage.passes)

    def observe(self, model: ServedModel) -> None:
        for preset, engine in model.engines.items():
            self._sequences.labels(preset, "running").set(engine.running)
            self._sequences.labels(preset, "waiting").set(engine.waiting)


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
        self.scoring, self.decoding, self.writing = Worker(), Worker(), Worker()

    def start(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    @property
    def dispatcher(self) -> Dispatcher:
        if self._dispatcher is None:
            raise ApiError("the model is still loading", status=503, code="not_ready")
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
