"""Settings as one model takes them: with its authors' defaults, and without what it cannot do."""

from collections.abc import Iterator
from typing import Any

from jax_slowfast.config.registry import SAMPLERS
from jax_slowfast.config.settings import CONSTRAINTS, EXACT, OPTIONS, Settings
from jax_slowfast.errors import InputError
from jax_slowfast.models.causality import Causality
from jax_slowfast.models.interface import Conventions

LONGEST_BLOCK = 4096
"""Of a causal model, whose canvas grows by a block."""


def for_model(settings: Settings, conventions: Conventions) -> Settings:
    """Fills in what the settings leave open. Doing so twice changes nothing."""
    for name, reason in _senseless(settings, conventions):
        value = getattr(settings, name)
        is_word = isinstance(value, str) and name not in CONSTRAINTS
        raise InputError(f"{name}{f' {value}' * is_word} is refused: {reason}")
    if conventions.causality is None:
        return settings
    values = vars(settings)
    defaults = {
        name: value
        for name, value in conventions.defaults.items()
        if values[name] is None and OPTIONS[name].applies(values)
    }
    if settings.sampler == "autoregressive":
        defaults["block_length"] = 1
    elif not (settings.block_length or defaults.get("block_length")):
        raise InputError("these conventions are block-causal, and so need a block_length")
    return Settings(**values | defaults | {"cache": EXACT})


def in_force(settings: Settings, conventions: Conventions) -> dict[str, Any]:
    """Every setting that has an effect on this model, as stats and fingerprints hold them."""
    return for_model(settings, conventions).in_force(conventions.rules)


def _senseless(settings: Settings, conventions: Conventions) -> Iterator[tuple[str, str]]:
    """Each setting that this model or sampler cannot follow, and why."""
    reads_causally = SAMPLERS.classes[settings.sampler].reads_causally
    if reads_causally and conventions.causality is not Causality.TOKENS:
        yield "sampler", "it needs a model that is causal by token, such as Nemotron or Llama"
    if not conventions.has_mask and settings.sampler != "autoregressive":
        yield "sampler", "this model has no mask token, so its only sampler is autoregressive"
    if conventions.causality is None:
        if settings.cache == EXACT:
            yield "cache", "under bidirectional attention, only cache none is exact"
        return

    if settings.cache not in ("none", EXACT):
        yield "cache", "it approximates what this causal model caches exactly; use cache exact"
    if settings.suffix_window is not None:
        yield "suffix_window", "a causal model sees nothing after its block; use none"
    if settings.cfg_scale:
        yield "cfg_scale", "a causal model was never trained on a masked prompt"
    if (settings.block_length or 0) > LONGEST_BLOCK:
        yield "block_length", f"a causal model's is at most {LONGEST_BLOCK}"
    if reads_causally:
        for name in ("confidence", "defer_repeats", "speculate"):
            if getattr(settings, name):
                yield name, f"sampler {settings.sampler} takes every token in order"
    if settings.sampler == "autoregressive" and settings.block_length not in (None, 1):
        yield "block_length", "sampler autoregressive writes one token at a time"
    if settings.sampler == "self-speculative":
        if settings.block_length == 1:
            yield "block_length", "a block of 1 leaves sampler self-speculative nothing to draft"
        for name in ("temperature", "processor", *CONSTRAINTS):
            if getattr(settings, name):
                yield name, "sampler self-speculative gives plain greedy tokens; use autoregressive"
