"""The sampling settings, which the library, the flags and config files share.

Those that apply everywhere are declared here. Each sampler, cache rule and logits processor
declares its own, in its own file. `decoding/resolve.py` says what they come to on a model.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from jax_slowfast.config.registry import (
    CACHES,
    OPTIONS,
    PROCESSORS,
    REGISTRIES,
    SAMPLERS,
    Names,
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
    TopK,
    Values,
    Variables,
    one_of,
)
from jax_slowfast.errors import InputError, suggestion

MOST_DRAFTS, MOST_SAMPLES, MOST_TOP = 16, 4096, 20
PENALTY = Values(float, -2, 2)
CONSTRAINTS = "regex", "json_schema"


@dataclass(frozen=True, kw_only=True)
class CommonSettings:
    """The settings that belong to no one sampler, cache rule or processor."""

    sampler: str = setting(
        None,
        Names(registry=SAMPLERS),
        "which positions a step commits (default: slowfast, or a causal model's own)",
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
        needs="block_length",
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
    reasoning_effort: str | None = setting(
        None,
        one_of("none", "minimal", "low", "medium", "high", "xhigh", "max"),
        "none turns the model's thinking off, and any other turns it on",
    )
    chat_template_kwargs: str | None = setting(
        None, Variables(), "variables for the chat template, such as enable_thinking", off="{}"
    )
    cache: str = setting(
        None,
        Names(registry=CACHES),
        "which positions a step recomputes (default: none, or exact for a causal model)",
    )
    speculate: int | None = setting(
        None,
        Values(int, 0, MOST_DRAFTS),
        "drafts that a pass verifies: the same tokens in fewer, wider passes (default: 0)",
        off=0,
    )
    cfg_scale: float = setting(0.0, NON_NEGATIVE, "strength of classifier-free guidance")
    temperature: float = setting(0.0, NON_NEGATIVE, "0 takes the likeliest token")
    top_k: int | None = setting(
        None, TopK(int, 1, LONGEST), "draw among the k likeliest tokens", needs="temperature"
    )
    top_p: float | None = setting(
        None, FRACTION, "draw among the likeliest tokens that sum to p", needs="temperature"
    )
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
    frequency_penalty: float | None = setting(
        None, PENALTY, "taken from a token's logit for each time that the answer has it", off=0
    )
    presence_penalty: float | None = setting(
        None, PENALTY, "taken from a token's logit once, if the answer has it", off=0
    )
    top_logprobs: int | None = setting(
        None,
        Values(int, 0, MOST_TOP),
        "likeliest tokens that a result lists at each position",
        off=0,
    )
    regex: str | None = setting(None, Pattern(), "a pattern that the whole answer must match")
    json_schema: str | None = setting(None, Schema(), "a JSON Schema that the answer must satisfy")
    processor: str | None = setting(
        None, Names(registry=PROCESSORS), "a logits processor that --plugin registers"
    )


OPTIONS.update((name, option) for name, (_, option) in declared(CommonSettings).items())


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Settings:
    """What the user said about how to generate. The model's defaults fill in the rest.

    Each value is checked here. Whether they go together depends on the model, and is checked when
    they are used. A setting can be read as an attribute, which is None where it is off or where a
    model or a rule decides it.
    """

    given: Mapping[str, Any]
    from_config: bool
    """A config is complete: the model's default preset does not lie beneath it."""

    def __init__(self, /, **settings: Any) -> None:
        # These come first, since a missing plugin explains its unknown settings.
        kinds, given = [registry.kind for registry in REGISTRIES], {}
        for name in sorted(settings, key=lambda name: name not in kinds):
            if name not in OPTIONS:
                raise InputError(f"unknown setting {name!r}{suggestion(name, OPTIONS)}")
            if settings[name] is not None:
                given[name] = OPTIONS[name].values.check(name, settings[name])
        given = {name: value for name, value in given.items() if value is not None}
        vars(self).update(given=given, from_config=False)

    def override(self, changes: Mapping[str, Any]) -> "Settings":
        """These settings with `changes`, where None unsets one. Those made idle are dropped."""
        merged = {**self.given, **changes}
        changed = {name for name in changes if merged[name] is not None or name in self.given}
        sampler = self.given.get("sampler")
        has_new_sampler = sampler is not None and merged["sampler"] != sampler
        # A config that names no sampler was written for SlowFast.
        is_implied = self.from_config and sampler is None
        leaves_slowfast = is_implied and merged.get("sampler") not in (None, "slowfast")

        def stays(name: str) -> bool:
            option = OPTIONS[name]
            if name == "confidence":
                return not (has_new_sampler or leaves_slowfast)
            if has_new_sampler and option.kind == "sampler":
                return False  # It was chosen for the old one.
            if name in CONSTRAINTS:  # One takes the other's place.
                return not any(map(changes.get, CONSTRAINTS))
            return (option.kind or option.needs) not in changed or option.applies(merged)

        kept = {name: value for name, value in self.given.items() if stays(name)}
        return settings_from({**kept, **changes}, from_config=self.from_config)

    def __getattr__(self, name: str) -> Any:
        if name not in OPTIONS:
            raise AttributeError(f"there is no setting {name!r}")
        return OPTIONS[name].or_default(self.given.get(name))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"Settings({', '.join(f'{name}={value!r}' for name, value in self.given.items())})"

    def _identity(self) -> Hashable:
        """A sampler or processor that is an object may hold arrays, and so equals only itself."""
        return self.from_config, frozenset(
            (name, value if isinstance(value, str | int | float | tuple) else id(value))
            for name, value in self.given.items()
        )


def settings_from(given: Mapping[str, Any], from_config: bool) -> Settings:
    """The inverse of `vars(settings)`."""
    settings = Settings(**given)
    vars(settings)["from_config"] = from_config
    return settings
