"""Reads a request's body. Every field is followed, refused by name, or known to change nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from jax_slowfast.config.registry import OPTIONS
from jax_slowfast.config.settings import CONSTRAINTS
from jax_slowfast.config.validation import Fields, Text, expecting, validate, within
from jax_slowfast.config.values import LONGEST, Values
from jax_slowfast.engine.request import Request, field_for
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
    *("prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls"),
}
"""Fields that would not change the answer."""
NEUTRAL: dict[str, list[Any]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "min_p", "top_logprobs")},
    **{name: [1] for name in ("repetition_penalty", "best_of")},
    **{name: [[]] for name in ("tools", "functions")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
}
"""Fields that are not supported, with the values at which they ask for nothing."""
CODE_SETTINGS = {"processor"}
"""Settings that choose code to run, which only the server's own flags may do."""
LENGTH_FIELDS = ("max_completion_tokens", "max_tokens", "gen_length")
CONSTRAINT_FIELDS = {name: name for name in CONSTRAINTS} | {"response_format": "json_schema"}
"""Each with the setting that it gives."""
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
OF_COMPLETIONS, OF_CHATS = ("prompt", "suffix", "echo"), ("messages",)
"""Fields that only one endpoint knows."""

Stop = Annotated[str, Field(max_length=LONGEST_STOP)]
Stops = Annotated[
    Stop | Annotated[list[Stop], Field(max_length=MOST_STOPS)],
    expecting(f"up to {MOST_STOPS} texts, each of up to {LONGEST_STOP} characters"),
]
SignedSeed = Annotated[
    int, within(Values(int, -(2**63), 2**64 - 1)), AfterValidator(lambda seed: seed % 2**64)
]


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
    def changes(self) -> dict[str, Any]:
        """To the preset's settings."""
        changes = {k: v for k, v in (self.model_extra or {}).items() if k not in NEUTRAL}
        if field := self.constraint_field:
            changes[CONSTRAINT_FIELDS[field]] = getattr(self, field)
        return changes | self._given("seed")

    @cached_property
    def requests(self) -> list[Request]:
        """One for each prompt."""
        with blaming("messages" if self.chat else "prompt"):
            if self.chat:
                return [Request(messages=_messages(self.messages), stop=self.stop)]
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
    def _check_length(cls, value: Any, info: ValidationInfo) -> int:
        least = 0 if info.data.get("echo") else 1
        return Values(int, least, LONGEST).check(str(info.field_name), value)

    @field_validator("logprobs", mode="before")
    @classmethod
    def _read_logprobs(cls, value: Any, info: ValidationInfo) -> Any:
        """For a completion it counts the other candidates, of which none is ever listed."""
        if info.data["messages"] or isinstance(value, bool):
            return value
        Values(int, 0, 20).check("logprobs", value)
        return True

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


def read_query(body: bytes, chat: bool) -> Query:
    try:
        fields = parse_json(body.decode(ENCODING), "the body")
    except UnicodeDecodeError:
        raise InputError("the body is not UTF-8 text") from None
    if not isinstance(fields, dict):
        raise InputError("the body must be a JSON object")
    fields = {k: v for k, v in fields.items() if v is not None and k not in IGNORED}
    needed, foreign = ("messages", OF_COMPLETIONS) if chat else ("prompt", OF_CHATS)
    if fields.get(needed, []) == []:
        raise InputError(f"{needed} is missing", needed)
    for name, value in fields.items():
        if name in foreign or name not in Query.model_fields:
            _check_extra(name, value)
    return validate(Query, fields, "the body")


@contextmanager
def blaming(field: str | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.field = field
        raise


def _messages(messages: Any) -> list[dict[str, Any]]:
    """With only a role and content, so that nothing else reaches the chat template."""
    if not (isinstance(messages, list) and all(isinstance(turn, dict) for turn in messages)):
        raise InputError("messages must be a list of objects")
    for turn in messages:
        for name in ("tool_calls", "function_call", "audio"):
            if turn.get(name):
                raise InputError(f"a message has {name}, which is not supported")
        Values(words=tuple(ROLES)).check("a message's role", turn.get("role"))
    return [{"role": ROLES[turn["role"]], "content": turn.get("content")} for turn in messages]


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
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise InputError(
        "response_format must have the type text or json_object, or else the type json_schema "
        "and an object at json_schema.schema"
    )
