"""The replies of /v1/chat/completions and /v1/completions, whole or in chunks."""

import time
from collections.abc import Sequence

from jax_slowfast.serving.api import logprobs
from jax_slowfast.serving.api.choices import Delta, Json, Usage
from jax_slowfast.serving.api.query import Query
from jax_slowfast.serving.errors import ApiError


class CompletionWriter:
    def __init__(self, query: Query, model: str, request_id: str) -> None:
        self._query = query
        of_a_chat = "chat.completion.chunk" if query.stream else "chat.completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if query.chat else 'cmpl'}-{request_id}",
            "object": of_a_chat if query.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._head |= {"usage": None} if query.include_usage else {}

    def whole(self, deltas: Sequence[Delta], usage: Usage) -> Json:
        return self._head | {"choices": [*map(self._entry, deltas)], "usage": _usage(usage)}

    def events(self, delta: Delta) -> list[Json]:
        parts = [delta]
        if delta.calls and delta.result:  # OpenAI's client closes a call only in a later chunk.
            end = Delta(delta.choice, False, "", result=delta.result, tokens=delta.tokens)
            parts = [delta._replace(result=None, tokens=None), end]
        return [self._head | {"choices": [self._entry(part)]} for part in parts]

    def last_events(self, usage: Usage) -> list[Json]:
        return [self.whole([], usage)] if self._query.include_usage else []

    def failure_events(self, error: ApiError) -> list[Json]:
        return [error.body]

    def _entry(self, delta: Delta) -> Json:
        query = self._query
        entry: Json = {"index": delta.choice, "logprobs": None, "finish_reason": None}
        if result := delta.result:
            ended = "tool_calls" if result.tool_calls else "stop"
            entry["finish_reason"] = "length" if result.finish_reason == "length" else ended
            entry["steps"] = result.steps
        if delta.tokens is not None:
            listed = logprobs.for_a_chat if query.chat else logprobs.for_a_completion
            entry["logprobs"] = listed(delta.tokens)
        if delta.canvas is not None:
            entry |= {"canvas": delta.canvas, "settled": delta.settled}
        thought = {"reasoning_content": delta.reasoning} if delta.reasoning else {}
        if not query.chat:
            return entry | {"text": delta.text, **thought}
        return entry | {"delta" if query.stream else "message": self._message(delta) | thought}

    def _message(self, delta: Delta) -> Json:
        """The role comes with the first text, by whose chunk benchmarks time the first token."""
        stream = self._query.stream
        message: Json = {"role": "assistant"} if delta.is_first else {}
        message["content"] = delta.text if stream or not delta.calls else delta.text or None
        if delta.calls:
            message["tool_calls"] = [
                ({"index": place} if stream else {})
                | {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for place, id, name, arguments in delta.calls
            ]
        return message if stream else message | {"refusal": None}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
