"""The passes of block-causal and autoregressive models.

Each sequence has a frontier, before which its keys and values are final. A pass runs from there to
the end of the block, so the pass that starts a block also caches the one before it.

A model that is causal by token also makes *causal passes*, in which each position is predicted by
the output before it. One starts each of Nemotron's blocks, and an autoregressive model makes no
others. Self-speculation first puts drafts in the block, and keeps the predictions as far as the
drafts were right.
"""

from __future__ import annotations

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jax_slowfast.decoding.canvas import Canvas
from jax_slowfast.decoding.plan import Plan
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.decoding.state import Frontier, Predictions, State
from jax_slowfast.samplers.base import Block, Targets


def to_whole_blocks(recipe: Recipe, canvas: Canvas) -> Canvas:
    """Lengthens one response to the end of its last block. The answer is cut again at the end."""
    start, offsets = canvas.context_width, jnp.arange(canvas.gen_length)
    positions = canvas.positions.at[start:].set(canvas.context_length + offsets)
    if recipe.self_speculates or not (recipe.causality and recipe.causality.fills_whole_blocks):
        return canvas.replace(positions=positions)
    end = recipe.block_start(canvas.response_length - 1, canvas) + recipe.block_length
    return canvas.replace(positions=positions, real=canvas.real.at[start:].set(offsets < end))


def begin(recipe: Recipe, canvas: Canvas) -> Frontier:
    return Frontier(
        cached=-canvas.context_length,
        extra_passes=jnp.zeros(recipe.most_steps, jnp.int32),
        drafts=jnp.full(canvas.gen_length, -1) if recipe.self_speculates else None,
    )


def is_causal_pass(recipe: Recipe, sequence: State, block: Block) -> Bool[Array, ""]:
    frontier = sequence.frontier
    if not (frontier and recipe.causal_by_token):
        return jnp.bool(False)
    if frontier.drafts is not None:
        return (block.lo == 0) | (frontier.drafts[block.lo] >= 0)
    return (frontier.cached < block.lo) & block.masked[block.lo]


def targets(recipe: Recipe, sequence: State, block: Block, wished: Targets) -> Targets:
    """The whole block is in view, as in training, whatever the sampler wishes."""
    assert sequence.frontier
    is_causal, position = is_causal_pass(recipe, sequence, block), jnp.arange(len(block.masked))
    view, causal_view = block.hi, block.lo
    if (drafts := sequence.frontier.drafts) is not None:
        view = block.lo + block.length - 1
        causal_view = jnp.where(drafts[block.lo] >= 0, block.hi - 1, block.lo)
    view = jnp.where(is_causal, causal_view, view)
    candidates = jnp.where(is_causal, block.masked, wished.candidates)
    return Targets(view, candidates & (position < view + is_causal))


def plan_pass(recipe: Recipe, sequence: State, block: Block, view: Int[Array, ""]) -> Plan:
    """All from the frontier to the end of the view."""
    assert sequence.frontier
    canvas, (cached, _, drafts) = sequence.canvas, sequence.frontier
    is_causal, two_way_from = is_causal_pass(recipe, sequence, block), _start(recipe, canvas, block)
    if drafts is not None:
        canvas = canvas.with_response(jnp.where(drafts >= 0, drafts, canvas.response))
        two_way_from -= 1  # The last known token goes in with the masks.
    context, lo, hi = (jnp.maximum(each, 0) * sequence.running for each in (-cached, cached, view))
    wanted = block.masked | (block.written & recipe.sampler.revises)
    two_way_from = jnp.where(is_causal, view, two_way_from)
    return Plan(canvas, view, context, lo, hi, hi - lo, wanted, is_causal * 1, two_way_from)


def accepted(
    sequence: State, candidates: Bool[Array, " G"], predictions: Predictions
) -> Bool[Array, " G"]:
    """A causal pass's predictions, up to and with the first that its draft got wrong."""
    assert sequence.frontier
    if (drafts := sequence.frontier.drafts) is None:
        return candidates
    wrong = candidates & (predictions.tokens != drafts)
    return candidates & (jnp.cumsum(wrong) - wrong == 0)


def is_step(
    recipe: Recipe, sequence: State, block: Block, commit: Bool[Array, " G"]
) -> Bool[Array, ""]:
    """A pass that only starts a block, or only drafts, belongs to the step that follows it."""
    assert sequence.frontier
    is_causal, fills = is_causal_pass(recipe, sequence, block), ~(block.masked & ~commit).any()
    if (drafts := sequence.frontier.drafts) is not None:
        return fills | (drafts[block.lo] >= 0)
    return fills | ~is_causal


def advanced(
    recipe: Recipe, before: State, after: State, block: Block, predictions: Predictions
) -> Frontier:
    """The frontier once a pass's tokens are written."""
    assert before.frontier
    _, extra_passes, drafts = before.frontier
    changed, position = after.response != before.response, jnp.arange(len(block.masked))
    # A block that was left without a change was seen in its final form.
    is_final = ~(changed | (after.open & (position < block.hi))).any() & (
        not recipe.causal_by_token
    )
    cached = jnp.where(is_final, block.hi, _start(recipe, before.canvas, block))
    if drafts is not None:
        cached = position.max(where=changed, initial=block.lo - 1)
        drafted = ~is_causal_pass(recipe, before, block) & (predictions.scores > -jnp.inf)
        drafts = jnp.where(drafted, predictions.tokens, -1)
    return Frontier(cached, extra_passes.at[before.steps].add(after.steps == before.steps), drafts)


def _start(recipe: Recipe, canvas: Canvas, block: Block) -> Int[Array, ""]:
    """As `block.lo`, but negative where the prompt's last tokens share the block."""
    return recipe.block_start(block.lo, canvas)
