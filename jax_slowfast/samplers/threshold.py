"""Fast-dLLM's parallel decoding (Wu et al., arXiv 2505.22618), and LLaDA2.1's edits on top."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jax_slowfast.config.registry import Context, register, setting
from jax_slowfast.config.values import FRACTION, Values
from jax_slowfast.errors import InputError
from jax_slowfast.samplers.base import Block, Distribution, Sampler, SamplerSettings, confident
from jax_slowfast.samplers.revising import RevisingSampler, room_for

EDIT_STEPS = 16


@register("threshold")
@dataclass(frozen=True)
class ThresholdSettings(SamplerSettings):
    threshold: float = setting(
        0.9, FRACTION, "confidence that a step commits; a causal model has its own default"
    )
    edit_threshold: float | str | None = setting(
        None,
        Values(float, 0, 1, ("none",)),
        "confidence above which a token of the block is overwritten (default: none, or LLaDA2.1's)",
    )
    max_edit_steps: int | None = setting(
        None, Values(int, 0, 1024), f"most steps in a block that is full (default: {EDIT_STEPS})"
    )

    def with_defaults(self, context: Context) -> Self:
        if self.edit_threshold not in (None, "none"):
            given = self.max_edit_steps
            return replace(self, max_edit_steps=EDIT_STEPS if given is None else given)
        if self.max_edit_steps is not None:
            raise InputError("max_edit_steps would have no effect: it needs an edit_threshold")
        return self

    def build(self, context: Context) -> Threshold | Editing:
        threshold = self.threshold
        if context.strict_threshold:
            threshold = float(np.nextafter(np.float32(threshold), np.float32(2)))
        if self.edit_threshold is None or self.max_edit_steps is None:
            return Threshold(threshold)
        room = room_for((context.gen_length // context.block_length + 2) * self.max_edit_steps)
        return Editing(threshold, float(self.edit_threshold), self.max_edit_steps, extra_steps=room)


class Threshold(Sampler):
    """Commits every masked position of the block whose confidence reaches the threshold."""

    scores_at_random: ClassVar[bool] = False

    threshold: float

    def select(
        self, memory: tuple[()], block: Block, scores: Float[Array, " G"]
    ) -> tuple[Bool[Array, " G"], tuple[()]]:
        return block.apply(confident, scores, self.threshold), memory


class Editing(RevisingSampler):
    """As `Threshold`, and overwrites the block's tokens where it is sure of another.

    A full block is left after a step that edits nothing. The memory counts the steps in it.
    """

    predicts_written = keeps_first_commit = True

    threshold: float
    edit_threshold: float
    max_edit_steps: int

    def begin(self, block: Block) -> Int[Array, ""]:
        return jnp.int32(0)

    def score(self, distribution: Distribution, key: PRNGKeyArray) -> Float[Array, ""]:
        return jnp.where(distribution.token == distribution.current, -1, distribution.confidence)

    def select(
        self, memory: Int[Array, ""], block: Block, scores: Float[Array, " G"]
    ) -> tuple[Bool[Array, " G"], Int[Array, ""]]:
        fills = block.apply(confident, jnp.where(block.masked, scores, -jnp.inf), self.threshold)
        edits = block.written & (scores > self.edit_threshold)
        return fills | edits, jnp.where(block.masked.any(), memory, memory + 1)

    def revise(
        self,
        memory: Int[Array, ""],
        block: Block,
        scores: Float[Array, " G"],
        commit: Bool[Array, " G"],
    ) -> tuple[Bool[Array, " G"], Bool[Array, ""]]:
        return jnp.zeros_like(commit), commit.any() & (memory < self.max_edit_steps)
