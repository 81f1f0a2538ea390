"""From a sequence's outputs to OpenAI's choices, chunks and usage."""

import time
import uuid
from collections.abc import Sequence as Items
from itertools import accumulate
from typing import Any

from jax_slowfast.engine.request import Result
from jax_slowfast.engine.sequence import Output, Sequence
from jax_slowfast.engine.text.detokenizer import Detokenizer
from jax_slowfast.serving.errors import ApiError
from jax_slowfast.serving.logprobs import Token, answer_tokens
from jax_slowfast.serving.query import Query

MASK = "░"

Json = dict[str, Any]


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
        self._echo, self._sent = "", 0
        if query.echo:
            prompt = query.requests[sequence.index].prompt
            self._echo = prompt or detokenizer.tokenizer.decode(sequence.prompt)
        self.result: Result | None = None

    def update(self, output: Output) -> Json | None:
        """What there is to send after this output, if anything."""
        sequence, state, _ = output
        if not state.running:
            return self.finish(self._detokenizer.result(output))
        if self._query.diffusing:
            *_, frame = self._detokenizer.frames(output)
            pieces = self._detokenizer.tokenizer.pieces(frame.token_ids)
            text = "".join(MASK if piece is None else piece for piece in pieces)
            return self._entry(self._echo + text) | {"canvas": pieces}
        text = self._unsent(self._detokenizer.so_far(sequence, state).text)
        return self._entry(text) if text else None

    def finish(self, result: Result) -> Json:
        if result.error:
            # An error with a code comes of the request, and a client should not simply try again.
            status = 400 if result.error_code else 500
            raise ApiError(result.error, status=status, code=result.error_code)
        self.result = result
        return self._entry(self._unsent(result.text)) | {
            "finish_reason": "length" if result.finish_reason == "length" else "stop",
            "logprobs": self._logprobs(result) if self._query.logprobs else None,
            "steps": result.steps,
        }

    def opening(self) -> Json:
        """A streamed chat's first chunk, which names the speaker."""
        return self._entry("") | {"delta": {"role": "assistant", "content": ""}}

    def _unsent(self, text: str) -> str:
        text = self._echo + text
        unsent, self._sent = text[self._sent :], len(text)
        return unsent

    def _entry(self, text: str) -> Json:
        entry: Json = {"index": self.index, "logprobs": None, "finish_reason": None}
        if not self._query.chat:
            return entry | {"text": text}
        if self._query.stream:
            return entry | {"delta": {"content": text}}
        return entry | {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _logprobs(self, result: Result) -> Json:
        tokens = [*self._prompt_tokens, *answer_tokens(self._detokenizer.tokenizer, result)]
        if self._query.chat:
            content = [
                {"token": name, "logprob": logprob, "bytes": [*name.encode()], "top_logprobs": []}
                for name, _, logprob, _ in tokens
            ]
            return {"content": content, "refusal": None}
        return {
            "tokens": [token.name for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                None if token.logprob is None else {token.name: token.logprob, **token.best}
                for token in tokens
            ],
            "text_offset": [*accumulate((token.length for token in tokens), initial=0)][:-1],
        }


def envelope(query: Query, model: str) -> Json:
    """The fields that a reply has beside its choices, and that all its chunks share."""
    of_a_chat = "chat.completion.chunk" if query.stream else "chat.completion"
    return {
        "id": f"{'chatcmpl' if query.chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": of_a_chat if query.chat else "text_completion",
        "created": int(time.time()),
        "model": model,
    }


def usage_of(choices: Items[Choice]) -> dict[str, int]:
    """A prompt counts once, however many answers it has."""
    prompt = sum(choice.sequence.context_length for choice in choices if not choice.sequence.sample)
    answers = sum(choice.result.tokens for choice in choices if choice.result)
    return {"prompt_tokens": prompt, "completion_tokens": answers, "total_tokens": prompt + answers}
