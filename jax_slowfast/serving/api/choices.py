"""From a sequence's outputs to what is new for its client, in whichever format that takes."""

import json
import uuid
from collections.abc import Sequence as Items
from typing import Any, NamedTuple

from jax_slowfast.engine.request import Result, ToolCall
from jax_slowfast.engine.sequence import Output, Sequence
from jax_slowfast.engine.text.detokenizer import Detokenizer, Message
from jax_slowfast.serving.api.logprobs import Token, answer_tokens
from jax_slowfast.serving.api.query import Query
from jax_slowfast.serving.errors import ApiError

MASK = "░"

Json = dict[str, Any]


class Call(NamedTuple):
    place: int
    """Among its answer's calls."""
    id: str
    name: str
    arguments: str

    @classmethod
    def of(cls, place: int, call: ToolCall) -> "Call":
        arguments = json.dumps(call["arguments"], ensure_ascii=False)
        return cls(place, f"call_{uuid.uuid4().hex[:24]}", call["name"], arguments)


class Delta(NamedTuple):
    """What has been added to an answer. Without a stream, the only one is the whole answer."""

    choice: int
    is_first: bool
    text: str
    reasoning: str = ""
    calls: Items[Call] = ()
    canvas: list[str | None] | None = None
    settled: str = ""
    """Beside a canvas: the answer's text as far as it is final, without any thought."""
    result: Result | None = None
    """Only in the last, as are the tokens if they were asked for."""
    tokens: list[Token] | None = None


class Choice:
    """One answer, and how much of it the client has been sent."""

    def __init__(
        self,
        index: int,
        sequence: Sequence,
        query: Query,
        detokenizer: Detokenizer,
        prompt_tokens: Items[Token] = (),
    ) -> None:
        self.index, self.sequence, self._query = index, sequence, query
        self._detokenizer, self._prompt_tokens = detokenizer, prompt_tokens
        self._echo, self._sent, self._has_begun = "", [0, 0, 0], False
        if query.echo:
            prompt = query.requests[sequence.index].prompt
            self._echo = prompt or detokenizer.tokenizer.decode(sequence.prompt)
        self.result: Result | None = None

    def update(self, output: Output) -> Delta | None:
        """What there is to send after this output, if anything."""
        sequence, state, _ = output
        if not state.running:
            return self.finish(self._detokenizer.result(output))
        if self._query.diffusing:
            *_, frame = self._detokenizer.frames(output)
            pieces = self._detokenizer.tokenizer.pieces(frame.token_ids)
            text = "".join(MASK if piece is None else piece for piece in pieces)
            return self._delta(self._echo + text, canvas=pieces, settled=frame.text)
        unsent = self._unsent(self._detokenizer.so_far(sequence, state))
        return self._delta(*unsent) if any(unsent) else None

    def finish(self, result: Result) -> Delta:
        if result.error:
            # An error with a code comes of the request, and a client should not simply try again.
            status = 400 if result.error_code else 500
            raise ApiError(result.error, status=status, code=result.error_code)
        self.result, tokens = result, None
        if self._query.logprobs:
            thoughts, tools = self.sequence.thoughts, self.sequence.tools
            own = answer_tokens(self._detokenizer.tokenizer, result, thoughts, tools)
            tokens = [*self._prompt_tokens, *own]
        whole = Message(result.text, result.reasoning_content or "", result.tool_calls or [])
        return self._delta(*self._unsent(whole), result=result, tokens=tokens)

    def _unsent(self, message: Message) -> tuple[str, str, list[Call]]:
        parts = self._echo + message.text, message.reasoning_content, message.tool_calls
        (text, reasoning, calls), sent = parts, self._sent
        # While a character is incomplete, some decoders garble the bytes before it too.
        self._sent = [*map(max, sent, map(len, parts))]
        new = [Call.of(place, calls[place]) for place in range(sent[2], len(calls))]
        return text[sent[0] :], reasoning[sent[1] :], new

    def _delta(self, *parts: Any, **more: Any) -> Delta:
        is_first, self._has_begun = not self._has_begun, True
        return Delta(self.index, is_first, *parts, **more)


class Usage(NamedTuple):
    """Of a request. A prompt counts once, however many answers it has."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    steps: int = 0
    passes: int = 0

    @classmethod
    def of(cls, choices: Items[Choice]) -> "Usage":
        ended = [(choice.sequence.thoughts, choice.result) for choice in choices if choice.result]
        return cls(
            sum(choice.sequence.context_length for choice in choices if not choice.sequence.sample),
            sum(result.tokens for _, result in ended),
            sum(sum(each.inside(r.token_ids[: r.tokens])) for each, r in ended if each),
            sum(result.steps for _, result in ended),
            sum(result.passes for _, result in ended),
        )
