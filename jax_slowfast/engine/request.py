"""What goes into a generation, and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from jax_slowfast.config.settings import Settings
from jax_slowfast.config.values import plain
from jax_slowfast.errors import InputError

PROMPT_FIELDS = ("prompt", "messages", "prompt_ids")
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

    def __post_init__(self) -> None:
        tidied = {
            "id": plain(self.id),
            "stop": () if self.stop is None else plain(self.stop),
            "suffix": "" if self.suffix is None else self.suffix,
            "messages": plain(self.messages),
        }
        for name, value in tidied.items():
            object.__setattr__(self, name, value)
        if isinstance(self.messages, list | tuple):
            object.__setattr__(self, "messages", list(map(_with_parts_joined, self.messages)))
        given = [name for name in PROMPT_FIELDS if getattr(self, name) is not None]
        if len(given) != 1:
            has = " and ".join(given) or "none"
            raise InputError(f"give one of {', '.join(PROMPT_FIELDS)}; this has {has}")
        _check("prompt", self.prompt is None or _is_text(self.prompt), "text")
        _check("suffix", _is_text(self.suffix), "text")
        _check("id", type(self.id) in (str, int, type(None)), "text or a whole number")
        _check("stop", _is_text(self.stop) or _all(_is_text, self.stop), "text or a list of texts")
        if self.messages is not None:
            valid = _all(_is_message, self.messages) and len(self.messages) > 0
            _check("messages", valid, "a list of objects that each have text as role and content")
        if self.prompt_ids is not None:
            ids = plain(self.prompt_ids)
            ids = list(map(plain, ids)) if isinstance(ids, list | tuple) else ids
            _check(
                "prompt_ids", _all(lambda token: type(token) is int, ids), "a list of whole numbers"
            )
            object.__setattr__(self, "prompt_ids", ids)

    @property
    def stops(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    def id_or(self, index: int) -> str | int:
        return index if self.id is None else self.id


@dataclass(frozen=True, kw_only=True)
class Customised(Request):
    """A request with settings of its own, which must need no other program than the run's."""

    changes: Mapping[str, Any]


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
    token_ids: list[int] = field(default_factory=list)
    unmask_step: list[int] = field(default_factory=list)
    confidence: list[float] = field(default_factory=list)
    tokens: int = 0
    """How many positions belong to the answer, with whatever ends it."""
    steps: int = 0
    passes: int = 0
    rows_computed: int = 0
    """The positions recomputed, summed over the steps: the work, on any hardware."""

    @classmethod
    def failure(cls, index: int, id: str | int, error: object) -> Self:
        return cls(index=index, id=id, finish_reason="error", error=str(error))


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


def field_for(prompt: Any) -> str:
    """Which of `PROMPT_FIELDS` a value is, by its form."""
    if not isinstance(prompt, list | tuple):
        return "prompt"
    return "prompt_ids" if prompt and _all(lambda a: type(plain(a)) is int, prompt) else "messages"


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


def _check(name: str, valid: bool, expected: str) -> None:
    if not valid:
        raise InputError(f"{name} must be {expected}")


def _is_text(value: Any) -> bool:
    """Half of a surrogate pair can be written in JSON, but no tokenizer takes it."""
    return isinstance(value, str) and value.encode(errors="ignore").decode() == value


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and all(_is_text(value.get(k)) for k in ("role", "content"))


def _all(test: Any, values: Any) -> bool:
    return isinstance(values, list | tuple) and all(map(test, values))
