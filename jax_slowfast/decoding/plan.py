"""What a step's forward pass must compute for each sequence."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jax_slowfast.decoding.canvas import Canvas
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.decoding.state import State
from jax_slowfast.samplers.base import Block


class Plan(NamedTuple):
    """The tokens that go in: some of the context, and the response positions [lo, hi)."""

    canvas: Canvas
    view: Int[Array, "*N"]
    """How many response positions the pass attends to."""
    context: Int[Array, "*N"]
    """How many of the context's last tokens. For a bidirectional model, all or none."""
    lo: Int[Array, "*N"]
    hi: Int[Array, "*N"]
    picks: Int[Array, "*N"]
    """How many of [lo, hi) each layer recomputes: all, unless V-verify picks among them."""
    wanted: Bool[Array, "*N G"]
    """The positions that the head may predict from this pass, in this step or a later one."""
    shift: Int[Array, "*N"]
    """1 where each position is predicted by the output before it, and otherwise 0."""
    two_way_from: Int[Array, "*N"] | None = None
    """For a causal model, the offset from which tokens see all that is in view."""

    @property
    def tokens(self) -> Int[Array, "*N"]:
        return self.context + self.hi - self.lo

    @property
    def recomputed(self) -> Int[Array, "*N"]:
        return self.context + self.picks


def plan_pass(recipe: Recipe, sequence: State, block: Block, view: Int[Array, ""]) -> Plan:
    """One sequence's plan, by the cache's rule. If it is not running, the plan has no tokens."""
    canvas = sequence.canvas
    if recipe.suffix_window is not None:
        canvas = _close_gap(canvas, recipe.longest_view(block, canvas))

    context, lo, hi, picks = recipe.cache.recompute(block, view)
    # Positions never yet in view must be computed: the slot has an earlier sequence's keys there.
    computed = sequence.views.max()
    is_new = view > computed
    if (sequence.revision or sequence.lead) and not recipe.cache.recomputes_block:
        # Left to its rule, such a cache could keep the keys of a token that has gone.
        changed = sequence.revision.changed.any() if sequence.revision else jnp.bool(False)
        changed |= sequence.lead.rewound if sequence.lead else False
        lo, is_new = jnp.where(changed, 0, lo), is_new | changed
    hi = jnp.where(is_new, view, jnp.clip(hi, 0, view)) * sequence.running
    lo = jnp.clip(lo, 0, jnp.minimum(hi, computed))
    picks = hi - lo if picks is None else jnp.where(is_new, hi - lo, jnp.clip(picks, 0, hi - lo))
    context = canvas.context_length * (sequence.running & ((sequence.steps == 0) | context))

    wanted = sequence.open
    if recipe.cache.recomputes_block:
        wanted &= block.masked | block.written
    return Plan(canvas, view, context, lo, hi, picks, wanted, jnp.int32(recipe.shifted))


def with_guidance(recipe: Recipe, plan: Plan) -> Plan:
    """Under guidance, the batch is followed by a copy whose prompts are masked."""
    if recipe.cfg_scale is None:
        return plan
    canvas = plan.canvas
    unconditional = canvas.replace(
        tokens=jnp.where(canvas.is_prompt, recipe.predictor.mask_id, canvas.tokens)
    )
    return jax.tree.map(
        lambda a, b: jnp.concatenate([a, b]), plan, plan._replace(canvas=unconditional)
    )


def _close_gap(canvas: Canvas, view: Int[Array, ""]) -> Canvas:
    """Moves the final position next to the suffix window, so that the keys in view are one run."""
    pair = canvas.context_width + jnp.stack([view, canvas.response_length]) - 1
    return canvas.replace(positions=canvas.positions.at[pair].set(canvas.positions[pair[::-1]]))
