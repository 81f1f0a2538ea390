"""Reads a request's body. Every field is followed, refused by name, or known to change nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from jax_slowfast.config.registry import OPTIONS
from jax_slowfast.config.settings import CONSTRAINTS, MOST_TOP
from jax_slowfast.config.validation import Fields, Text, expecting, validate, within
from jax_slowfast.config.values import LONGEST, SCHEMA_WRAPPING, Values, is_text
from jax_slowfast.engine.request import TOOL_FIELDS, Request, field_for
from jax_slowfast.errors import InputError, suggestion
from jax_slowfast.io.text import ENCODING, parse_json
from jax_slowfast.serving.errors import ApiError

MOST_CHOICES = 128
"""Of one request: `n` times the number of its prompts."""
MOST_STOPS, LONGEST_STOP = 32, 256
LONGEST_CONSTRAINT = 16_384
"""In characters. The time to build an automaton can grow with their square."""
IGNORED = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
"""Fields that would not change the answer."""
NEUTRAL: dict[str, list[Any]] = {
    "min_p": [0],
    **{name: [1] for name in ("repetition_penalty", "best_of")},
    "functions": [[]],
    "function_call": ["none", "auto"],
    "truncation": ["disabled"],
    "modalities": [["text"]],
    "verbosity": ["medium"],
}
"""Fields that are not supported, with the values at which they ask for nothing."""
CODE_SETTINGS = {"processor"}
"""Settings that choose code to run, which only the server's own flags may do."""
LENGTH_FIELDS = ("max_completion_tokens", "max_tokens", "gen_length")
CONSTRAINT_FIELDS = {name: name for name in CONSTRAINTS} | {"response_format": "json_schema"}
"""Each with the setting that it gives."""
ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
OF_COMPLETIONS, OF_CHATS = ("prompt", "suffix", "echo"), ("messages", "top_logprobs", *TOOL_FIELDS)
"""Fields that only one endpoint knows."""

OWN_FIELDS = (*TOOL_FIELDS, "suffix", "reasoning_effort", "chat_template_kwargs")

Stop = Annotated[str, Field(max_length=LONGEST_STOP)]
Stops = Annotated[
    Stop | Annotated[list[Stop], Field(max_length=MOST_STOPS)],
    expecting(f"up to {MOST_STOPS} texts, each of up to {LONGEST_STOP} characters"),
]
SignedSeed = Annotated[
    int,
    within(Values(int, -(2**63), 2**64 - 1)),
    AfterValidator(lambda seed: None if seed == -1 else seed % 2**64),
]
"""For llama.cpp and the front ends made for it, -1 is no seed."""


class StreamOptions(Fields, extra="ignore"):
    include_usage: bool | None = None


