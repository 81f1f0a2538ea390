"""Every sampling setting, declared once for the library, the flags and config files."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax_slowfast.errors import InputError, suggestion

LONGEST = 2**20
"""The limit on every count of positions or steps."""
MOST_DRAFTS = 16

_RULE_COLUMNS = ("min_confidence", "high_confidence", "slow_steps", "slow_threshold")
RULES: dict[str, dict[str, Any]] = {
    "paper": dict(zip(_RULE_COLUMNS, (0.1, 0.85, 8, "none"), strict=True)),
    "llada": dict(zip(_RULE_COLUMNS, (0.3, 0.9, 6, 0.9), strict=True)),
    "dream": dict(zip(_RULE_COLUMNS, (0.1, 0.9, 6, 0.8), strict=True)),
}


def plain(value: Any) -> Any:
    """Python's own numbers in place of NumPy's or JAX's."""
    return value.tolist() if hasattr(value, "tolist") else value


@dataclass(frozen=True)
class Values:
    """The values that a setting takes: numbers of one kind within bounds, or some words."""

    kind: type | None = None
    least: float = 0
    most: float = math.inf
    words: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.kind is bool:
            return "true or false"
        if self.kind is None:
            return f"one of {', '.join(self.words)}"
        noun = "a whole number" if self.kind is int else "a number"
        bounds = f"from {self.least} " + ("up" if self.most == math.inf else f"to {self.most}")
        return " or ".join([f"{noun} {bounds}", *self.words])

    def check(self, name: str, value: Any) -> Any:
        """The value as its plain Python type, so that 1 and 1.0 share a compiled program."""
        if isinstance(value := plain(value), str):
            valid = value in self.words
        elif self.kind is None or self.kind is bool or isinstance(value, bool):
            valid = type(value) is self.kind
        else:
            number: Any = numbers.Integral if self.kind is int else numbers.Real
            valid = isinstance(value, number) and self.least <= value <= min(self.most, 1e30)
        if not valid:
            raise InputError(f"{name} must be {self}, not {value!r}")
        return value if isinstance(value, str) or self.kind is None else self.kind(value)


@dataclass(frozen=True)
class Option:
    help: str
    values: Values
    needs: tuple[str, str] | None = None
    """The setting and value under which alone this one has an effect."""
    default: Any = None
    """The value in force where the setting is None, unless the rules or other settings give it."""
    off: Any = None
    """For a feature that is off by default: the value that turns it off again, and means None."""


def _setting(
    help: str,
    values: Values,
    needs: tuple[str, str] | None = None,
    default: Any = None,
    off: Any = None,
) -> Any:
    option = Option(help, values, needs, default, off)
    return dataclasses.field(default=None if needs else default, metadata={"option": option})


def _words(*words: str) -> Values:
    return Values(words=words)


