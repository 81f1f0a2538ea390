"""Reads a request's body. Every field is followed, refused by name, or known to change nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from jax_slowfast.config.registry import OPTIONS
from jax_slowfast.config.settings import CONSTRAINTS
from jax_slowfast.config.values import LONGEST, Values, is_text
from jax_slowfast.engine.request import Request, field_for
from jax_slowfast.errors import InputError, suggestion
from jax_slowfast.io.text import parse_json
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
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
TRUTH = Values(bool)

Fields = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Query:
    """What one call of either endpoint asks for."""

    chat: bool
    model: str | None
    preset: str | None
    requests: list[Request]
    """One for each prompt."""
    n: int
    max_tokens: int | None
    changes: Fields
    """To the preset's settings."""
    constraint_field: str | None
    """The field that gave a regex or a schema, if any did."""
    stream: bool
    diffusing: bool
    include_usage: bool
    echo: bool
    logprobs: bool

    @property
    def choices(self) -> int:
        return self.n * len(self.requests)


def read_query(body: bytes, chat: bool) -> Query:
    fields = _fields(body)
    echo = not chat and _take(fields, "echo", TRUTH, False)
    stream = _take(fields, "stream", TRUTH, False)
    diffusing = _take(fields, "diffusing", TRUTH, False)
    if diffusing and not stream:
        raise ApiError("diffusing needs stream to be true", "diffusing")
    constraint_field, constraint = _take_constraint(fields)
    query = Query(
        chat=chat,
        model=_take_text(fields, "model"),
        preset=_take_text(fields, "preset"),
        requests=_take_requests(fields, chat),
        n=_take(fields, "n", Values(int, 1, MOST_CHOICES), 1),
        max_tokens=_take_length(fields, least=0 if echo else 1),
        stream=stream,
        diffusing=diffusing,
        include_usage=_take_include_usage(fields),
        echo=echo,
        logprobs=_take_logprobs(fields, chat),
        constraint_field=constraint_field,
        changes=_changes(fields) | constraint,  # Last, since it reads all the fields that are left.
    )
    if query.choices > MOST_CHOICES:
        raise ApiError(
            f"n times the prompts is {query.choices}, over the limit of {MOST_CHOICES}", "n"
        )
    return query


