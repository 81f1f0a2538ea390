"""Takes a request for a completion from its body to its last chunk."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from jax_slowfast.engine.request import Result
from jax_slowfast.engine.sequence import Output, Sequence
from jax_slowfast.serving.api import responses
from jax_slowfast.serving.api.choices import Choice, Delta, Usage
from jax_slowfast.serving.api.completions import CompletionWriter
from jax_slowfast.serving.api.logprobs import Token
from jax_slowfast.serving.api.query import Query, read_fields, read_query
from jax_slowfast.serving.dispatcher import Mailbox
from jax_slowfast.serving.errors import ApiError
from jax_slowfast.serving.records import Record
from jax_slowfast.serving.service import Service
from jax_slowfast.serving.transport import (
    Reply,
    error_response,
    json_response,
    read_body,
    while_connected,
)

CLIENT_LEFT = 499

Api = Literal["completions", "chat", "responses"]
Writer = CompletionWriter | responses.ResponseWriter


@dataclass(frozen=True)
class Endpoint:
    """An ASGI application, since it must see the client leave while nothing is being sent."""

    service: Service
    api: Api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, record = Request(scope, receive), scope["record"]
        exchange = _Exchange(self.service, self.api, Reply(request, send), record)
        try:
            with self.service.places(1):
                body = await read_body(request)
                await while_connected(receive, exchange.answer(body))
        except ClientDisconnect:
            record.status = CLIENT_LEFT
        except Exception as cause:
            error = ApiError.of(cause)
            if self.api == "responses" and error.code != "unsupported_parameter":
                error.param = responses.FIELDS.get(str(error.param), error.param)
            await exchange.refuse(error)
            record.refused(error)
        self.service.metrics.requests.labels(record.status).inc()


class _Exchange:
    def __init__(self, service: Service, api: Api, reply: Reply, record: Record) -> None:
        self._service, self._api, self._reply, self._record = service, api, reply, record
        self._streaming: Writer | None = None

    async def answer(self, body: bytes) -> None:
        service, model = self._service, self._service.model
        query, writer = await service.encoding(self._read, body)
        preset = self._record.notes["preset"] = model.preset_for(query)
        if query.choices > service.max_queue:  # After a 429, the client would try again in vain.
            raise ApiError(f"{query.choices} answers are over --max-queue {service.max_queue}", "n")
        preparing = service.constraining if query.is_constrained else service.encoding
        with service.places(query.choices - 1):
            sequences = await preparing(model.sequences, query, preset)
            choices = await self._choices(query, sequences)
            running = [] if query.length == 0 else sequences
            with service.dispatcher.mailbox(preset, running) as mailbox:
                await preparing(service.dispatcher.submit, preset, running)
                await self._send(query, writer, choices, self._deltas(query, choices, mailbox))

    async def refuse(self, error: ApiError) -> None:
        if self._streaming:  # Its status has been sent.
            await self._reply.close_stream(self._streaming.failure_events(error))
        else:
            await self._reply.whole(error_response(error))

    def _read(self, body: bytes) -> tuple[Query, Writer]:
        fields, are_responses = read_fields(body), self._api == "responses"
        translated = responses.as_chat(fields) if are_responses else fields
        query = read_query(translated, chat=self._api != "completions")
        head = query, query.model or self._service.model.name, self._record.id
        if are_responses:
            return query, responses.ResponseWriter(*head, fields)
        return query, CompletionWriter(*head)

    async def _choices(self, query: Query, sequences: list[Sequence]) -> list[Choice]:
        service, model = self._service, self._service.model
        scored: list[list[Token]] = [[] for _ in query.requests]
        if model.scorer and query.echo and query.logprobs:
            prompts, top = (
                [sequence.prompt for sequence in sequences[:: query.n]],
                query.top_logprobs,
            )
            scored = [await service.scoring(model.score, prompt, top) for prompt in prompts]
        choices = (
            Choice(index, sequence, query, model.generator.detokenizer, scored[sequence.index])
            for index, sequence in enumerate(sequences)
        )
        return await service.decoding(list, choices)

    async def _deltas(
        self, query: Query, choices: list[Choice], mailbox: Mailbox
    ) -> AsyncIterator[Delta]:
        """As they come, until every answer has ended."""
        service, record = self._service, self._record
        by_sequence = {choice.sequence: choice for choice in choices}

        def update(outputs: list[Output]) -> list[Delta]:
            return [*filter(None, (by_sequence[each.sequence].update(each) for each in outputs))]

        record.notes["prompt_tokens"] = Usage.of(choices).prompt_tokens
        if query.length == 0:
            for choice in choices:
                yield choice.finish(Result(index=0, id=0, finish_reason="length"))
        while not all(choice.result for choice in choices):
            deltas = await service.decoding(update, await mailbox.take())
            if deltas and "first_text_seconds" not in record.notes:
                record.notes["first_text_seconds"] = record.seconds
                service.metrics.first_text.observe(record.seconds)
            for delta in deltas:
                yield delta

    async def _send(
        self, query: Query, writer: Writer, choices: list[Choice], deltas: AsyncIterator[Delta]
    ) -> None:
        reply = self._reply
        if not query.stream:
            ended = sorted([delta async for delta in deltas], key=lambda delta: delta.choice)
            body = await self._service.writing(writer.whole, ended, self._counted(choices))
            await reply.whole(await self._service.writing(json_response, body))
            return
        await reply.open_stream()
        self._streaming = writer
        async for delta in deltas:
            for event in writer.events(delta):
                await reply.event(event)
        await reply.close_stream(writer.last_events(self._counted(choices)))

    def _counted(self, choices: list[Choice]) -> Usage:
        usage, record = Usage.of(choices), self._record
        record.notes |= usage._asdict() | {"reasoning_tokens": usage.reasoning_tokens or None}
        self._service.metrics.count(record.notes["preset"], usage, record.seconds)
        return usage
