"""Decoding of models that are causal by token, such as Nemotron and Llama.

They make *causal passes*, in which each position is predicted by the output before it and the
sampler has no say. One starts each of Nemotron's blocks, and autoregressive decoding makes no
others. Self-speculation first puts drafts in the block, and keeps the predictions as far as the
drafts were right. The last two choose their own tokens, and so are named as samplers.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jax_slowfast.config.registry import Context, register
from jax_slowfast.decoding.canvas import Canvas
from jax_slowfast.decoding.decoders.by_block import ByBlock, Frontier
from jax_slowfast.decoding.forward.plan import Plan
from jax_slowfast.decoding.policies import Changes
from jax_slowfast.decoding.state import Predictions, State
from jax_slowfast.models.causality import Causality
from jax_slowfast.pytrees import static
from jax_slowfast.samplers.base import Block, Sampler, SamplerSettings, Targets

if TYPE_CHECKING:
    from jax_slowfast.decoding.recipe import Recipe


class ByToken(ByBlock):
    """A causal pass gives each block its first token, and the sampler fills in the rest."""

    causality: Causality = static(default=Causality.TOKENS, kw_only=True)

    def most_passes(self, steps: int) -> int:
        return 2 * steps + 1

    def targets(self, recipe: Recipe, sequence: State, block: Block, wished: Targets) -> Targets:
        first = Targets(block.lo, jnp.arange(len(block.masked)) == block.lo)
        rest = super().targets(recipe, sequence, block, wished)
        return jax.tree.map(partial(jnp.where, self._is_causal(sequence, block)), first, rest)

    def plan(self, recipe: Recipe, sequence: State, block: Block, view: Int[Array, ""]) -> Plan:
        plan, is_causal = (
            super().plan(recipe, sequence, block, view),
            self._is_causal(sequence, block),
        )
        two_way_from = jnp.where(is_causal, view, self._two_way_from(block))
        return plan._replace(shift=is_causal.astype(jnp.int32), two_way_from=two_way_from)

    def changes(
        self,
        recipe: Recipe,
        sequence: State,
        block: Block,
        candidates: Bool[Array, " G"],
        predictions: Predictions,
    ) -> Changes:
        sampled = super().changes(recipe, sequence, block, candidates, predictions)
        first = _taking(candidates, sequence, block)._replace(phase=sampled.phase)
        return jax.tree.map(partial(jnp.where, self._is_causal(sequence, block)), first, sampled)

    def advance(
        self, recipe: Recipe, before: State, after: State, block: Block, predictions: Predictions
    ) -> Frontier:
        """A block's keys are final only once a causal pass has computed them."""
        return Frontier(block.lo)

    def may_end(self, block: Block, following: Block) -> Bool[Array, ""]:
        return following.step > block.step

    def rewind(self, recipe: Recipe, sequence: State, valid: Int[Array, ""]) -> Frontier:
        """A block's first token comes from the output before it, which is then needed again."""
        start = self.block_start(recipe, sequence.canvas, valid)
        return Frontier(
            jnp.minimum(sequence.decoding.cached, jnp.where(valid == start, start - 1, start))
        )

    def _is_causal(self, sequence: State, block: Block) -> Bool[Array, ""]:
        return (sequence.decoding.cached < block.lo) & block.masked[block.lo]

    def _two_way_from(self, block: Block) -> Int[Array, ""]:
        return block.lo


class _LeftToRight(ByToken, SamplerSettings):
    def build(self, context: Context) -> Sampler:
        """The plain sampler scores the predictions, and is never asked to select."""
        return Sampler()


@register("autoregressive")
class Autoregressive(_LeftToRight):
    """One causal pass for each token: the baseline that diffusion is compared with."""

    def changes(
        self,
        recipe: Recipe,
        sequence: State,
        block: Block,
        candidates: Bool[Array, " G"],
        predictions: Predictions,
    ) -> Changes:
        return _taking(candidates, sequence, block)


@register("self-speculative")
class SelfSpeculative(_LeftToRight):
    """The same greedy tokens, in rounds of two passes, as Nemotron-Labs-Diffusion does it.

    A two-way pass drafts the next `block_length` - 1 tokens, and a causal pass checks them.
    """

    def begin(self, recipe: Recipe, canvas: Canvas) -> tuple[Canvas, Frontier]:
        canvas, frontier = super().begin(recipe, canvas)
        return canvas, frontier._replace(drafts=jnp.full(canvas.gen_length, -1, jnp.int32))

    def block_start(self, recipe: Recipe, canvas: Canvas, position: Array) -> Int[Array, ""]:
        """Wherever the last round ended."""
        return position

    def targets(self, recipe: Recipe, sequence: State, block: Block, wished: Targets) -> Targets:
        is_causal = self._is_causal(sequence, block)
        checked = jnp.where(_has_drafts(sequence, block), block.hi - 1, block.lo)
        view = jnp.where(is_causal, checked, block.lo + block.length - 1)
        end = jnp.where(is_causal, view + 1, view)  # The last output predicts one more.
        return Targets(view, block.masked & (jnp.arange(len(block.masked)) < end))

    def plan(self, recipe: Recipe, sequence: State, block: Block, view: Int[Array, ""]) -> Plan:
        drafts = sequence.decoding.drafts
        canvas = sequence.canvas.with_response(jnp.where(drafts >= 0, drafts, sequence.response))
        return super().plan(recipe, sequence, block, view)._replace(canvas=canvas)

    def changes(
        self,
        recipe: Recipe,
        sequence: State,
        block: Block,
        candidates: Bool[Array, " G"],
        predictions: Predictions,
    ) -> Changes:
        """A causal pass's predictions, up to and with the first that its draft got wrong."""
        wrong = candidates & (predictions.tokens != sequence.decoding.drafts)
        is_in_time = jnp.cumsum(wrong) <= jnp.where(wrong, 1, 0)
        accepted = candidates & is_in_time & self._is_causal(sequence, block)
        changes = _taking(accepted, sequence, block)
        return changes._replace(is_step=changes.is_step | _has_drafts(sequence, block))

    def advance(
        self, recipe: Recipe, before: State, after: State, block: Block, predictions: Predictions
    ) -> Frontier:
        changed, position = after.response != before.response, jnp.arange(len(block.masked))
        drafted = ~self._is_causal(before, block) & (predictions.scores > -jnp.inf)
        cached = position.max(where=changed, initial=block.lo - 1)
        return Frontier(cached, jnp.where(drafted, predictions.tokens, -1))

    def _filled(self, recipe: Recipe, canvas: Canvas) -> Int[Array, ""]:
        return canvas.response_length

    def _is_causal(self, sequence: State, block: Block) -> Bool[Array, ""]:
        return (block.lo == 0) | _has_drafts(sequence, block)

    def _two_way_from(self, block: Block) -> Int[Array, ""]:
        """The last known token goes in with the masks."""
        return block.lo - 1


def _has_drafts(sequence: State, block: Block) -> Bool[Array, ""]:
    return sequence.decoding.drafts[block.lo] >= 0


def _taking(commit: Bool[Array, " G"], sequence: State, block: Block) -> Changes:
    """Unless it fills the block, such a pass belongs to the step that follows it."""
    changes = Changes.committing(commit, sequence.memory, block.phase)
    return changes._replace(is_step=~(block.masked & ~commit).any())