@contextmanager
def blaming(field: str | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ApiError(str(error), field) from None


def _fields(body: bytes) -> Fields:
    try:
        fields = parse_json(body.decode(), "the body")
    except UnicodeDecodeError:
        raise ApiError("the body is not UTF-8 text") from None
    if not isinstance(fields, dict):
        raise ApiError("the body must be a JSON object")
    return {k: v for k, v in fields.items() if v is not None and k not in IGNORED}


def _take(fields: Fields, name: str, values: Values, default: Any = None) -> Any:
    with blaming(name):
        return values.check(name, fields.pop(name)) if name in fields else default


def _take_text(fields: Fields, name: str) -> str | None:
    if name in fields and not is_text(fields[name]):
        raise ApiError(f"{name} must be text", name)
    return fields.pop(name, None)


def _take_length(fields: Fields, least: int) -> int | None:
    values = Values(int, least, LONGEST)
    given = {name: _take(fields, name, values) for name in LENGTH_FIELDS if name in fields}
    if len(set(given.values())) > 1:
        raise ApiError(f"{' and '.join(given)} differ: give one of them", next(iter(given)))
    return next(iter(given.values()), None)


def _take_include_usage(fields: Fields) -> bool:
    if not isinstance(options := fields.pop("stream_options", {}), dict):
        raise ApiError("stream_options must be an object", "stream_options")
    with blaming("stream_options"):
        return TRUTH.check("include_usage", options.get("include_usage") or False)


def _take_logprobs(fields: Fields, chat: bool) -> bool:
    if chat or isinstance(fields.get("logprobs"), bool):
        return _take(fields, "logprobs", TRUTH, False)
    return _take(fields, "logprobs", Values(int, 0, 20)) is not None


def _take_requests(fields: Fields, chat: bool) -> list[Request]:
    name = "messages" if chat else "prompt"
    if (given := fields.pop(name, [])) == []:
        raise ApiError(f"{name} is missing", name)
    stops = _take_stops(fields)
    with blaming(name):
        if chat:
            return [Request(messages=_messages(given), stop=stops)]
        suffix = _take_text(fields, "suffix") or ""
        is_one = not isinstance(given, list) or field_for(given) == "prompt_ids"
        if len(prompts := [given] if is_one else given) > MOST_CHOICES:
            raise InputError(f"there are {len(prompts)} prompts, over the limit of {MOST_CHOICES}")
        return [
            Request(prompt_ids=each, stop=stops, suffix=suffix)
            if isinstance(each, list)
            else Request(each, stop=stops, suffix=suffix)
            for each in prompts
        ]


def _take_stops(fields: Fields) -> list[str]:
    stops = fields.pop("stop", [])
    stops = stops if isinstance(stops, list) else [stops]
    if len(stops) > MOST_STOPS or not all(is_text(s) and len(s) <= LONGEST_STOP for s in stops):
        raise ApiError(
            f"stop must be up to {MOST_STOPS} texts, each of up to {LONGEST_STOP} characters",
            "stop",
        )
    return stops


def _messages(messages: Any) -> list[Fields]:
    """With only a role and content, so that nothing else reaches the chat template."""
    if not (isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
        raise InputError("messages must be a list of objects")
    for each in messages:
        for name in ("tool_calls", "function_call", "audio"):
            if each.get(name):
                raise InputError(f"a message has {name}, which is not supported")
        Values(words=tuple(ROLES)).check("a message's role", each.get("role"))
    return [{"role": ROLES[each["role"]], "content": each.get("content")} for each in messages]


def _changes(fields: Fields) -> Fields:
    if "seed" in fields:  # OpenAI's is signed.
        fields["seed"] = _take(fields, "seed", Values(int, -(2**63), 2**64 - 1)) % 2**64
    changes: Fields = {}
    for name, value in fields.items():
        if name in NEUTRAL:
            if value not in NEUTRAL[name]:
                raise ApiError(f"{name} is not supported", name, code="unsupported_parameter")
        elif name in CODE_SETTINGS:
            raise ApiError(f"{name} is not for a request to set: start the server with it", name)
        elif name not in OPTIONS:
            hint = suggestion(name[:64], OPTIONS.keys() - CODE_SETTINGS)
            raise ApiError(f"{name} is not supported{hint}", name, code="unknown_parameter")
        else:
            with blaming(name):
                OPTIONS[name].values.check(name, value)
            changes[name] = value
    return changes


def _take_constraint(fields: Fields) -> tuple[str | None, Fields]:
    """The field that holds a regex or a schema, if any does, and the setting that it makes."""
    given = {name: fields.pop(name) for name in CONSTRAINTS if name in fields}
    if (schema := _schema_of(fields.pop("response_format", {"type": "text"}))) is not None:
        given["response_format"] = schema
    if not given:
        return None, {}
    if len(given) > 1:
        raise ApiError("give only one of response_format, regex and json_schema", min(given))
    ((field, value),) = given.items()
    name = field if field in CONSTRAINTS else "json_schema"
    with blaming(field):
        text = OPTIONS[name].values.check(field, value)
    if len(text) > LONGEST_CONSTRAINT:
        limit = f"over the limit of {LONGEST_CONSTRAINT:,}"
        raise ApiError(f"{field} has {len(text):,} characters, {limit}", field)
    return field, {name: text}


def _schema_of(response_format: Any) -> Fields | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise ApiError(
        "response_format must have the type text or json_object, or else the type json_schema "
        "and an object at json_schema.schema",
        "response_format",
    )