class Query(Fields, extra="allow"):
    """What one call of either endpoint asks for. Its extra fields are settings, or neutral."""

    model: Text | None = None
    preset: Text | None = None
    messages: Any = None
    prompt: Any = None
    suffix: Text = ""
    stop: Stops = ""
    n: Annotated[int, within(Values(int, 1, MOST_CHOICES))] = 1
    seed: SignedSeed | None = None
    echo: bool = False
    logprobs: bool = False
    top_logprobs: Annotated[int, within(Values(int, 0, MOST_TOP))] = 0
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    min_tokens: Annotated[int, within(Values(int, 0, LONGEST))] | None = None
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    diffusing: bool = False
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    gen_length: int | None = None
    regex: str | None = None
    json_schema: str | None = None
    response_format: str | None = None
    """The schema that it stands for."""

    @property
    def chat(self) -> bool:
        return self.messages is not None

    @property
    def prompt_field(self) -> str:
        return "messages" if self.chat else "prompt"

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def length(self) -> int | None:
        """The most tokens in an answer, by any of its names."""
        return next(iter(self._given(*LENGTH_FIELDS).values()), None)

    @property
    def constraint_field(self) -> str | None:
        """The field that gave a regex or a schema, if any did."""
        return next(iter(self._given(*CONSTRAINT_FIELDS)), None)

    @property
    def is_constrained(self) -> bool:
        """Whether it may need an automaton, which can take long to build."""
        tools = self.requests[0].tools or ()
        is_forced = self.tool_choice not in (None, "none", "auto")
        is_strict = any(tool["function"].get("strict") for tool in tools)
        return bool(self.constraint_field) or is_forced or is_strict

    @property
    def changes(self) -> dict[str, Any]:
        """To the preset's settings."""
        changes = {k: v for k, v in (self.model_extra or {}).items() if k not in NEUTRAL}
        if field := self.constraint_field:
            changes[CONSTRAINT_FIELDS[field]] = getattr(self, field)
        if self.logprobs:
            changes["top_logprobs"] = self.top_logprobs
        return changes | self._given("seed")

    def field_giving(self, setting: str | None) -> str | None:
        """The field by which this request gave a setting, if it did."""
        given = self._given(*LENGTH_FIELDS, *CONSTRAINT_FIELDS) | (self.model_extra or {})
        settings = dict.fromkeys(LENGTH_FIELDS, "gen_length") | CONSTRAINT_FIELDS
        return next((field for field in given if settings.get(field, field) == setting), None)

    @cached_property
    def requests(self) -> list[Request]:
        """One for each prompt."""
        with blaming(self.prompt_field):
            if self.chat:
                tools = self._given(*TOOL_FIELDS)
                return [Request(messages=_messages(self.messages), stop=self.stop, **tools)]
            is_one = not isinstance(self.prompt, list) or field_for(self.prompt) == "prompt_ids"
            if len(prompts := [self.prompt] if is_one else self.prompt) > MOST_CHOICES:
                limit = f"over the limit of {MOST_CHOICES}"
                raise InputError(f"there are {len(prompts)} prompts, {limit}")
            return [
                Request(prompt_ids=prompt, stop=self.stop, suffix=self.suffix)
                if isinstance(prompt, list)
                else Request(prompt, stop=self.stop, suffix=self.suffix)
                for prompt in prompts
            ]

    @property
    def choices(self) -> int:
        return self.n * len(self.requests)

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @field_validator(*LENGTH_FIELDS, mode="plain")
    @classmethod
    def _check_length(cls, value: Any, info: ValidationInfo) -> int | None:
        if value == -1:  # No limit, for llama.cpp's and LM Studio's clients.
            return None
        least = 0 if info.data.get("echo") else 1
        return Values(int, least).check(str(info.field_name), value)

    @field_validator(*CONSTRAINT_FIELDS, mode="plain")
    @classmethod
    def _read_constraint(cls, value: Any, info: ValidationInfo) -> str | None:
        field = str(info.field_name)
        if field == "response_format" and (value := _schema_of(value)) is None:
            return None
        text = OPTIONS[CONSTRAINT_FIELDS[field]].values.check(field, value)
        if len(text) > LONGEST_CONSTRAINT:
            limit = f"over the limit of {LONGEST_CONSTRAINT:,}"
            raise InputError(f"{field} has {len(text):,} characters, {limit}")
        return text

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.diffusing and not self.stream:
            raise InputError("diffusing needs stream to be true", "diffusing")
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true", "top_logprobs")
        lengths = self._given(*LENGTH_FIELDS)
        if len(set(lengths.values())) > 1:
            message = f"{' and '.join(lengths)} differ: give one of them"
            raise InputError(message, next(iter(lengths)))
        if len(given := self._given(*CONSTRAINT_FIELDS)) > 1:
            raise InputError("give only one of response_format, regex and json_schema", min(given))
        if self.choices > MOST_CHOICES:
            limit = f"over the limit of {MOST_CHOICES}"
            raise InputError(f"n times the prompts is {self.choices}, {limit}", "n")
        return self


def read_fields(body: bytes) -> dict[str, Any]:
    try:
        fields = parse_json(body.decode(ENCODING), "the body")
    except UnicodeDecodeError:
        raise InputError("the body is not UTF-8 text") from None
    if not isinstance(fields, dict):
        raise InputError("the body must be a JSON object")
    return {k: v for k, v in fields.items() if v is not None}