_COUNT, _SHARE, _AMOUNT = Values(int, 1, LONGEST), Values(float, 0, 1), Values(float)
_SLOWFAST, _THRESHOLD = ("sampler", "slowfast"), ("sampler", "threshold")
_FIXED, _ENTROPY, _DLLM = ("sampler", "fixed"), ("sampler", "entropy"), ("cache", "dllm")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to generate. None means the default, and a setting that would be ignored is refused."""

    sampler: str = _setting(
        "which positions a step commits",
        _words("slowfast", "threshold", "fixed", "entropy"),
        default="slowfast",
    )
    gen_length: int = _setting("positions in the response", _COUNT, default=256)
    block_length: int | None = _setting("positions in a block (default: all of them)", _COUNT)
    suffix_window: int | None = _setting(
        "masks past the block that a pass sees, beside the last (default: none, to see them all)",
        Values(int, 0, LONGEST, ("none",)),
        off="none",
    )
    cache: str = _setting(
        "which rows a step recomputes",
        _words("none", "dllm", "prefix", "dual", "rolling"),
        default="none",
    )
    speculate: int | None = _setting(
        "drafts that a pass verifies: the same tokens in fewer, wider passes (default: 0)",
        Values(int, 0, MOST_DRAFTS),
        off=0,
    )
    cfg_scale: float = _setting("strength of classifier-free guidance", _AMOUNT, default=0.0)
    temperature: float = _setting("0 takes the likeliest token", _AMOUNT, default=0.0)
    top_k: int | None = _setting("draw among the k likeliest tokens", _COUNT)
    top_p: float | None = _setting("draw among the likeliest tokens that add up to p", _SHARE)
    seed: int = _setting("with a row's id, fixes its draws", Values(int, 0, 2**64 - 1), default=0)
    early_stop: bool = _setting("end a row once its answer is whole", Values(bool), default=True)

    rules: str | None = _setting(
        "whose version of SlowFast (default: the model's family)", _words(*RULES), _SLOWFAST
    )
    min_confidence: float | None = _setting(
        "confidence that extends the horizon (default: by the rules)", _SHARE, _SLOWFAST
    )
    high_confidence: float | None = _setting(
        "confidence that a fast step commits (default: by the rules)", _SHARE, _SLOWFAST
    )
    slow_steps: int | None = _setting(
        "most steps in a slow phase (default: by the rules)", _COUNT, _SLOWFAST
    )
    slow_threshold: float | str | None = _setting(
        "confidence that a slow step commits, or none (default: by the rules)",
        Values(float, 0, 1, ("none",)),
        _SLOWFAST,
    )
    slow_tokens: int | None = _setting("fewest tokens in a slow step", _COUNT, _SLOWFAST, 1)
    fast_tokens: int | None = _setting("fewest tokens in a fast step", _COUNT, _SLOWFAST, 1)
    window: int | None = _setting("horizons that must agree", Values(int, 1, 1024), _SLOWFAST, 2)
    max_variance: float | None = _setting(
        "variance below which they agree", _AMOUNT, _SLOWFAST, 1.0
    )

    threshold: float | None = _setting("confidence that a step commits", _SHARE, _THRESHOLD, 0.9)

    entropy_bound: float | None = _setting(
        "entropy that a step's commits may add up to, without the largest", _AMOUNT, _ENTROPY, 0.1
    )

    steps: int | None = _setting("steps over all blocks (default: one a position)", _COUNT, _FIXED)
    schedule: str | None = _setting(
        "how tokens are shared among the steps", _words("even", "dream"), _FIXED, "even"
    )
    confidence: str | None = _setting(
        "what ranks the positions",
        _words("probability", "margin", "entropy", "random"),
        _FIXED,
        "probability",
    )

    prompt_interval: int | None = _setting("steps between prompt refreshes", _COUNT, _DLLM, 15)
    response_interval: int | None = _setting("steps between response refreshes", _COUNT, _DLLM, 5)
    refresh_ratio: float | None = _setting(
        "share of the response that V-verify recomputes in between", _SHARE, _DLLM, 0.25
    )

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            value = getattr(self, name)
            if value is None or (value := option.values.check(name, value)) == option.off:
                object.__setattr__(self, name, None if option.needs else option.default)
                continue
            object.__setattr__(self, name, value)
            if reason := _why_ignored(name, vars(self)):
                raise InputError(f"{name} would have no effect: {reason}")
        if self.speculate and self.temperature:
            raise InputError("speculate is for greedy sampling: it cannot go with a temperature")
        if self.speculate and self.cache == "dllm":
            raise InputError(
                "speculate cannot go with cache dllm, where each step changes what the "
                "next one reads: use cache none, prefix, dual or rolling"
            )

    def override(self, changes: Mapping[str, Any]) -> "Settings":
        """These settings with `changes` on top. Old values that would lose their effect go."""
        for name in changes.keys() - OPTIONS.keys():
            raise InputError(f"unknown setting {name!r}{suggestion(name, OPTIONS)}")
        merged = {**vars(self), **changes}
        kept = {name: value for name, value in merged.items() if not _why_ignored(name, merged)}
        return Settings(**{**kept, **changes})

    def in_force(self, family_rules: str) -> dict[str, Any]:
        """Every setting that has an effect, with the defaults filled in for a model's family."""
        rules = self.rules or family_rules
        defaults = {"rules": rules, "steps": self.gen_length, **RULES[rules]}
        values = {
            name: defaults.get(name, OPTIONS[name].default) if value is None else value
            for name, value in vars(self).items()
            if not _why_ignored(name, vars(self))
            if value is not None or OPTIONS[name].off is None
        }
        return {**values, "block_length": min(self.block_length or LONGEST, self.gen_length)}


OPTIONS: dict[str, Option] = {
    field.name: field.metadata["option"] for field in dataclasses.fields(Settings)
}


def _why_ignored(name: str, values: Mapping[str, Any]) -> str | None:
    if name in ("top_k", "top_p") and not values["temperature"]:
        return "it needs a temperature above 0"
    if name == "suffix_window" and values["block_length"] is None:
        return "it starts where a block ends, and so needs a block_length"
    if needs := OPTIONS[name].needs:
        owner, wanted = needs
        if values[owner] != wanted:
            return f"it belongs to {owner} {wanted}, and the {owner} is {values[owner]}"
    return None
