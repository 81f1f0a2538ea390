"""/v1/responses, as a translation to a chat and back. Nothing is stored between requests."""

import time
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from jax_slowfast.errors import InputError
from jax_slowfast.serving.api import logprobs
from jax_slowfast.serving.api.choices import Call, Delta, Json, Usage
from jax_slowfast.serving.api.query import Query, blaming
from jax_slowfast.serving.errors import ApiError

FIELDS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text",
    "reasoning_effort": "reasoning",
}
"""A chat's fields, with their names here."""
NEEDS_STORAGE = ("previous_response_id", "conversation", "prompt", "background")
ONLY_OF_CHATS = (*FIELDS, "n", "diffusing")
ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "text", "top_p")
"""The reply repeats these. LangChain reads an answer as JSON only if `text` says that it is."""
WITH_LOGPROBS = "message.output_text.logprobs"
PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}


def as_chat(fields: Mapping[str, Any]) -> Json:
    """The request's fields as a chat's. Those that both have, and settings, pass through."""
    chat = dict(fields)
    for name in (*NEEDS_STORAGE, *ONLY_OF_CHATS):
        if chat.pop(name, None):
            why = "this server stores nothing, so send the whole conversation as input"
            message = f"{name} is not supported" + (f": {why}" if name in NEEDS_STORAGE else "")
            raise ApiError(message, name, code="unsupported_parameter")
    if not (items := chat.pop("input", None)):
        raise InputError("input is missing", "input")
    system = [{"role": "system", "content": text}] if (text := chat.pop("instructions", "")) else []
    with blaming("input"):
        chat["messages"] = system + _messages(items)
    text, reasoning = (_object(name, chat.pop(name, {})) for name in ("text", "reasoning"))
    include = chat.pop("include", [])
    if isinstance(tools := chat.get("tools"), list):
        chat["tools"] = [*map(_nested, tools)]
    return chat | {
        "tool_choice": _nested(chat.get("tool_choice")),
        "max_tokens": chat.pop("max_output_tokens", None),
        "max_output_tokens": None,
        "response_format": text.get("format"),
        "verbosity": text.get("verbosity"),
        "reasoning_effort": reasoning.get("effort"),
        "logprobs": bool(chat.get("top_logprobs")) or WITH_LOGPROBS in str(include),
    }


