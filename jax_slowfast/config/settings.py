"""The sampling settings, which the library, the flags and config files share.

Those that apply everywhere are declared here. Each sampler and cache rule declares its own, in its
own file, and the package's `__init__` has registered them all before this module loads.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jax_slowfast.config.registry import (
    CACHES,
    SAMPLERS,
    Class,
    Configurable,
    Context,
    Option,
    declared,
    setting,
)
from jax_slowfast.config.values import COUNT, FRACTION, LONGEST, NON_NEGATIVE, Values, one_of
from jax_slowfast.errors import InputError, suggestion

MOST_DRAFTS = 16


def _with_registered_settings(cls: Class) -> Class:
    for name, option in SAMPLERS.options() + CACHES.options():
        if hasattr(cls, name):
            raise ValueError(f"the setting {name} is declared twice")
        cls.__annotations__[name] = Any
        setattr(cls, name, dataclasses.field(default=None, metadata={"option": option}))
    return cls


@dataclass(frozen=True, kw_only=True)
@_with_registered_settings
class Settings:
    """How to generate. None means the default, and a setting that would be ignored is refused."""

    sampler: str = setting("slowfast", one_of(*SAMPLERS.classes), "which positions a step commits")
    gen_length: int = setting(256, COUNT, "positions in the response")
    block_length: int | None = setting(None, COUNT, "positions in a block (default: all of them)")
    suffix_window: int | None = setting(
        None,
        Values(int, 0, LONGEST, ("none",)),
        "masks after the block that stay in view, plus the last position (default: none, all do)",
        off="none",
    )
    confidence: str | None = setting(
        None,
        one_of("probability", "margin", "entropy", "random"),
        "what the sampler ranks positions by, and holds to its thresholds "
        "(default: probability, or entropy under that sampler)",
    )
    defer_repeats: bool | None = setting(
        None,
        Values(bool),
        "where two neighbours predict the same token, make the less confident one wait a step",
        off=False,
    )
    continue_final_message: bool | None = setting(
        None,
        Values(bool),
        "where a chat ends with the assistant's message, go on with it and open no new turn",
        off=False,
    )
    cache: str = setting("none", one_of(*CACHES.classes), "which positions a step recomputes")
    speculate: int | None = setting(
        None,
        Values(int, 0, MOST_DRAFTS),
        "drafts that a pass verifies: the same tokens in fewer, wider passes (default: 0)",
        off=0,
    )
    cfg_scale: float = setting(0.0, NON_NEGATIVE, "strength of classifier-free guidance")
    temperature: float = setting(0.0, NON_NEGATIVE, "0 takes the likeliest token")
    top_k: int | None = setting(None, COUNT, "draw among the k likeliest tokens")
    top_p: float | None = setting(None, FRACTION, "draw among the likeliest tokens that sum to p")
    seed: int = setting(0, Values(int, 0, 2**64 - 1), "with a prompt's id, fixes its draws")
    early_stop: bool = setting(True, Values(bool), "stop once the answer is complete")

    if TYPE_CHECKING:  # A type checker cannot see the registered fields.

        def __init__(self, **settings: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            value = getattr(self, name)
            if value is None or (value := option.values.check(name, value)) == option.off:
                object.__setattr__(self, name, None if option.owner else option.default)
                continue
            object.__setattr__(self, name, value)
            if reason := _why_ignored(name, vars(self)):
                raise InputError(f"{name} would have no effect: {reason}")
        if self.speculate and self.temperature:
            raise InputError("speculate is for greedy sampling: it cannot go with a temperature")
        if self.speculate and self.cache not in (others := caches_that_allow_drafts()):
            raise InputError(
                f"speculate cannot go with cache {self.cache}, where each step changes what the "
                f"next one reads: use cache {', '.join(others[:-1])} or {others[-1]}"
            )

    def override(self, changes: Mapping[str, Any]) -> "Settings":
        """These settings with `changes` applied. Old ones that no longer apply are dropped."""
        for name in changes.keys() - OPTIONS.keys():
            raise InputError(f"unknown setting {name!r}{suggestion(name, OPTIONS)}")
        merged = {**vars(self), **changes}
        kept = {name: value for name, value in merged.items() if not _why_ignored(name, merged)}
        if merged["sampler"] != self.sampler:  # It was chosen along with the old thresholds.
            del kept["confidence"]
        return Settings(**{**kept, **changes})

    def in_force(self, family_rules: str) -> dict[str, Any]:
        """Every setting that has an effect, with the defaults filled in, as a config holds them."""
        context = context_of(self, family_rules, self.gen_length)
        common = {
            name: value
            for name, value in vars(self).items()
            if not (OPTIONS[name].owner or _why_ignored(name, vars(self)) or name == "confidence")
            if value is not None or OPTIONS[name].off is None
        }
        sampler, cache = (each.configure(vars(self), context) for each in (SAMPLERS, CACHES))
        # Stored fingerprints name the default measure under the fixed sampler alone.
        named = self.sampler == "fixed" or context.confidence != sampler.default_confidence
        return {
            **common,
            **_values_of(sampler),
            **({"confidence": context.confidence} if named else {}),
            **_values_of(cache),
            "block_length": context.block_length,
        }


OPTIONS: dict[str, Option] = {name: option for name, (_, option) in declared(Settings).items()}


def context_of(settings: Settings, family_rules: str, canvas_length: int) -> Context:
    return Context(
        gen_length=settings.gen_length,
        block_length=min(settings.block_length or LONGEST, settings.gen_length),
        has_suffix_window=settings.suffix_window is not None,
        confidence=settings.confidence or SAMPLERS.classes[settings.sampler].default_confidence,
        family_rules=family_rules,
        canvas_length=canvas_length,
    )


def caches_that_allow_drafts() -> list[str]:
    return [name for name, rule in CACHES.classes.items() if rule.allows_drafts]


def _values_of(rule: Configurable) -> dict[str, Any]:
    return {name: getattr(rule, field) for name, (field, _) in declared(rule).items()}


def _why_ignored(name: str, values: Mapping[str, Any]) -> str | None:
    if name in ("top_k", "top_p") and not values["temperature"]:
        return "it needs a temperature above 0"
    if name == "suffix_window" and values["block_length"] is None:
        return "it starts where a block ends, and so needs a block_length"
    if (owner := OPTIONS[name].owner) and not OPTIONS[name].applies(values):
        kind, wanted = owner
        return f"it belongs to {kind} {wanted}, and the {kind} is {values[kind]}"
    return None
