"""Decoding of block-causal models, where nothing sees a later block and so caching is exact.

Each sequence has a frontier, before which its keys and values are final. A pass runs from there to
the end of the block, so the pass that starts a block also caches the one before it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jax_slowfast.decoding.canvas import Canvas
from jax_slowfast.decoding.decoders.base import Decoder
from jax_slowfast.decoding.forward.plan import Plan
from jax_slowfast.decoding.state import Predictions, State
from jax_slowfast.models.causality import Causality
from jax_slowfast.pytrees import static
from jax_slowfast.samplers.base import Block, Targets

if TYPE_CHECKING:
    from jax_slowfast.decoding.recipe import Recipe

FINISHED_TOKENS = 256
"""The most tokens of finished blocks that a typical pass caches."""


class Frontier(NamedTuple):
    cached: Int[Array, "*B"]
    """The keys and values before this offset are final. It is negative inside the prompt."""
    drafts: Int[Array, "*B G"] | None = None
    """Under self-speculation, the tokens that await their check, and -1 elsewhere."""


class ByBlock(Decoder):
    causality: Causality = static(default=Causality.BLOCKS, kw_only=True)

    def overhang(self, gen_length: int, block_length: int) -> int:
        if self.causality.fills_whole_blocks:
            return block_length - 1
        return max(0, block_length - gen_length)  # One block must fit, to set the prompt's grid.

    def typical_tokens(self, block_length: int, sequences: int) -> int:
        tokens = super().typical_tokens(block_length, sequences)
        return tokens if self.causality.by_token else tokens + min(tokens, FINISHED_TOKENS)

    def begin(self, recipe: Recipe, canvas: Canvas) -> tuple[Canvas, Any]:
        """Lengthens the response to the end of its last block. The answer is cut again later."""
        start, offsets = canvas.context_width, jnp.arange(canvas.gen_length)
        canvas = canvas.replace(
            positions=canvas.positions.at[start:].set(canvas.context_length + offsets),
            real=canvas.real.at[start:].set(offsets < self._filled(recipe, canvas)),
        )
        return canvas, Frontier(-canvas.context_length)

    def block_start(self, recipe: Recipe, canvas: Canvas, position: Array) -> Int[Array, ""]:
        return self.causality.block_start(position, canvas.context_length, recipe.block_length)

    def targets(self, recipe: Recipe, sequence: State, block: Block, wished: Targets) -> Targets:
        """The whole block is in view, as in training, whatever the sampler wishes."""
        return Targets(block.hi, wished.candidates)

    def plan(self, recipe: Recipe, sequence: State, block: Block, view: Int[Array, ""]) -> Plan:
        """All from the frontier to the end of the view."""
        canvas, cached = sequence.canvas, sequence.decoding.cached
        context, lo, hi = jnp.where(sequence.running, jnp.stack([-cached, cached, view]).clip(0), 0)
        wanted = block.masked | (block.written & sequence.open)
        two_way_from = self.block_start(recipe, canvas, block.lo)
        return Plan(canvas, view, context, lo, hi, hi - lo, wanted, jnp.int32(0), two_way_from)

    def limits(
        self, recipe: Recipe, plan: Plan, sequences: Int[Array, " T"], offsets: Int[Array, " T"]
    ) -> Int[Array, " T"]:
        assert plan.two_way_from is not None
        context = plan.canvas.context_length[sequences]
        finished = self.causality.limit(offsets, context, recipe.block_length)
        return jnp.where(offsets < plan.two_way_from[sequences], finished, plan.view[sequences])

    def advance(
        self, recipe: Recipe, before: State, after: State, block: Block, predictions: Predictions
    ) -> Any:
        # A block that was left without a change was seen in its final form.
        is_open = after.open & (jnp.arange(len(block.masked)) < block.hi)
        is_final = ~((after.response != before.response) | is_open).any()
        start = self.block_start(recipe, before.canvas, block.lo)
        return Frontier(jnp.where(is_final, block.hi, start))

    def may_end(self, block: Block, following: Block) -> Bool[Array, ""]:
        """These models' own code finishes the block first."""
        return following.lo != block.lo

    def rewind(self, recipe: Recipe, sequence: State, valid: Int[Array, ""]) -> Any:
        start = self.block_start(recipe, sequence.canvas, valid)
        return Frontier(jnp.minimum(sequence.decoding.cached, start))

    def _filled(self, recipe: Recipe, canvas: Canvas) -> Int[Array, ""]:
        if not self.causality.fills_whole_blocks:
            return canvas.response_length
        return self.block_start(recipe, canvas, canvas.response_length - 1) + recipe.block_length