class ResponseWriter:
    """Keeps the output's items, of which only the last can still grow."""

    def __init__(self, query: Query, model: str, request_id: str, fields: Json) -> None:
        self._id, self._numbers = request_id, count()
        self._has_begun = self._is_cut = False
        self._items: list[Json] = []
        self._queued: list[Json] = []
        (request,) = query.requests
        self._head = {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "tools": [*map(_flat, request.tools or ())],
            "tool_choice": _flat(request.tool_choice or "auto"),
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "store": False,
            **{name: fields.get(name) for name in ECHOED},
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
        }

    def whole(self, deltas: Sequence[Delta], usage: Usage) -> Json:
        self.events(*deltas)
        return self.last_events(usage)[-1]["response"]

    def events(self, delta: Delta) -> list[Json]:
        self._begin()
        if delta.reasoning:
            self._write("reasoning", delta.reasoning)
        if delta.text or (delta.result and not (self._items or delta.calls)):
            self._write("message", delta.text)
        if delta.tokens and (said := [each for each in self._items if each["type"] == "message"]):
            said[-1]["content"][0]["logprobs"] = logprobs.for_a_chat(delta.tokens)["content"]
        for call in delta.calls:
            self._call(call)
        self._is_cut = bool(delta.result and delta.result.finish_reason == "length")
        return self._taken()

    def last_events(self, usage: Usage) -> list[Json]:
        status = "incomplete" if self._is_cut else "completed"
        self._close(status)
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        response = self._head | {"status": status, "output": self._items, "usage": counts}
        if self._is_cut:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._say(status, response=response)
        return self._taken()

    def failure_events(self, error: ApiError) -> list[Json]:
        """The last one has the field `error`, at which OpenAI's client raises."""
        self._begin()
        self._close("incomplete")
        said = error.body["error"]
        code = "server_error" if error.status >= 500 else "invalid_prompt"  # From a closed list.
        failed = {"status": "failed", "error": {"code": code, "message": said["message"]}}
        self._say("failed", response=self._head | failed | {"output": self._items})
        last = said | error.body | {"type": "error", "sequence_number": next(self._numbers)}
        return [*self._taken(), last]

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        for kind in ("created", "in_progress"):
            self._say(kind, response=self._head | {"status": "in_progress", "output": []})

    def _write(self, kind: str, text: str) -> None:
        if not (self._items and self._items[-1]["type"] == kind):
            is_message = kind == "message"
            fields: Json = {"role": "assistant"} if is_message else {"summary": []}
            self._open(kind, content=[], **fields)
            part: Json = {"type": "output_text" if is_message else "reasoning_text", "text": ""}
            part |= {"annotations": [], "logprobs": []} if is_message else {}
            self._items[-1]["content"] = [dict(part)]
            self._of_the_part("content_part.added", part=part)
        (part,) = self._items[-1]["content"]
        part["text"] += text
        self._of_the_part(f"{part['type']}.delta", delta=text, logprobs=[])

    def _call(self, call: Call) -> None:
        self._open("function_call", call_id=call.id, name=call.name, arguments="")
        self._items[-1]["arguments"] = call.arguments
        self._of_the_item("function_call_arguments.delta", delta=call.arguments)
        self._of_the_item("function_call_arguments.done", name=call.name, arguments=call.arguments)
        self._close()

    def _open(self, kind: str, **fields: Any) -> None:
        self._close()
        place = len(self._items)
        item = {"id": f"{PREFIXES[kind]}_{self._id}{place}", "type": kind, "status": "in_progress"}
        self._items.append(item | fields)
        self._say("output_item.added", output_index=place, item=item | fields)

    def _close(self, status: str = "completed") -> None:
        if not self._items or (item := self._items[-1])["status"] != "in_progress":
            return
        for part in item.get("content", ()):
            listed = part.get("logprobs", [])
            self._of_the_part(f"{part['type']}.done", text=part["text"], logprobs=listed)
            self._of_the_part("content_part.done", part=part)
        item["status"] = status
        self._say("output_item.done", output_index=len(self._items) - 1, item=item)

    def _of_the_part(self, kind: str, **fields: Any) -> None:
        self._of_the_item(kind, content_index=0, **fields)

    def _of_the_item(self, kind: str, **fields: Any) -> None:
        place = len(self._items) - 1
        self._say(kind, item_id=self._items[place]["id"], output_index=place, **fields)

    def _say(self, kind: str, **fields: Any) -> None:
        event = {"type": f"response.{kind}", "sequence_number": next(self._numbers)}
        self._queued.append(event | fields)

    def _taken(self) -> list[Json]:
        events, self._queued = self._queued, []
        return events


def _messages(items: Any) -> list[Json]:
    """A thought, a text and calls that follow each other are one message of the assistant's."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list):
        raise InputError("input must be text, or a list of items")
    messages: list[Json] = []

    def reply() -> Json:
        if not (messages and messages[-1]["role"] == "assistant"):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item:
            case {"type": "reasoning"}:
                if thought := _thought(item.get("content") or item.get("summary") or []):
                    reply()["reasoning_content"] = thought
            case {"type": "function_call"}:
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                reply().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "output": output}:
                called = item.get("call_id")
                messages.append({"role": "tool", "tool_call_id": called, "content": output})
            case {"role": "assistant", "content": content} if "content" not in reply():
                reply()["content"] = content
            case {"role": "assistant", "content": content} if "tool_calls" in reply():
                # As a message of its own, it would part the calls from their results.
                reply()["content"] = [*_parts(reply()["content"]), *_parts(content)]
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": content})
            case _:
                kinds = "a message, function_call, function_call_output or reasoning"
                raise InputError(f"each item of input must be {kinds}")
    return messages


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content or ""]


def _thought(parts: Any) -> str:
    if not isinstance(parts, list):
        raise InputError("the content and summary of reasoning must be lists of parts")
    return "".join(str(_object("a part of reasoning", part).get("text", "")) for part in parts)


def _object(name: str, value: Any) -> Json:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be an object", name)
    return value


def _nested(tool: Any) -> Any:
    """A function, or the choice of one, as a chat has it."""
    if isinstance(tool, dict) and tool.get("type") == "function":
        return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
    return tool


def _flat(tool: str | Mapping[str, Any]) -> str | Json:
    return tool if isinstance(tool, str) else {"type": "function", **tool["function"]}
