"""Settings as the loop takes them: a pytree of the sampler, the cache rule and the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from jax_slowfast.caches.base import CacheRule
from jax_slowfast.config.registry import CACHES, PROCESSORS, SAMPLERS
from jax_slowfast.config.settings import NO_DRAFTS, Settings, context_of, refuse_n
from jax_slowfast.config.values import LONGEST, Values
from jax_slowfast.decoding.canvas import Canvas
from jax_slowfast.decoding.head.logits import Predictor
from jax_slowfast.decoding.head.steering import TokenBias, token_bias
from jax_slowfast.decoding.model_settings import for_model
from jax_slowfast.errors import InputError
from jax_slowfast.models.causality import Causality
from jax_slowfast.models.interface import Conventions
from jax_slowfast.pytrees import PyTree, static
from jax_slowfast.samplers.autoregressive import SelfSpeculative
from jax_slowfast.samplers.base import Block, Sampler
from jax_slowfast.samplers.revising import RevisingSampler

Output = TypeVar("Output")


class Recipe(PyTree):
    """How to sample. Its numbers are traced, except for those that fix a shape."""

    sampler: Sampler
    cache: CacheRule
    predictor: Predictor
    cfg_scale: float | None
    early_stop: bool
    seed: UInt32[np.ndarray, " 2"]
    """A Threefry key's data, for draws that are given no key."""
    end_ids: tuple[int, ...] = static()
    gen_length: int = static()
    """With the overhang."""
    block_length: int = static()
    shifted: bool = static()
    suffix_window: int | None = static(None)
    drafts: int = static(0)
    confidence: str | None = static(None)
    defer_repeats: bool = False
    bias: TokenBias | None = None
    min_length: int | None = None
    processor: Callable[..., Float[Array, " V"]] | None = None
    """A `LogitsProcessor`, or any pytree that is called as one."""
    causality: Causality | None = static(None)
    overhang: int = static(0)
    """Room after the response, for a last block that is filled whole."""
    constraint_words: int = static(0)
    """The size of a bit mask over the vocabulary, or 0 if no sequence has a regex or a schema."""
    per_sequence: bool = static(False)
    """Whether each number has a leading axis, with an entry for each sequence of the batch."""
    switches: bool = static(False)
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
    def measure(self) -> str:
        """Of confidence."""
        return self.confidence or self.sampler.default_confidence

    @property
    def most_steps(self) -> int:
        extra = self.sampler.extra_steps if isinstance(self.sampler, RevisingSampler) else 0
        rewrite = self.gen_length if self.constraint_words else 0
        return self.gen_length + Values(int, 0, LONGEST).check("extra_steps", extra) + rewrite

    @property
    def most_passes(self) -> int:
        return 2 * self.most_steps + 1 if self.causal_by_token else self.most_steps

    @property
    def causal_by_token(self) -> bool:
        return self.causality is Causality.TOKENS

    @property
    def self_speculates(self) -> bool:
        return isinstance(self.sampler, SelfSpeculative)

    def block_start(self, position: Int[Array, ""], canvas: Canvas) -> Int[Array, ""]:
        """Of the block that holds a position. It is negative if the prompt shares that block."""
        if self.self_speculates:  # Its block starts wherever the last round ended.
            return position
        if self.causality is None:
            return position // self.block_length * self.block_length
        return self.causality.block_start(position, canvas.context_length, self.block_length)

    def check(self) -> None:
        if self.drafts and self.sampler.revises:
            raise InputError(f"speculate cannot go with {type(self.sampler).__name__}: {NO_DRAFTS}")

    def longest_view(self, block: Block, canvas: Canvas) -> Int[Array, ""]:
        """The most response positions in view: to the suffix window's end, and the last one."""
        if self.suffix_window is None:
            return canvas.response_length
        end = jnp.maximum(block.hi + self.suffix_window, canvas.given_until())
        return jnp.minimum(end + 1, canvas.response_length)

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
        refuse_n(settings)
        if settings.constraint:
            raise InputError(
                f"{settings.constraint} is checked on the host between passes, so a recipe cannot "
                "hold it: use load(...).generate"
            )
        return build_recipe(settings, conventions)


def build_recipe(settings: Settings, conventions: Conventions, room: int | None = None) -> Recipe:
    """For a canvas with `room` for a response, of which the settings may use less."""
    gen_length = room or settings.gen_length
    settings, causality = for_model(settings, conventions), conventions.causality
    block_length = settings.block_length or gen_length
    overhang = block_length - 1 if causality and causality.fills_whole_blocks else 0
    if causality and not overhang:  # The canvas must hold a block, as it sets the prompt's grid.
        overhang = max(0, block_length - gen_length)
    gen_length += overhang
    context = context_of(settings, conventions.rules, gen_length)
    context = context._replace(strict_threshold=conventions.strict_threshold)
    predictor = Predictor(
        mask_id=conventions.mask_id,
        temperature=settings.temperature,
        top_k=settings.top_k or 0,
        top_p=1.0 if settings.top_p is None else settings.top_p,
        tempered_confidence=conventions.tempered_confidence,
    )
    sampler, cache, processor = (
        getattr(settings, each.kind) and each.configure(vars(settings), context).build(context)
        for each in (SAMPLERS, CACHES, PROCESSORS)
    )
    # Naming the default measure must not need another program.
    is_default = settings.confidence == sampler.default_confidence == "probability"
    recipe = Recipe(
        sampler=sampler,
        cache=cache,
        predictor=predictor,
        cfg_scale=settings.cfg_scale or None,
        early_stop=settings.early_stop,
        seed=np.array(divmod(settings.seed, 2**32), np.uint32),
        end_ids=conventions.end_ids,
        gen_length=gen_length,
        block_length=min(block_length, gen_length),
        shifted=conventions.shifted,
        suffix_window=settings.suffix_window,
        drafts=settings.speculate or 0,
        confidence=None if is_default else settings.confidence,
        defer_repeats=bool(settings.defer_repeats),
        bias=token_bias(settings, conventions),
        min_length=settings.min_length,
        processor=processor,
        causality=causality,
        overhang=overhang,
    )
    recipe.check()
    return recipe
