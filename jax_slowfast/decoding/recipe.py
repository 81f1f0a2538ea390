"""Settings as the loop takes them: a pytree of the decoder, the sampler, the cache and the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from jax_slowfast.caches.base import CacheRule
from jax_slowfast.config.settings import Settings
from jax_slowfast.config.values import LONGEST, Values
from jax_slowfast.decoding.decoders.base import Decoder
from jax_slowfast.decoding.head.logits import Predictor
from jax_slowfast.decoding.head.steering import Penalties, TokenBias, penalties, token_bias
from jax_slowfast.decoding.policies import (
    AnyPolicy,
    Constrained,
    DeferringRepeats,
    Policy,
    Revising,
)
from jax_slowfast.decoding.resolve import Resolved, resolve, why_no_drafts
from jax_slowfast.errors import InputError
from jax_slowfast.models.interface import Conventions
from jax_slowfast.pytrees import PyTree, static
from jax_slowfast.samplers.base import Sampler, SamplerSettings
from jax_slowfast.samplers.revising import RevisingSampler

Output = TypeVar("Output")


class Recipe(PyTree):
    """How to sample. Its numbers are traced, except for those that fix a shape."""

    decoder: Decoder
    sampler: Sampler
    cache: CacheRule
    predictor: Predictor
    cfg_scale: float | None
    early_stop: bool
    seed: UInt32[np.ndarray, " 2"]
    """A Threefry key's data, for draws that are given no key."""
    end_ids: tuple[int, ...] = static()
    gen_length: int = static()
    """The response's length plus `overhang`."""
    block_length: int = static()
    suffix_window: int | None = static(default=None)
    drafts: int = static(default=0)
    confidence: str | None = static(default=None)
    defer_repeats: bool = False
    bias: TokenBias | None = None
    min_length: int | None = None
    penalties: Penalties | None = None
    lists_top: bool | None = None
    """Whether the state keeps each position's likeliest tokens. None leaves no room for them."""
    processor: Callable[..., Float[Array, " V"]] | None = None
    """A `LogitsProcessor`, or any pytree that is called as one."""
    overhang: int = static(default=0)
    """Room after the response, for a last block that is filled whole."""
    bitmask_words: int = static(default=0)
    """The size of a token bitmask, or 0 if no sequence has a regex or a schema."""
    per_sequence: bool = static(default=False)
    """Whether each number has a leading axis, with an entry for each sequence of the batch."""
    switches: bool = static(default=False)
    """Whether the program is compiled with an option under which `lax.switch` copies nothing."""

    @property
    def slots_per_sequence(self) -> int:
        """Guidance runs each sequence twice, with a KV cache for each side."""
        return 1 if self.cfg_scale is None else 2

    @property
    def canvases(self) -> int:
        """A sequence's canvas and its drafts. One forward pass yields at most this many steps."""
        return 1 + self.drafts

    @property
    def uses_store(self) -> bool:
        return self.cache.uses_kv_cache or self.sampler.keeps_history

    @property
    def watched_length(self) -> int:
        """The most positions of a sequence that one step predicts."""
        return min(self.block_length * (2 if self.sampler.looks_ahead else 1), self.gen_length)

    @property
    def measure(self) -> str:
        """The name of the confidence measure in force."""
        return self.confidence or self.sampler.default_confidence

    @property
    def most_steps(self) -> int:
        extra = self.sampler.extra_steps if isinstance(self.sampler, RevisingSampler) else 0
        rewrite = self.gen_length if self.bitmask_words else 0
        plain = self.decoder.most_steps(self.gen_length, self.block_length)
        return plain + Values(int, 0, LONGEST).check("extra_steps", extra) + rewrite

    @property
    def policy(self) -> AnyPolicy:
        """Made when it is needed, so that `replace(sampler=...)` is enough."""
        sampler = self.sampler
        plain = Revising(sampler) if isinstance(sampler, RevisingSampler) else Policy(sampler)
        # The switch is traced, so that sequences of one batch may differ in it.
        policy = DeferringRepeats(plain, self.defer_repeats, self.end_ids)
        return Constrained(policy) if self.bitmask_words else policy

    def check(self) -> None:
        """Refuses a sampler that `replace` put in, and that this recipe cannot run."""
        if self.drafts and (reason := why_no_drafts(self.sampler)):
            raise InputError(f"speculate cannot go with {type(self.sampler).__name__}: {reason}")
        if isinstance(self.decoder, SamplerSettings) and type(self.sampler) is not Sampler:
            raise InputError(
                "a recipe that decodes left to right, or from noise, takes no sampler of your own"
            )

    def vmap(self, function: Callable[..., Output]) -> Callable[..., Output]:
        """Maps `function(recipe, ...)` over a batch, giving each sequence its own numbers."""

        def batched(*arguments: Any) -> Output:
            axes = 0 if self.per_sequence else None, *[0] * len(arguments)
            return jax.vmap(function, axes)(self, *arguments)

        return batched

    def of(self, sequences: Int[Array, " W"]) -> Recipe:
        """The recipe for a batch that is made of these sequences."""
        return jax.tree.map(lambda a: a[sequences], self) if self.per_sequence else self

    @classmethod
    def build(cls, settings: Settings, conventions: Conventions) -> Recipe:
        resolved = resolve(settings, conventions)
        resolved.refuse_n()
        if resolved.constraint:
            raise InputError(
                f"{resolved.constraint} is checked on the host between passes, so a recipe cannot "
                "hold it: use load(...).generate"
            )
        return build_recipe(resolved)


def build_recipe(settings: Resolved, room: int | None = None) -> Recipe:
    """For a canvas with `room` for a response, of which the settings may use less."""
    conventions, decoder = settings.conventions, settings.decoder
    length = room or settings.gen_length
    block_length = settings.block_length or length
    overhang = decoder.overhang(length, block_length)
    context = settings.context(length + overhang)
    rules = {kind: rule.build(context) for kind, rule in settings.rules.items()}
    # Naming the default measure must not need another program.
    is_default = settings.confidence == rules["sampler"].default_confidence == "probability"
    return Recipe(
        **rules,
        decoder=decoder,
        predictor=Predictor(
            mask_id=conventions.mask_id,
            temperature=settings.temperature,
            top_k=settings.top_k or 0,
            top_p=1.0 if settings.top_p is None else settings.top_p,
            tempered_confidence=conventions.tempered_confidence,
        ),
        cfg_scale=settings.cfg_scale or None,
        early_stop=settings.early_stop,
        seed=np.array(divmod(settings.seed, 2**32), np.uint32),
        end_ids=conventions.end_ids,
        gen_length=length + overhang,
        block_length=min(block_length, length + overhang),
        suffix_window=settings.suffix_window,
        drafts=settings.speculate or 0,
        confidence=None if is_default else settings.confidence,
        defer_repeats=bool(settings.defer_repeats),
        bias=token_bias(settings),
        min_length=settings.min_length,
        penalties=penalties(settings),
        lists_top=True if settings.top_logprobs else None,
        overhang=overhang,
    )
