"""The tools that a model is offered, and its calls of them, as its chat template writes those."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jax_slowfast.checkpoint.tokenizer import AS_TEXT, Tokenizer
from jax_slowfast.config.values import compact_json
from jax_slowfast.engine.request import Request, ToolCall
from jax_slowfast.errors import InputError, Unsupported
from jax_slowfast.io.text import parse_json


@dataclass(frozen=True, eq=False)
class CallFormat:
    opening: str
    closing: str
    sign: str
    """What else a chat template that writes this format has in it."""
    parsing: Mapping[str, Any]
    """The field of a response template, by which transformers reads one call."""
    quote: str | None = None
    """The token around a string, where keys are bare and nothing is escaped. None for JSON."""
    ends_turn_after_text: bool = False
    """Its template puts a message's text after its calls' results, and then ends the turn."""

    def in_order(self, message: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """As the messages that the template writes in the model's own order, in one turn."""
        if not (self.ends_turn_after_text and message.get("tool_calls") and message["content"]):
            return [message]
        calls = {"role": message["role"], "content": "", "tool_calls": message["tool_calls"]}
        return [{**message, "tool_calls": None}, calls]


GEMMA_QUOTE = '<|"|>'
GEMMA = CallFormat(
    "<|tool_call>",
    "<tool_call|>",
    GEMMA_QUOTE,
    {
        "open_pattern": r"<\|tool_call>\s*call:(?P<name>[^\s{]+)\s*(?=\{)",
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    },
    GEMMA_QUOTE,
    ends_turn_after_text=True,
)
HERMES = CallFormat(
    "<tool_call>",
    "</tool_call>",
    '"arguments',
    {"open": "<tool_call>", "transform": {"function": "{content}"}},
)
"""Qwen's, and so Dream's and SDAR's."""
BARE_KEY = r'[^\s{}\[\],:"<][^{}\[\],:"<]*'

_KEY = re.compile(
    r'(?<=[{,])\s*([^\s{},"](?:[^{},":]|:(?!\s*\d))*?)\s*:(?=\s*(?:$|[{\["]|[\w.+-]+\s*[,}]))'
)
"""Outside Gemma's strings. It runs to the colon that a value follows, as in xml:lang:1."""


def call_format(tokenizer: Tokenizer, name: str, field: str) -> CallFormat:
    """That of the model with this name, which is refused if it has none."""
    template = tokenizer.template
    for known in (GEMMA, HERMES):
        markers = [known.opening, known.closing, known.quote] if known.quote else []
        is_written = all(text in template for text in (known.opening, known.sign, "tools"))
        if is_written and all(marker in tokenizer.added for marker in markers):
            return known
    has_others = re.search(r"\btool_calls\b", template)
    cause = "writes calls in a format that cannot be read" if has_others else "has no tools"
    raise Unsupported(f"{name} cannot call tools: its chat template {cause}", field)


