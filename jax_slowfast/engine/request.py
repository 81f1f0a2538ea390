"""What goes into a generation, and what comes out."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import AfterValidator, BeforeValidator

from jax_slowfast.config.settings import Settings
from jax_slowfast.config.validation import Fields, Text, expecting, validate, within
from jax_slowfast.config.values import COUNT, LONGEST, Values, compact_json, is_text, plain
from jax_slowfast.errors import InputError

PROMPT_FIELDS = ("prompt", "messages", "prompt_ids")
TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
OPTIONAL_FIELDS = (
    *("template", "sample", *TOOL_FIELDS),
    *("holes", "error_code", "reasoning_content", "tool_calls", "top_logprobs"),
)
"""Stored rows and fingerprints name these only where they are set."""
CHAT = "a list of objects that each have text as role and content"
TOOL = '{"type": "function", "function": {"name": ..., "parameters": {...}}}'
MOST_TOOLS = 128
FinishReason = Literal["eos", "stop", "length", "error"]


@dataclass(frozen=True)
class Request:
    """One thing to answer: exactly one of `prompt`, `messages` and `prompt_ids`."""

    prompt: str | None = None
    messages: Sequence[Mapping[str, Any]] | None = None
    prompt_ids: Sequence[int] | None = None
    """Used exactly as given, with no template and no opening token."""
    id: str | int | None = None
    """With the seed, fixes its random draws. The default is its index."""
    stop: str | Sequence[str] = ()
    suffix: str = ""
    """Text that must follow the answer."""
    template: Sequence[str | int] | None = field(default=None, kw_only=True)
    """The answer's own texts, and between them the length of each hole in tokens."""
    sample: int | None = field(default=None, kw_only=True)
    """Which of the prompt's answers this is. Each has its own draws, and None has those of 0."""
    tools: Sequence[Mapping[str, Any]] | None = field(default=None, kw_only=True)
    """Functions that the answer may call. This and the next two are as in OpenAI's API."""
    tool_choice: str | Mapping[str, Any] | None = field(default=None, kw_only=True)
    parallel_tool_calls: bool | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        given = {name: plain(value) for name, value in vars(self).items() if value is not None}
        if len(prompts := [name for name in PROMPT_FIELDS if name in given]) != 1:
            has = " and ".join(prompts) or "none"
            raise InputError(f"give one of {', '.join(PROMPT_FIELDS)}; this has {has}")
        vars(self).update(vars(validate(_RequestFields, given)))
        _check_choice(self.tool_choice, [tool["function"]["name"] for tool in self.tools or ()])

    @property
    def stops(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    def id_or(self, index: int) -> str | int:
        return index if self.id is None else self.id


@dataclass(frozen=True, kw_only=True)
class Customised(Request):
    """A request with settings of its own, which must need no other program than the run's."""

    changes: Mapping[str, Any]


class ToolCall(TypedDict):
    name: str
    arguments: dict[str, Any]


class Hole(TypedDict):
    text: str
    probability: float | None
    """The product of its tokens' confidences, or None if the answer ended before it."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """An answer, and how it was generated.

    The lists have an entry for each response position, up to and with the end token or stop string.
    Without early stop they go on to the end of the canvas.
    """

    index: int
    """The request's place in the input."""
    id: str | int
    text: str = ""
    finish_reason: FinishReason
    error: str | None = None
    error_code: str | None = None
    """For the errors that have one, such as "context_length_exceeded"."""
    token_ids: list[int] = field(default_factory=list)
    unmask_step: list[int] = field(default_factory=list)
    confidence: list[float] = field(default_factory=list)
    tokens: int = 0
    """How many positions belong to the answer, with whatever ends it."""
    steps: int = 0
    passes: int = 0
    rows_computed: int = 0
    """The positions recomputed, summed over the steps: the work, on any hardware."""
    sample: int | None = None
    holes: list[Hole] | None = None
    """What was written into each hole of the request's template."""
    reasoning_content: str | None = None
    """What the model thought before it answered, which `text` leaves out."""
    tool_calls: list[ToolCall] | None = None
    """Its calls of the request's tools, which `text` leaves out too."""
    top_logprobs: list[list[tuple[int, float]]] | None = None
    """Under that setting: the likeliest tokens, with their log-probabilities, at each position."""

    @classmethod
    def failure(cls, index: int, id: str | int, error: object, sample: int | None = None) -> Self:
        return cls(
            index=index,
            id=id,
            finish_reason="error",
            error=str(error),
            error_code=error.code if isinstance(error, InputError) else None,
            sample=sample,
        )


@dataclass(frozen=True, kw_only=True)
class Frame:
    """A response just after one step. Positions count from its start."""

    step: int
    text: str
    """The answer as far as it is settled: up to the first mask, end token or stop string."""
    token_ids: list[int | None]
    """The whole canvas, with None for a mask."""
    committed: list[int]
    """The positions that this step wrote."""
    predictions: dict[int, tuple[int, float]]
    """The token and its confidence at each position that the step looked at."""
    fast: bool
    """Whether the step belongs to a fast phase of SlowFast."""
    span: tuple[int, int]
    """The half-open range that the step worked on."""
    horizon: int | None
    view: int
    rows_computed: int
    seconds: float
    result: Result | None = None
    """Only in the last frame."""
    reasoning_content: str = ""
    """The model's thinking, as far as it is settled."""


@dataclass(frozen=True, kw_only=True)
class Continuation(Request):
    """Asks how likely `text` is to follow the prompt, which is taken raw."""

    text: str
    draws: int
    """How many masked copies of the text the estimate takes."""


@dataclass(frozen=True, kw_only=True)
class Likelihood(Result):
    log_likelihood: float | None = None
    """An estimate of a lower bound, for the whole continuation."""
    is_greedy: bool = False


def settings_of(request: Request, settings: Settings) -> Settings:
    return settings.override(request.changes) if isinstance(request, Customised) else settings


def samples_of(request: Request, settings: Settings) -> Iterator[Request]:
    """A request for each of the `n` answers, which count on from the request's own sample."""
    n = settings_of(request, settings).n
    if isinstance(request, Customised):
        request = replace(request, changes={k: v for k, v in request.changes.items() if k != "n"})
    if n is None:
        yield request
    else:
        yield from (replace(request, sample=(request.sample or 0) + k) for k in range(n))


def stored_fields(value: Request | Result) -> dict[str, Any]:
    return {k: v for k, v in vars(value).items() if v is not None or k not in OPTIONAL_FIELDS}


def field_for(prompt: Any) -> str:
    """Which of `PROMPT_FIELDS` a value is, by its form."""
    if not isinstance(prompt, list | tuple):
        return "prompt"
    are_tokens = prompt and all(type(plain(item)) is int for item in prompt)
    return "prompt_ids" if are_tokens else "messages"


def _checked_chat(messages: Any) -> list[Mapping[str, Any]]:
    chat = list(map(_with_parts_joined, messages)) if isinstance(messages, list | tuple) else []
    chat = [*map(_with_calls_checked, chat)]
    if chat and all(map(_is_message, chat)):
        return chat
    advice = ""  # For the other forms in which data sets keep a chat.
    match chat:
        case [str(), *_]:
            advice = "; for one text of a list, --prompt-field takes a path such as turns.0"
        case [{"from": _, "value": _}, *_]:
            advice = (
                "; rename from and value, or give --prompt-field a path such as "
                "conversations.0.value"
            )
    raise InputError(f"messages must be {CHAT}{advice}")


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and all(is_text(value.get(k)) for k in ("role", "content"))


def _with_parts_joined(message: Any) -> Any:
    """OpenAI's format lets a message's content be a list of parts."""
    if not (isinstance(message, Mapping) and isinstance(parts := message.get("content"), list)):
        return message
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    for part, text in zip(parts, texts, strict=True):
        if not isinstance(text, str):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise InputError(f"a message has a part of type {kind!r}, and only text can be read")
    return {**message, "content": "".join(texts)}  # type: ignore[arg-type]


def _with_calls_checked(message: Any) -> Any:
    """A message that has calls or a thought needs no content."""
    if not isinstance(message, Mapping):
        return message
    calls = message.get("tool_calls") or []
    if not (isinstance(calls, list | tuple) and all(map(_is_call, calls))):
        raise InputError(
            "tool_calls must be a list of objects that each have a name and arguments, "
            "or a function.name"
        )
    is_silent = (calls or message.get("reasoning_content")) and message.get("content") is None
    return {**message, "content": ""} if is_silent else message


def _is_call(value: Any) -> bool:
    """As a `Result` has one, or in OpenAI's wrapping."""
    match value:
        case {"name": str(), "arguments": _} if "function" not in value:
            return True
    return bool(_function_name(value))


def _function_name(value: Any) -> str | None:
    match value:
        case {"function": {"name": str(name)}} if value.get("type", "function") == "function":
            return name
    return None


def _checked_tools(tools: Any) -> list[dict[str, Any]]:
    """Without nulls, which a chat template would print."""
    if not (isinstance(tools, list | tuple) and all(names := [*map(_function_name, tools)])):
        raise InputError(f"tools must be a list of functions, each as {TOOL}")
    if len(tools) > MOST_TOOLS:
        raise InputError(f"there are {len(tools)} tools, over the limit of {MOST_TOOLS}")
    if not is_text(compact_json("tools", tools)):
        raise InputError("tools must hold only valid text")
    functions = [{k: v for k, v in tool["function"].items() if v is not None} for tool in tools]
    for function in functions:
        if not re.fullmatch(r"[\w.:-]{1,128}", name := function["name"]):
            raise InputError(f"a tool's name must be letters, digits and _.:-, not {name!r:.80}")
        if names.count(name) > 1:
            raise InputError(f"two tools are named {name}")
        if not isinstance(function.get("parameters", {}), dict):
            raise InputError(f"the parameters of {name} must be a JSON Schema, as an object")
    return [{"type": "function", "function": function} for function in functions]


def _check_choice(choice: Any, names: Sequence[str]) -> None:
    if choice in (None, "none", "auto") or (choice == "required" and names):
        return
    if not names:
        raise InputError("tool_choice must be none or auto, as there are no tools", "tool_choice")
    if _function_name(choice) not in names:
        named = '{"type": "function", "function": {"name": NAME}}'
        message = f"tool_choice must be none, auto, required, or {named} for one of the tools"
        raise InputError(message, "tool_choice")


def _checked_template(parts: Any) -> list[str | int]:
    if not isinstance(parts, list | tuple):
        raise InputError('template must be a list, such as ["Name:", 4, "."]')
    if all(map(is_text, parts)):
        raise InputError("a template needs a hole, which is a whole number of tokens")
    return [part if is_text(part) else COUNT.check("a template's hole", part) for part in parts]


def _plain_items(items: Any) -> Any:
    return list(map(plain, items)) if isinstance(items, list | tuple) else items


_Tokens = Annotated[list[int], BeforeValidator(_plain_items), expecting("a list of whole numbers")]


class _RequestFields(Fields, extra="ignore"):
    """What the fields of a `Request` may hold."""

    prompt: Text | None = None
    messages: Annotated[Any, AfterValidator(_checked_chat)] = None
    prompt_ids: _Tokens | None = None
    id: Annotated[str | int | None, expecting("text or a whole number")] = None
    stop: Annotated[Text | tuple[Text, ...] | list[Text], expecting("text or a list of texts")] = ()
    suffix: Text = ""
    template: Annotated[Any, AfterValidator(_checked_template)] = None
    sample: Annotated[int, within(Values(int, 0, LONGEST))] | None = None
    tools: Annotated[Any, AfterValidator(_checked_tools)] = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
