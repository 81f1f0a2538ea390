"""Resolves settings against a model: fills in its defaults, and refuses what cannot go together."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jax_slowfast.caches.base import EXACT
from jax_slowfast.config.registry import CACHES, OPTIONS, REGISTRIES, SAMPLERS, Context, declared
from jax_slowfast.config.settings import CONSTRAINTS, CommonSettings, Settings
from jax_slowfast.decoding.decoders.base import Decoder
from jax_slowfast.decoding.decoders.bidirectional import Bidirectional
from jax_slowfast.decoding.decoders.by_block import ByBlock
from jax_slowfast.decoding.decoders.by_canvas import Renoising
from jax_slowfast.decoding.decoders.by_token import Autoregressive, ByToken, SelfSpeculative
from jax_slowfast.errors import Conflict, InputError, Unsupported
from jax_slowfast.models.causality import Causality
from jax_slowfast.models.interface import Conventions
from jax_slowfast.samplers.base import Sampler

LONGEST_BLOCK = 4096
"""The largest `block_length` of a causal model, whose canvas grows by a block."""
DLLM_SETTINGS = "prompt_interval", "response_interval", "refresh_ratio"
DROPPED_FROM_PRESET = {
    "rules": ("high_confidence", "slow_threshold"),
    "cache": DLLM_SETTINGS,
    "refresh_ratio": ("response_interval",),
    "speculate": ("cache", *DLLM_SETTINGS),
}
"""The parts of the default preset that would undo a setting, or that it cannot go with."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Resolved(CommonSettings):
    """Settings as one model runs them. Only `resolve` makes one."""

    said: Settings
    conventions: Conventions
    values: Mapping[str, Any]
    """Every setting, with the model's defaults. A rule's own defaults are in `rules`."""

    @cached_property
    def rules(self) -> dict[str, Any]:
        """The sampler, the cache rule and any processor, by kind, with all their settings."""
        context = self.context(self.gen_length)
        used = (r for r in REGISTRIES if self.values[r.kind])
        return {r.kind: r.configure(self.values).with_defaults(context) for r in used}

    @property
    def decoder(self) -> Decoder:
        causality, shifted = self.conventions.causality, self.conventions.shifted
        if isinstance(sampler := self.rules["sampler"], Decoder):
            return sampler.of_model(self.conventions)
        if causality is None:
            return Bidirectional(shifted=shifted)
        return ByToken() if causality is Causality.TOKENS else ByBlock(causality=causality)

    @property
    def measure(self) -> str:
        """The measure of confidence that was asked for, or else the sampler's default."""
        return self.confidence or self._default_measure

    @property
    def draws(self) -> bool:
        """Whether the tokens or their confidences are drawn. A sampler may have draws too."""
        return bool(self.temperature) or self.measure == "random"

    @property
    def constraint(self) -> str | None:
        """The name of the setting that the answer must keep to, if any."""
        return next((name for name in CONSTRAINTS if self.values[name]), None)

    @property
    def plugins(self) -> dict[str, str]:
        """The registered rules of the user's that run, as "sampler mine", with their digests."""
        names = ((r, self.values[r.kind]) for r in REGISTRIES if type(self.values[r.kind]) is str)
        return {f"{r.kind} {name}": r.digests[name] for r, name in names if name in r.digests}

    def override(self, changes: Mapping[str, Any]) -> Resolved:
        return resolve(self.said.override(changes), self.conventions)

    def without_idle_filters(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Clients send `top_k` and `top_p` at any temperature, which is no mistake of theirs."""
        draws = changes.get("temperature", self.temperature) or self.decoder.always_draws
        return {k: v for k, v in changes.items() if draws or OPTIONS[k].needs != "temperature"}

    def shortened(self, gen_length: int) -> Resolved:
        if gen_length >= self.gen_length:
            return self
        return resolve(shortened(self.said, self.conventions, gen_length), self.conventions)

    def refuse_n(self) -> None:
        """For the callers that give one answer to each request."""
        if (self.n or 1) > 1:
            raise InputError("n is for generate_many, slowfast generate and slowfast evaluate")

    def context(self, canvas_length: int) -> Context:
        is_causal = self.conventions.causality is not None
        block_length = self.block_length or self.gen_length
        return Context(
            gen_length=self.gen_length,
            block_length=block_length if is_causal else min(block_length, self.gen_length),
            block_causal=is_causal,
            has_suffix_window=self.suffix_window is not None,
            confidence=self.measure,
            family_rules=self.conventions.rules,
            canvas_length=canvas_length,
            strict_threshold=self.conventions.strict_threshold,
        )

    def in_force(self) -> dict[str, Any]:
        """Every setting that has an effect, as stats and fingerprints store them.

        The order and the oddities are part of the stored format: it names `top_k` and `top_p` when
        they are unset, and the default measure of confidence under the fixed sampler alone.
        """
        for kind in self.rules:
            if not isinstance(self.values[kind], str):
                raise InputError(f"a {kind} must be given by name here: register it")
        found = {
            name: self.values[name]
            for name in declared(CommonSettings)
            if self.values[name] is not None or name in ("top_k", "top_p", "block_length")
            if OPTIONS[name].applies(self.values) and name != "confidence"
        }
        found["block_length"] = self.context(self.gen_length).block_length
        names_measure = self.sampler == "fixed" or self.measure != self._default_measure
        for kind, rule in self.rules.items():
            values = {name: getattr(rule, field) for name, (field, _) in declared(rule).items()}
            found |= {name: value for name, value in values.items() if value is not None}
            if kind == "sampler" and names_measure:
                found["confidence"] = self.measure
        return found

    @cached_property
    def _default_measure(self) -> str:
        return SAMPLERS.configure(self.values).default_confidence


def resolve(settings: Settings, conventions: Conventions) -> Resolved:
    """Raises `Unsupported` for what this model cannot do, and `Conflict` for other mistakes."""
    values = with_defaults(settings, conventions)
    common = {field.name: values[field.name] for field in dataclasses.fields(CommonSettings)}
    resolved = Resolved(**common, said=settings, conventions=conventions, values=values)
    for name, reason in _unsupported(resolved):
        shown = f"{name} {values[name]}" if name in ("sampler", "cache", "confidence") else name
        raise Unsupported(f"{shown:.80} is refused: {reason}", name)
    for conflict in _conflicts(resolved):
        raise conflict
    return resolved


def with_defaults(settings: Settings, conventions: Conventions) -> dict[str, Any]:
    """Every setting's value, unchecked: the user's, or the model's, or else the product's."""
    given, defaults = settings.given, {"sampler": "slowfast", "cache": "none"}
    if not (settings.from_config or "sampler" in given):  # A named sampler has its authors' own.
        unset = {
            name for key, names in DROPPED_FROM_PRESET.items() if given.get(key) for name in names
        }
        defaults |= {k: v for k, v in conventions.preset.items() if k not in unset}
    own = conventions.defaults
    if given.get("sampler") not in (None, own.get("sampler")):  # They were chosen for that one.
        own = {name: value for name, value in own.items() if OPTIONS[name].kind != "sampler"}
    values = {**defaults, **own, **given}
    if values["sampler"] == "autoregressive":
        values["block_length"] = given.get("block_length", 1)
    if values["sampler"] == "renoising":  # It has no greedy mode.
        values["temperature"] = values.get("temperature") or 1.0
    if conventions.causality and values["cache"] == "none":  # Both give the same tokens.
        values["cache"] = EXACT
    return {
        name: option.or_default(
            values.get(name) if name in given or option.applies(values) else None
        )
        for name, option in OPTIONS.items()
    }


def length_of(settings: Settings, conventions: Conventions) -> int:
    """The `gen_length` that they come to on a model, which may have its own."""
    return with_defaults(settings, conventions)["gen_length"]


def shortened(settings: Settings, conventions: Conventions, gen_length: int) -> Settings:
    """For a response that has no more than `gen_length` positions."""
    if gen_length >= length_of(settings, conventions):
        return settings
    least = settings.min_length and min(settings.min_length, gen_length)
    return settings.override({"gen_length": gen_length, "min_length": least})


def why_no_drafts(sampler: Sampler) -> str | None:
    if sampler.revises:
        return "a draft takes committed tokens to be final, and this sampler revises them"
    if sampler.keeps_history:
        return "a draft is predicted before its step, and this sampler observes each step in turn"
    return None


def caches_that_allow_drafts() -> list[str]:
    return [name for name, rule in CACHES.classes.items() if rule.allows_drafts]


def _conflicts(settings: Resolved) -> Iterator[Conflict]:
    values = settings.values
    for name, option in OPTIONS.items():
        if values[name] is not None and not option.applies(values):
            yield Conflict(f"{name} would have no effect: {option.why_idle(values)}", name)
    if (settings.min_length or 0) > settings.gen_length:
        message = f"min_length {settings.min_length} is above gen_length {settings.gen_length}"
        yield Conflict(message, "min_length", "gen_length")
    if settings.regex and settings.json_schema:
        yield Conflict("give regex or json_schema, and not both", "regex", "json_schema")
    if settings.speculate:
        for name, message in _against_speculation(settings):
            yield Conflict(message, "speculate", name)


def _against_speculation(settings: Resolved) -> Iterator[tuple[str, str]]:
    context = settings.context(settings.gen_length + (settings.block_length or 0))
    if reason := why_no_drafts(settings.rules["sampler"].build(context)):
        yield "sampler", f"speculate cannot go with sampler {settings.sampler}: {reason}"
    if constraint := settings.constraint:
        yield constraint, f"speculate cannot go with {constraint}, which checks each step"
    if settings.temperature:
        yield "temperature", "speculate is for greedy sampling: it cannot go with a temperature"
    if settings.cache not in (EXACT, *(others := caches_that_allow_drafts())):
        why = "where each step changes what the next one reads"
        advice = f"use cache {', '.join(others[:-1])} or {others[-1]}"
        yield "cache", f"speculate cannot go with cache {settings.cache}, {why}: {advice}"


def _unsupported(settings: Resolved) -> Iterator[tuple[str, str]]:
    """Each setting that this model, or its way of decoding, cannot follow, and why."""
    conventions, decoder = settings.conventions, settings.decoder
    if isinstance(decoder, Renoising) != (conventions.causality is Causality.CANVASES):
        yield "sampler", "DiffusionGemma has no masks, and it alone takes sampler renoising"
    if isinstance(decoder, ByToken) and conventions.causality is not Causality.TOKENS:
        yield "sampler", "it needs a model that is causal by token, such as Nemotron or Llama"
    if not (conventions.has_mask or isinstance(decoder, Autoregressive | Renoising)):
        yield "sampler", "this model has no mask token, so its only sampler is autoregressive"
    if isinstance(decoder, Bidirectional):
        if settings.cache == EXACT:
            yield "cache", "under bidirectional attention, only cache none is exact"
        if settings.cache != "none" and not conventions.has_layers:
            yield "cache", "it needs a model's layers, and this one is a function; use cache none"
        return

    if settings.cache != EXACT:
        yield "cache", "it approximates what this causal model caches exactly; use cache exact"
    if settings.suffix_window is not None:
        yield "suffix_window", "a causal model sees nothing after its block; use none"
    if settings.cfg_scale:
        yield "cfg_scale", "a causal model was never trained on a masked prompt"
    if not 0 < (settings.block_length or 0) <= LONGEST_BLOCK:
        yield "block_length", f"a causal model needs a block_length of at most {LONGEST_BLOCK}"
    if isinstance(decoder, Renoising):
        for name in filter(settings.values.get, ("confidence", "defer_repeats", "speculate")):
            yield name, "it needs masks, and this model draws its whole block anew in each step"
    if isinstance(decoder, Autoregressive | SelfSpeculative):
        for name in filter(settings.values.get, ("confidence", "defer_repeats", "speculate")):
            yield name, f"sampler {settings.sampler} takes every token in order"
    if isinstance(decoder, Autoregressive) and settings.block_length != 1:
        yield "block_length", "sampler autoregressive writes one token at a time"
    if isinstance(decoder, SelfSpeculative):
        if settings.block_length == 1:
            yield "block_length", "a block of 1 leaves sampler self-speculative nothing to draft"
        refused = "temperature", "processor", "frequency_penalty", "presence_penalty", *CONSTRAINTS
        for name in filter(settings.values.get, refused):
            yield name, "sampler self-speculative gives plain greedy tokens; use autoregressive"