def with_arguments_read(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's API gives a call's arguments as JSON text, and templates take an object."""
    calls = []
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        arguments, name = function.get("arguments") or {}, "a tool call's arguments"
        arguments = parse_json(arguments, name) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, Mapping):
            raise InputError(f"{name} must be a JSON object")
        calls.append({**call, "function": {**function, "arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message


def _types(schema: Any) -> list[str]:
    """Where the schema does not say, the value may be a string."""
    match schema:
        case {"type": str(kind)}:
            return [kind]
        case {"type": [*kinds]}:
            return [*map(str, kinds)]
        case {"anyOf": [*cases]} | {"oneOf": [*cases]}:
            return [kind for case in cases for kind in _types(case)]
    return ["string"]


@dataclass(frozen=True)
class Tools:
    """Those of one request."""

    tokenizer: Tokenizer
    format: CallFormat
    offered: Sequence[Mapping[str, Any]]
    """As the chat template takes them."""
    required: Sequence[str]
    """The names of which the answer must call one, if it must."""
    parallel: bool

    @classmethod
    def of(cls, request: Request, tokenizer: Tokenizer, name: str) -> Tools | None:
        if not request.tools or (choice := request.tool_choice) == "none":
            return None
        names = [tool["function"]["name"] for tool in request.tools]
        required = names if choice == "required" else []
        parallel = request.parallel_tool_calls is not False
        if isinstance(choice, Mapping):
            required, parallel = [choice["function"]["name"]], False
        form = call_format(tokenizer, name, "tools")
        return cls(tokenizer, form, request.tools, required, parallel)

    @property
    def markers(self) -> dict[int, str]:
        """Those that are special tokens, which a text would otherwise lack."""
        texts = self.format.opening, self.format.closing, self.format.quote
        return {n: text for n, text in self.tokenizer.specials.items() if text in texts}

    @property
    def is_constrained(self) -> bool:
        return any(self.schemas.values())

    @property
    def schemas(self) -> dict[str, Mapping[str, Any] | None]:
        """For each tool that may be called, the schema that it is held to, if it is."""
        schemas: dict[str, Mapping[str, Any] | None] = {}
        for function in (tool["function"] for tool in self.offered):
            parameters = function.get("parameters", {"additionalProperties": False})
            is_held = self.required or function.get("strict")
            schemas[function["name"]] = {**parameters, "type": "object"} if is_held else None
        return {name: schemas[name] for name in self.required or schemas}

    def split(self, text: str, *, partial: bool = False) -> tuple[str, list[ToolCall]]:
        """An answer's own text, and its calls. One that is malformed or cut short stays text.

        Both parts of a partial answer only grow as text is added.
        """
        content, calls, done = "", list[ToolCall](), 0
        for start, end, call in self.calls_in(text):
            if call:
                content, calls, done = (content + text[done:start]).rstrip(), [*calls, call], end
            elif partial:
                content, done = content + text[done:start], len(text)
                break
        text, opening = text[done:], self.format.opening
        if partial:
            begun = max(n for n in range(len(opening)) if text.endswith(opening[:n]))
            text = text[: len(text) - begun]
        content = (content + text).replace(AS_TEXT, "")
        content = content.rstrip() if calls or partial else content
        return content, calls if self.parallel else calls[:1]

    def calls_in(self, text: str) -> Iterator[tuple[int, int, ToolCall | None]]:
        """Where each starts and ends, and the call unless it is malformed or cut short."""
        closing, end = re.compile(re.escape(self.format.closing)), 0
        while (start := text.find(self.format.opening, end)) >= 0:
            # A string among the arguments may hold the closing marker too.
            ends = [found.end() for found in closing.finditer(text, start)]
            parsed = ((end, call) for end in ends if (call := self._call(text[start:end])))
            # One that is never closed must not swallow the next.
            following = text.find(self.format.opening, start + 1)
            limits = [*ends[:1], following if following >= 0 else len(text)]
            end, call = next(parsed, (min(limits), None))
            yield start, end, call

    @cached_property
    def _plain_types(self) -> list[dict[str, Any]]:
        """For transformers, which converts a string such as "2" to its argument's type."""
        tools = []
        for function in (tool["function"] for tool in self.offered):
            named, typed = function.get("parameters", {}).get("properties"), {}
            for name, schema in named.items() if isinstance(named, Mapping) else ():
                if "string" not in (kinds := _types(schema)):  # Or it may be valid as it stands.
                    typed[name] = {"type": kinds}
            plain = {"name": function["name"], "parameters": {"properties": typed}}
            tools.append({"type": "function", "function": plain})
        return tools

    def _call(self, text: str) -> ToolCall | None:
        form = self.format
        text = text.removesuffix(form.closing)
        if form.quote:  # transformers would not take a bare key such as max-age.
            parts = text.split(form.quote)
            parts[::2] = (_KEY.sub(lambda key: f"{json.dumps(key[1])}:", p) for p in parts[::2])
            parts[1::2] = map(json.dumps, parts[1::2])
            text = "".join(parts)
        fields = {"call": {**form.parsing, "content": "json"}}
        template = {"start_anchor": form.closing, "fields": fields}
        with suppress(ValueError, RecursionError):
            parse = self.tokenizer.backend.parse_response
            match parse(text, template, prefix="", tools=self._plain_types).get("call"):
                case {"function": {"name": str(name)} as function}:
                    # No NaN and no half of a surrogate pair, which JSON readers would refuse.
                    written = compact_json("a call", [name, function.get("arguments", {})])
                    name, arguments = json.loads(written.replace(AS_TEXT, "").encode())
                    if isinstance(arguments, dict):
                        return ToolCall(name=name, arguments=arguments)
        return None
