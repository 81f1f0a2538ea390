"""Takes a request for a completion from its body to its last chunk."""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from jax_slowfast.engine.request import Result
from jax_slowfast.engine.sequence import Output, Sequence
from jax_slowfast.serving.dispatcher import Mailbox
from jax_slowfast.serving.errors import ApiError
from jax_slowfast.serving.logprobs import Token
from jax_slowfast.serving.query import Query, read_query
from jax_slowfast.serving.replies import Choice, Json, envelope, usage_of
from jax_slowfast.serving.service import Service
from jax_slowfast.serving.transport import Reply, read_body, while_connected

CLIENT_LEFT = 499


@dataclass(frozen=True)
class Endpoint:
    """An ASGI application, since it must see the client leave while nothing is being sent."""

    service: Service
    chat: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, status = Request(scope, receive), 200
        exchange = _Exchange(self.service, reply := Reply(request, send))
        try:
            with self.service.places(1):
                body = await read_body(request)
                await while_connected(receive, exchange.answer(body, self.chat))
        except ClientDisconnect:
            status = CLIENT_LEFT
        except Exception as cause:
            error = ApiError.of(cause)
            status = error.status
            await reply.refuse(error)
        self.service.metrics.requests.labels(status).inc()


class _Exchange:
    def __init__(self, service: Service, reply: Reply) -> None:
        self._service, self._reply, self._began = service, reply, time.perf_counter()

    async def answer(self, body: bytes, chat: bool) -> None:
        service, model = self._service, self._service.model
        query = await service.encoding(read_query, body, chat)
        preset = model.preset_for(query)
        if query.choices > service.max_queue:  # After a 429, the client would try again in vain.
            raise ApiError(f"{query.choices} answers are over --max-queue {service.max_queue}", "n")
        preparing = service.constraining if query.constraint_field else service.encoding
        with service.places(query.choices - 1):
            sequences = await preparing(model.sequences, query, preset)
            choices = await self._choices(query, sequences)
            running = [] if query.length == 0 else sequences
            with service.dispatcher.mailbox(preset, running) as mailbox:
                await preparing(service.dispatcher.submit, preset, running)
                send = self._stream if query.stream else self._whole
                await send(query, choices, self._entries(query, choices, mailbox))

    async def _choices(self, query: Query, sequences: list[Sequence]) -> list[Choice]:
        service, model = self._service, self._service.model
        scored: list[list[Token]] = [[] for _ in query.requests]
        if model.scorer and query.echo and query.logprobs:
            prompts = [sequence.prompt for sequence in sequences[:: query.n]]
            scored = [await service.scoring(model.scorer.score, prompt) for prompt in prompts]
        choices = (
            Choice(index, sequence, query, model.generator.detokenizer, scored[sequence.index])
            for index, sequence in enumerate(sequences)
        )
        return await service.decoding(list, choices)

    async def _entries(
        self, query: Query, choices: list[Choice], mailbox: Mailbox
    ) -> AsyncIterator[Json]:
        """The choices' entries as they come, until every answer has ended."""
        service, metrics = self._service, self._service.metrics
        by_sequence, is_first = {choice.sequence: choice for choice in choices}, True

        def update(outputs: list[Output]) -> list[Json]:
            entries = (by_sequence[output.sequence].update(output) for output in outputs)
            return [*filter(None, entries)]

        if query.length == 0:
            for choice in choices:
                yield choice.finish(Result(index=0, id=0, finish_reason="length"))
        while not all(choice.result for choice in choices):
            entries = await service.decoding(update, await mailbox.take())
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
        ended = sorted([entry async for entry in entries], key=lambda entry: entry["index"])
        head = envelope(query, self._service.model.name)
        await self._reply.whole(head | {"choices": ended, "usage": usage_of(choices)})

    async def _stream(
        self, query: Query, choices: list[Choice], entries: AsyncIterator[Json]
    ) -> None:
        reply, head = self._reply, envelope(query, self._service.model.name)
        head |= {"usage": None} if query.include_usage else {}
        await reply.open_stream()
        if query.chat:
            for choice in choices:
                await reply.event(head | {"choices": [choice.opening()]})
        async for entry in entries:
            await reply.event(head | {"choices": [entry]})
        if query.include_usage:
            await reply.event(head | {"choices": [], "usage": usage_of(choices)})
        await reply.close_stream()