def read_query(fields: Mapping[str, Any], chat: bool) -> Query:
    fields = {k: v for k, v in fields.items() if v is not None and k not in IGNORED}
    needed, foreign = ("messages", OF_COMPLETIONS) if chat else ("prompt", OF_CHATS)
    if fields.get(needed, []) == []:
        raise InputError(f"{needed} is missing", needed)
    for name, value in fields.items():
        if name in foreign or name not in Query.model_fields:
            _check_extra(name, value)
    if not (chat or isinstance(top := fields.get("logprobs", False), bool)):
        with blaming("logprobs"):  # A completion's is the number of candidates.
            Values(int, 0, MOST_TOP).check("logprobs", top)
        fields = {**fields, "logprobs": True, "top_logprobs": top}
    return validate(Query, fields, "the body")


@contextmanager
def blaming(field: str | None) -> Iterator[None]:
    """Names the field in an error, unless that names another of a request's own."""
    try:
        yield
    except InputError as error:
        error.field = error.field if error.field in OWN_FIELDS else field
        raise


def _messages(messages: Any) -> list[dict[str, Any]]:
    if not (isinstance(messages, list) and all(isinstance(turn, dict) for turn in messages)):
        raise InputError("messages must be a list of objects")
    messages = [*map(_message, messages)]
    for before, turn in pairwise([{"role": None}, *messages]):
        if turn["role"] == "tool" and not (before.get("tool_calls") or before["role"] == "tool"):
            raise InputError("a message with the role tool must follow one with tool_calls")
    return messages


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    """With only the fields that are known, so that nothing else reaches the chat template."""
    for name in ("function_call", "audio"):
        if turn.get(name):
            raise InputError(f"a message has {name}, which is not supported")
    role = ROLES[Values(words=tuple(ROLES)).check("a message's role", turn.get("role"))]
    known = {
        "assistant": {
            "tool_calls": turn.get("tool_calls"),
            "reasoning_content": turn.get("reasoning_content") or turn.get("reasoning"),
        },
        "tool": {name: turn.get(name) for name in ("tool_call_id", "name")},
    }
    more = {name: value for name, value in known.get(role, {}).items() if value}
    if not all(is_text(value) for name, value in more.items() if name != "tool_calls"):
        raise InputError("a message's reasoning_content, tool_call_id and name must be text")
    return {"role": role, "content": turn.get("content"), **more}


def _check_extra(name: str, value: Any) -> None:
    if name in NEUTRAL:
        if value not in NEUTRAL[name]:
            raise ApiError(f"{name} is not supported", name, code="unsupported_parameter")
    elif name in CODE_SETTINGS:
        raise InputError(f"{name} is not for a request to set: start the server with it", name)
    elif name not in OPTIONS:
        hint = suggestion(name[:64], OPTIONS.keys() - CODE_SETTINGS)
        raise ApiError(f"{name} is not supported{hint}", name, code="unknown_parameter")
    else:
        with blaming(name):
            OPTIONS[name].values.check(name, value)


def _schema_of(response_format: Any) -> dict[str, Any] | None:
    """Servers differ in where the schema goes. None of their places is passed over."""
    given = response_format if isinstance(response_format, dict) else {}
    kind, rest = (
        given.get("type"),
        {k: v for k, v in given.items() if v is not None and k != "type"},
    )
    match kind, rest:
        case "text" | "json_object", {} if not rest:
            return None if kind == "text" else {"type": "object"}
        case "json_schema" | "json_object", {"json_schema": {"schema": dict(schema)}} if (
            len(rest) == 1
        ):
            return schema
        case "json_schema" | "json_object", {"schema": dict(schema)} if (
            rest.keys() <= SCHEMA_WRAPPING
        ):
            return schema
    raise InputError(
        "response_format must have the type text or json_object, or else the type json_schema "
        "and an object at json_schema.schema"
    )
