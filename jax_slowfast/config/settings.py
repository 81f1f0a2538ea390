"""The sampling settings, which the library, the flags and config files share.

Those that apply everywhere are declared here. Each sampler, cache rule and logits processor
declares its own, in its own file, and they become fields of `Settings` as it is registered.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jax_slowfast.config.registry import (
    CACHES,
    PROCESSORS,
    REGISTRIES,
    SAMPLERS,
    Configurable,
    Context,
    Names,
    Option,
    Registry,
    declared,
    setting,
)
from jax_slowfast.config.values import (
    COUNT,
    FRACTION,
    LONGEST,
    NON_NEGATIVE,
    Biases,
    Pattern,
    Schema,
    Texts,
    Values,
    one_of,
)
from jax_slowfast.errors import InputError, suggestion

MOST_DRAFTS, MOST_SAMPLES = 16, 4096
EXACT = "exact"
"""The cache of every block-causal or autoregressive model, and of no other."""
CONSTRAINTS = "regex", "json_schema"
NO_DRAFTS = "a draft takes committed tokens to be final, and this sampler revises them"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to generate. None means the default, and a setting that would be ignored is refused."""

    sampler: str = setting(
        "slowfast",
        Names(registry=SAMPLERS),
        "which positions a step commits; a causal model has its own default",
    )
    gen_length: int = setting(256, COUNT, "positions in the response")
    block_length: int | None = setting(
        None, COUNT, "positions in a block (default: all of them, or a causal model's own)"
    )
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
        "(default: probability, entropy under that sampler, and random under remdm)",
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
    cache: str = setting("none", Names(registry=CACHES), "which positions a step recomputes")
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
    n: int | None = setting(None, Values(int, 1, MOST_SAMPLES), "answers for each prompt")
    ban: tuple[str, ...] | None = setting(
        None, Texts(), "a token that never appears, with or without a space before it", off=()
    )
    logit_bias: tuple[tuple[int, float], ...] | None = setting(
        None, Biases(), "a number to add to a token's logit", off=()
    )
    min_length: int | None = setting(
        None, Values(int, 0, LONGEST), "no end token comes before this position", off=0
    )
    regex: str | None = setting(None, Pattern(), "a pattern that the whole answer must match")
    json_schema: str | None = setting(None, Schema(), "a JSON Schema that the answer must satisfy")
    processor: str | None = setting(
        None, Names(registry=PROCESSORS), "a logits processor that --plugin registers"
    )

    if TYPE_CHECKING:  # A type checker cannot see the registered fields.

        def __init__(self, **settings: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            value = getattr(self, name)
            if value is None or (value := option.values.check(name, value)) == option.off:
                object.__setattr__(self, name, None if option.kind else option.default)
                continue
            object.__setattr__(self, name, value)
            if reason := _why_ignored(name, vars(self)):
                raise InputError(f"{name} would have no effect: {reason}")
        if (self.min_length or 0) > self.gen_length:
            raise InputError(f"min_length {self.min_length} is above gen_length {self.gen_length}")
        if self.speculate and SAMPLERS.classes[self.sampler].revises:
            raise InputError(f"speculate cannot go with sampler {self.sampler}: {NO_DRAFTS}")
        if self.regex and self.json_schema:
            raise InputError("give regex or json_schema, and not both")
        if self.speculate and self.constraint:
            raise InputError(f"speculate cannot go with {self.constraint}, which checks each step")
        if self.speculate and self.temperature:
            raise InputError("speculate is for greedy sampling: it cannot go with a temperature")
        if self.speculate and not CACHES.classes[self.cache].allows_drafts:
            others = caches_that_allow_drafts()
            raise InputError(
                f"speculate cannot go with cache {self.cache}, where each step changes what the "
                f"next one reads: use cache {', '.join(others[:-1])} or {others[-1]}"
            )

    @property
    def constraint(self) -> str | None:
        """The name of the setting that the answer must keep to, if any."""
        return next((name for name in CONSTRAINTS if getattr(self, name)), None)

    def override(self, changes: Mapping[str, Any]) -> "Settings":
        """These settings with `changes` applied. Old ones that no longer apply are dropped."""
        for kind in changes.keys() & {each.kind for each in REGISTRIES}:
            if changes[kind] is not None:  # First, since a missing plugin explains the rest.
                OPTIONS[kind].values.check(kind, changes[kind])
        for name in changes.keys() - OPTIONS.keys():
            raise InputError(f"unknown setting {name!r}{suggestion(name, OPTIONS)}")
        merged = {**vars(self), **changes}
        kept = {name: value for name, value in merged.items() if not _why_ignored(name, merged)}
        if merged["sampler"] != self.sampler:  # These were chosen for the old sampler.
            kept = {k: v for k, v in kept.items() if OPTIONS[k].kind != "sampler"}
            del kept["confidence"]
        if any(changes.get(name) for name in CONSTRAINTS):  # One takes the other's place.
            kept = {k: v for k, v in kept.items() if k not in CONSTRAINTS}
        return Settings(**{**kept, **changes})

    def in_force(self, family_rules: str) -> dict[str, Any]:
        """Every setting that has an effect, with the defaults filled in, as a config holds them."""
        context = context_of(self, family_rules, self.gen_length)
        # Stored fingerprints name these three when they are unset, and no others.
        always = ("top_k", "top_p", "block_length")
        common = {
            name: value
            for name, value in vars(self).items()
            if value is not None or name in always
            if not (OPTIONS[name].kind or _why_ignored(name, vars(self)) or name == "confidence")
        }
        sampler, *others = (each.configure(vars(self), context) for each in _in_use(self))
        # They also name the default measure under the fixed sampler alone.
        default = SAMPLERS.classes[self.sampler].default_confidence
        named = self.sampler == "fixed" or context.confidence != default
        return {
            **common,
            **_values_of(sampler),
            **({"confidence": context.confidence} if named else {}),
            **{name: value for each in others for name, value in _values_of(each).items()},
            "block_length": context.block_length,
        }


OPTIONS: dict[str, Option] = {}
_COMMON = {name: option for name, (_, option) in declared(Settings).items()}


def _declare_registered_settings() -> None:
    """Makes `Settings` anew in place, so that those who imported it see the new fields."""
    options = dict(_COMMON)
    for registry in REGISTRIES:
        for name, option in registry.options().items():
            if name in options or (hasattr(Settings, name) and name not in OPTIONS):
                raise InputError(f"the name {name} is taken: {option.owners[-1]} needs another")
            options[name] = option
    # A setting that its class has dropped stays, with no owner, since older instances hold it.
    options |= {
        k: dataclasses.replace(v, owners=()) for k, v in OPTIONS.items() if k not in options
    }
    fields = [
        (name, Any, dataclasses.field(default=None if option.kind else option.default))
        for name, option in options.items()
    ]
    hook = {"__post_init__": Settings.__post_init__}
    made = dataclasses.make_dataclass("Settings", fields, namespace=hook, frozen=True, kw_only=True)
    for name in ("__init__", "__eq__", "__hash__", "__repr__", "__dataclass_fields__", *options):
        setattr(Settings, name, getattr(made, name))
    OPTIONS.clear()
    OPTIONS.update(options)


_declare_registered_settings()
Registry.on_change.append(_declare_registered_settings)


def shortened(settings: Settings, gen_length: int) -> Settings:
    """For a response that has no more than `gen_length` positions."""
    length = min(gen_length, settings.gen_length)
    least = settings.min_length and min(settings.min_length, length)
    return dataclasses.replace(settings, gen_length=length, min_length=least)


def refuse_n(settings: Settings) -> None:
    """For the callers that give one answer to each request."""
    if (settings.n or 1) > 1:
        raise InputError("n is for the commands generate and evaluate, and for generate_many")


def plugins_in(settings: Settings) -> dict[str, str]:
    """The user's rules that these settings run, such as "sampler mine", with their digests."""
    chosen = ((each, getattr(settings, each.kind)) for each in REGISTRIES)
    return {
        f"{each.kind} {name}": each.digests[name] for each, name in chosen if name in each.digests
    }


def plugin_digests(settings: Settings) -> list[str]:
    """Of the user's code that these settings run, for a fingerprint to cover."""
    return list(plugins_in(settings).values())


def measure_of(settings: Settings) -> str:
    """The measure of confidence that was asked for, or else the sampler's default."""
    return settings.confidence or SAMPLERS.classes[settings.sampler].default_confidence


def context_of(settings: Settings, family_rules: str, canvas_length: int) -> Context:
    block_causal = settings.cache == EXACT
    block_length = settings.block_length or settings.gen_length
    return Context(
        gen_length=settings.gen_length,
        block_length=block_length if block_causal else min(block_length, settings.gen_length),
        block_causal=block_causal,
        has_suffix_window=settings.suffix_window is not None,
        confidence=measure_of(settings),
        family_rules=family_rules,
        canvas_length=canvas_length,
    )


def caches_that_allow_drafts() -> list[str]:
    return [name for name, rule in CACHES.classes.items() if rule.allows_drafts and name != EXACT]


def _in_use(settings: Settings) -> list[Registry]:
    return [each for each in REGISTRIES if getattr(settings, each.kind)]


def _values_of(rule: Configurable) -> dict[str, Any]:
    values = {name: getattr(rule, field) for name, (field, _) in declared(rule).items()}
    return {name: value for name, value in values.items() if value is not None}


def _why_ignored(name: str, values: Mapping[str, Any]) -> str | None:
    if name in ("top_k", "top_p") and not values["temperature"]:
        return "it needs a temperature above 0"
    if name == "suffix_window" and values["block_length"] is None:
        return "it starts where a block ends, and so needs a block_length"
    if not (option := OPTIONS[name]).applies(values):
        kind, owners = str(option.kind), " or ".join(option.owners)
        return f"it belongs to {kind} {owners}, and the {kind} is {values[kind] or 'not set'}"
    return None
