"""Decoding under bidirectional attention, where a cache rule says what each pass recomputes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jaxtyping import Array, Int

from jax_slowfast.decoding.canvas import Canvas
from jax_slowfast.decoding.decoders.base import Decoder
from jax_slowfast.decoding.forward.plan import Plan
from jax_slowfast.decoding.state import State
from jax_slowfast.samplers.base import Block, Targets

if TYPE_CHECKING:
    from jax_slowfast.decoding.recipe import Recipe


class Bidirectional(Decoder):
    def targets(self, recipe: Recipe, sequence: State, block: Block, wished: Targets) -> Targets:
        # A hole is filled to fit the text after it, so that text is always in view.
        view = jnp.maximum(wished.view, sequence.canvas.given_until())
        return wished._replace(
            view=jnp.minimum(view, _longest_view(recipe, sequence.canvas, block))
        )

    def plan(self, recipe: Recipe, sequence: State, block: Block, view: Int[Array, ""]) -> Plan:
        canvas, wanted = sequence.canvas, sequence.open
        if recipe.suffix_window is not None:
            canvas = _close_gap(canvas, _longest_view(recipe, canvas, block))

        context, lo, hi, picks = recipe.cache.recompute(block, view)
        # Positions never yet in view must be computed: the slot has an earlier sequence's keys.
        computed = sequence.views.max()
        is_new = view > computed
        if recipe.cache.recomputes_block:
            wanted &= jnp.arange(len(wanted)) < block.lo + recipe.watched_length
        else:  # Left to its rule, such a cache could keep the keys of a token that has gone.
            is_revised = sequence.revised.any()
            lo, is_new = jnp.where(is_revised, 0, lo), is_new | is_revised
        hi = jnp.where(sequence.running, jnp.where(is_new, view, jnp.clip(hi, 0, view)), 0)
        lo = jnp.clip(lo, 0, jnp.minimum(hi, computed))
        count = hi - lo
        picks = count if picks is None else jnp.where(is_new, count, jnp.clip(picks, 0, count))
        is_due = sequence.running & ((sequence.steps == 0) | context)
        context = jnp.where(is_due, canvas.context_length, 0)
        return Plan(canvas, view, context, lo, hi, picks, wanted, jnp.int32(self.shifted))


def _longest_view(recipe: Recipe, canvas: Canvas, block: Block) -> Int[Array, ""]:
    """The most response positions in view: to the suffix window's end, and the last one."""
    if recipe.suffix_window is None:
        return canvas.response_length
    end = jnp.maximum(block.hi + recipe.suffix_window, canvas.given_until())
    return jnp.minimum(end + 1, canvas.response_length)


def _close_gap(canvas: Canvas, view: Int[Array, ""]) -> Canvas:
    """Moves the final position next to the suffix window, so that the keys in view are one run."""
    pair = canvas.context_width + jnp.stack([view, canvas.response_length]) - 1
    return canvas.replace(positions=canvas.positions.at[pair].set(canvas.positions[pair[::-1]]))
