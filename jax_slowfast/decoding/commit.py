"""The part of a step that is written for one sequence: its block, its targets and its commit."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Int, UInt32

from jax_slowfast.decoding.canvas import Canvas
from jax_slowfast.decoding.forward.plan import Plan
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.decoding.state import Grammar, Predictions, State, Status, Top
from jax_slowfast.samplers.base import Block, Targets


def begin(recipe: Recipe, canvas: Canvas, key: UInt32[Array, " 2"]) -> State:
    """The sequence before step 0. All its draws come from `key`, wherever it lies in the batch."""
    recipe.check()
    canvas = canvas.opened(recipe.predictor.mask_id)
    status = jnp.where(canvas.to_write.any(), Status.RUNNING.value, Status.DONE.value)
    gen_length = canvas.response_length
    canvas, decoding = recipe.decoder.begin(recipe, canvas)
    zeros, blank = jnp.zeros(canvas.gen_length, jnp.int32), Predictions.blank((canvas.gen_length,))
    per_step = jnp.zeros(recipe.most_steps, jnp.int32)
    nowhere = jnp.zeros(canvas.gen_length, bool)
    given = nowhere if canvas.given is None else canvas.given[canvas.context_width :]
    response = jnp.where(given, canvas.response, recipe.predictor.mask_id)
    sequence = State(
        canvas=canvas.with_response(response),
        status=status.astype(jnp.int32),
        steps=jnp.int32(0),
        unmask_step=zeros - 1,
        final_step=zeros - 1,
        revised=nowhere,
        confidence=given.astype(jnp.float32),
        views=per_step,
        recomputed=per_step,
        passes=per_step,
        padding=jnp.int32(0),
        keys=key,
        gen_length=gen_length,
        decoding=decoding,
        latest=blank if recipe.drafts else None,
        grammar=Grammar.unenforced(recipe.bitmask_words) if recipe.bitmask_words else None,
        observed=nowhere if recipe.sampler.keeps_history else None,
        top=None if recipe.lists_top is None else Top.blank(nowhere.shape),
    )
    block = current_block(recipe, sequence)
    record = jax.tree.map(lambda a: jnp.stack([a] * recipe.canvases), (blank, block.phase))
    return sequence.replace(memory=recipe.sampler.begin(block), record=record)


def choose_targets(recipe: Recipe, sequence: State) -> tuple[Block, Targets]:
    """The block that the next step works in, and what the step needs to see and predict."""
    block = current_block(recipe, sequence)
    wished = recipe.policy.targets(sequence, block)
    return block, recipe.decoder.targets(recipe, sequence, block, wished)


def plan_pass(recipe: Recipe, sequence: State, block: Block, targets: Targets) -> Plan:
    return recipe.decoder.plan(recipe, sequence, block, targets.view)


@jax.named_scope("commit")
def commit(
    recipe: Recipe,
    sequence: State,
    block: Block,
    targets: Targets,
    predictions: Predictions,
    recomputed: Int[Array, ""],
) -> State:
    """Writes a pass's changes, notes what it cost, and sees whether the sequence has ended."""
    decoder, sampler, step = recipe.decoder, recipe.sampler, sequence.steps
    top, predictions = predictions.top, predictions._replace(top=None)
    predictions = decoder.outcome(sequence, block, predictions)
    block = block.replace(predicted=jnp.where(targets.candidates, predictions.tokens, -1))
    changes = decoder.changes(recipe, sequence, block, targets.candidates, predictions)
    broken = jnp.isnan(predictions.confidence).any() | recipe.policy.is_stuck(targets.candidates)
    commits = changes.commit & ~broken
    edits = changes.edit & ~broken
    remasks = changes.remask & ~broken
    finished = decoder.finished(recipe, sequence, block, changes) & ~broken

    def written(new: ArrayLike, blank: ArrayLike, old: Array) -> Array:
        return jnp.where(commits, new, jnp.where(remasks, blank, old))

    edited = jnp.where(edits, predictions.tokens, sequence.response)
    response = written(predictions.tokens, recipe.predictor.mask_id, edited)
    entry, recomputed = (predictions, changes.phase), recomputed * recipe.slots_per_sequence

    def recorded(ring: Array, latest: Array) -> Array:
        return ring.at[step % len(ring)].set(jnp.asarray(latest, ring.dtype))

    after = sequence.replace(
        canvas=sequence.canvas.with_response(response),
        steps=jnp.where(changes.is_step | broken, step + 1, step),
        unmask_step=written(step, -1, sequence.unmask_step),
        final_step=jnp.where(finished, step, sequence.final_step),
        revised=block.written & (response != sequence.response),
        confidence=written(predictions.confidence, 0, sequence.confidence),
        views=sequence.views.at[step].set(jnp.int32(targets.view)),
        recomputed=sequence.recomputed.at[step].add(jnp.int32(recomputed)),
        passes=sequence.passes.at[step].add(1),
        record=jax.tree.map(recorded, sequence.record, entry),
    )
    if top:
        after = after.replace(
            top=jax.tree.map(partial(jnp.where, commits[:, None]), top, after.top)
        )
    after = after.replace(decoding=decoder.advance(recipe, sequence, after, block, predictions))

    following = current_block(recipe, after)
    settled = jnp.cumsum(after.open) == 0  # The run of final tokens from the left.
    has_end = (settled & jnp.isin(response, jnp.array(recipe.end_ids, jnp.int32))).any()
    done = settled.all() | (recipe.early_stop & has_end & decoder.may_end(block, following))
    status = jnp.select([broken, done], [Status.NON_FINITE, Status.DONE], Status.RUNNING)
    # A new block resets the sampler's memory.
    restart = partial(jnp.where, following.lo != block.lo)
    memory = jax.tree.map(restart, sampler.begin(following), changes.memory)
    return after.replace(status=status.astype(jnp.int32), memory=memory)


def current_block(recipe: Recipe, sequence: State) -> Block:
    """The block that holds the first position that may yet change."""
    size, canvas, to_write = recipe.block_length, sequence.canvas, sequence.canvas.to_write
    position = jnp.arange(len(to_write))
    start_of = partial(recipe.decoder.block_start, recipe, canvas)
    start = start_of(sequence.open.argmax())
    lo, hi = jnp.maximum(start, 0), jnp.minimum(start + size, canvas.response_length)
    earlier, inside = to_write & (position < lo), to_write & (lo <= position) & (position < hi)
    return Block(
        lo=lo,
        hi=hi,
        masked=inside & sequence.masked,
        step=sequence.steps,
        length=size,
        taken=sequence.steps - 1 - sequence.final_step.max(where=earlier, initial=-1),
        previous=jnp.maximum(start_of(position.max(where=earlier, initial=0)), 0),
        written=inside & ~sequence.masked,
        tokens=sequence.response,
        confidence=sequence.confidence,
        seed=sequence.keys,
        gen_length=sequence.gen_length,
    )
