"""One row's side of a step: what it asks of the model, and what it commits."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jax_slowfast.decoding.state import Guess, State, Status
from jax_slowfast.samplers.base import Block, Focus, surest

if TYPE_CHECKING:
    from jaxtyping import Array, Int, UInt32

    from jax_slowfast.decoding.canvas import Canvas
    from jax_slowfast.decoding.recipe import Recipe


def begin(recipe: Recipe, canvas: Canvas, key: UInt32[Array, " 2"]) -> State:
    blank, guess = jnp.zeros(canvas.gen_length, jnp.int32), Guess.blank((canvas.gen_length,))
    tokens = canvas.tokens.at[canvas.context_width :].set(recipe.predictor.mask_id)
    row = State(
        canvas=canvas.replace(tokens=tokens),
        status=jnp.int32(Status.RUNNING),
        steps=jnp.int32(0),
        unmask_step=blank - 1,
        confidence=blank.astype(jnp.float32),
        views=blank,
        fresh_rows=blank,
        drafted=blank.astype(bool),
        memory=(),
        keys=key,
        latest=guess if recipe.drafts else None,
    )
    row = row.replace(memory=recipe.sampler.begin(block := _block(recipe, row)))
    if not recipe.records:
        return row
    entry = guess, recipe.sampler.phase(row.memory, block, guess.scores)
    return row.replace(record=jax.tree.map(lambda a: jnp.stack([a] * recipe.canvases), entry))


def aim(recipe: Recipe, row: State) -> tuple[Block, Focus]:
    """Where the next step works, and what it needs to see."""
    block = _block(recipe, row)
    focus = recipe.sampler.focus(row.memory, block)
    return block, focus._replace(view=jnp.minimum(focus.view, recipe.sight(block)))


@jax.named_scope("commit")
def commit(
    recipe: Recipe, row: State, block: Block, focus: Focus, guess: Guess, fresh: Int[Array, ""]
) -> State:
    """Writes the tokens that the sampler selects into one row."""
    if recipe.records:
        entry = guess, recipe.sampler.phase(row.memory, block, guess.scores)
        place = row.steps % recipe.canvases
        row = row.replace(record=jax.tree.map(lambda a, b: a.at[place].set(b), row.record, entry))
    chosen, memory = recipe.sampler.select(row.memory, block, guess.scores)
    # Whatever a sampler says, only candidates are written, and at least one, so the loop ends.
    chosen &= focus.candidates
    chosen = jnp.where(chosen.any(), chosen, block.apply(surest, guess.scores, 1))
    broken = jnp.isnan(guess.confidence).any()
    chosen &= ~broken

    response = jnp.where(chosen, guess.tokens, row.canvas.response)
    unmask_step = jnp.where(chosen, row.steps, row.unmask_step)
    settled = jnp.cumsum(unmask_step < 0) == 0
    ended = (settled & jnp.isin(response, jnp.array(recipe.end_ids, jnp.int32))).any()
    done = settled.all() | (recipe.early_stop & ended)
    status = jnp.select([broken, done], [Status.NON_FINITE, Status.DONE], Status.RUNNING)

    tokens = row.canvas.tokens.at[row.canvas.context_width :].set(response)
    row = row.replace(
        canvas=row.canvas.replace(tokens=tokens),
        status=status.astype(jnp.int32),
        steps=row.steps + 1,
        unmask_step=unmask_step,
        confidence=jnp.where(chosen, guess.confidence, row.confidence),
        views=row.views.at[row.steps].set(focus.view),
        fresh_rows=row.fresh_rows.at[row.steps].set(fresh * recipe.lanes_per_row),
    )
    following = _block(recipe, row)
    restart = partial(jnp.where, following.lo != block.lo)
    return row.replace(memory=jax.tree.map(restart, recipe.sampler.begin(following), memory))


def _block(recipe: Recipe, row: State) -> Block:
    """The block that holds one row's first masked position."""
    masked = row.unmask_step < 0
    lo = masked.argmax() // recipe.block_length * recipe.block_length
    hi = jnp.minimum(lo + recipe.block_length, len(masked))
    return Block(lo, hi, masked & (jnp.arange(len(masked)) < hi), row.steps, recipe.block_length)
