"""Takes a request for a completion from its body to its last chunk."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from jax_slowfast.engine.request import Result
from jax_slowfast.engine.sequence import Output
from jax_slowfast.serving.dispatcher import Dispatcher, Mailbox
from jax_slowfast.serving.errors import ApiError
from jax_slowfast.serving.logprobs import Token
from jax_slowfast.serving.metrics import Metrics
from jax_slowfast.serving.query import Query, read_query
from jax_slowfast.serving.replies import Choice, Json, envelope, usage_of
from jax_slowfast.serving.transport import (
    EventStream,
    error_response,
    json_response,
    read_body,
    while_connected,
)

CLIENT_LEFT = 499
Value = TypeVar("Value")


class Service:
    """What the requests share. It refuses them until `start`."""

    def __init__(self, max_queue: int) -> None:
        self.metrics, self._max_queue, self._queued = Metrics(), max_queue, 0
        self._dispatcher: Dispatcher | None = None
        # A thread for each kind of work, so that a slow schema holds up no plain request or stream.
        self.encoding, self.constraining, self.scoring, self.decoding = (
            partial(_run_on, ThreadPoolExecutor(1)) for _ in range(4)
        )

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

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """In the queue, which counts every answer that is running or waiting."""
        if self._queued + count > self._max_queue:
            message = f"the queue is full: --max-queue allows {self._max_queue} answers at a time"
            raise ApiError(message, status=429, code="queue_full")
        self._queued += count
        try:
            yield
        finally:
            self._queued -= count

    def check_size(self, query: Query) -> None:
        """A 429 would have the client try again, for what can never fit."""
        if query.choices > self._max_queue:
            message = f"{query.choices} answers are more than the --max-queue of {self._max_queue}"
            raise ApiError(message, "n")


@dataclass(frozen=True)
class Endpoint:
    """An ASGI application, since it must see the client leave while nothing is being sent."""

    service: Service
    chat: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(self.service, Request(scope, receive), send)
        try:
            with self.service.places(1):
                body = await read_body(exchange.request)
                ended = await while_connected(receive, exchange.answer(body, self.chat))
            status = 200 if ended else CLIENT_LEFT
        except ClientDisconnect:
            status = CLIENT_LEFT
        except Exception as cause:
            error = ApiError.of(cause)
            status = error.status
            await exchange.refuse(error)
        self.service.metrics.requests.labels(status).inc()


class _Exchange:
    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self.request, self._service, self._send = request, service, send
        self._events, self._began = EventStream(send), time.perf_counter()

    async def answer(self, body: bytes, chat: bool) -> None:
        service, dispatcher = self._service, self._service.dispatcher
        query = await service.encoding(read_query, body, chat=chat)
        preset = dispatcher.model.preset_for(query)
        service.check_size(query)
        with ExitStack() as stack:
            stack.enter_context(service.places(query.choices - 1))
            choices = await self._choices(query, preset)
            sequences = [] if query.max_tokens == 0 else [each.sequence for each in choices]
            mailbox = stack.enter_context(dispatcher.mailbox(preset, sequences))
            await service.encoding(dispatcher.submit, preset, sequences)
            reply = self._stream if query.stream else self._whole
            await reply(query, choices, self._entries(query, choices, mailbox))

    async def refuse(self, error: ApiError) -> None:
        if self._events.is_open:
            await self._events.write(error.body)
            await self._events.close()
        else:
            await error_response(error)(self.request.scope, self.request.receive, self._send)

    async def _choices(self, query: Query, preset: str) -> list[Choice]:
        service, model = self._service, self._service.dispatcher.model
        preparing = service.constraining if query.is_constrained else service.encoding
        sequences = await preparing(model.sequences, query, preset)
        scored: list[list[Token]] = [[] for _ in query.requests]
        if model.scorer and query.echo and query.logprobs:
            firsts = sequences[:: query.n]
            scored = [await service.scoring(model.scorer.score, each.prompt) for each in firsts]
        choices = (
            Choice(index, each, query, model.generator.detokenizer, scored[each.index])
            for index, each in enumerate(sequences)
        )
        return await service.decoding(list, choices)

    async def _entries(
        self, query: Query, choices: list[Choice], mailbox: Mailbox
    ) -> AsyncIterator[Json]:
        """The choices' entries as they come, until every answer has ended."""
        service, metrics = self._service, self._service.metrics
        by_sequence, is_first = {each.sequence: each for each in choices}, True

        def update(outputs: list[Output]) -> list[Json]:
            unfinished = (each for each in outputs if not by_sequence[each.sequence].result)
            return [*filter(None, (by_sequence[each.sequence].update(each) for each in unfinished))]

        for choice in choices if query.max_tokens == 0 else ():
            yield choice.finish(Result(index=0, id=0, finish_reason="length"))
        while not all(each.result for each in choices):
            entries = await service.decoding(update, await mailbox.take())
            for entry in entries:
                if entry["finish_reason"]:  # After a stop string, the sequence is still running.
                    service.dispatcher.release(choices[entry["index"]].sequence)
            if entries and is_first:
                metrics.first_text.observe(time.perf_counter() - self._began)
                is_first = False
            for entry in entries:
                yield entry
        metrics.duration.observe(time.perf_counter() - self._began)
        for kind in ("prompt", "completion"):
            metrics.tokens.labels(kind).inc(usage_of(choices)[f"{kind}_tokens"])

    async def _whole(
        self, query: Query, choices: list[Choice], entries: AsyncIterator[Json]
    ) -> None:
        ended = sorted([each async for each in entries], key=lambda each: each["index"])
        reply = envelope(query, self._service.dispatcher.model.name)
        response = json_response(reply | {"choices": ended, "usage": usage_of(choices)})
        await response(self.request.scope, self.request.receive, self._send)

    async def _stream(
        self, query: Query, choices: list[Choice], entries: AsyncIterator[Json]
    ) -> None:
        chunk = envelope(query, self._service.dispatcher.model.name)
        chunk |= {"usage": None} if query.include_usage else {}
        await self._events.open()
        for choice in choices if query.chat else ():
            await self._events.write(chunk | {"choices": [choice.opening()]})
        async for entry in entries:
            await self._events.write(chunk | {"choices": [entry]})
        if query.include_usage:
            await self._events.write(chunk | {"choices": [], "usage": usage_of(choices)})
        await self._events.close()


async def _run_on(
    thread: ThreadPoolExecutor, function: Callable[..., Value], *arguments: Any, **keywords: Any
) -> Value:
    return await asyncio.wrap_future(thread.submit(function, *arguments, **keywords))
