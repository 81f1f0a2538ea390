"""The part of a step that is written for one sequence: its block, targets and commit."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jax_slowfast.decoding.state import Predictions, State, Status
from jax_slowfast.samplers.base import Block, Targets

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Int, UInt32

    from jax_slowfast.decoding.canvas import Canvas
    from jax_slowfast.decoding.recipe import Recipe


def begin(recipe: Recipe, canvas: Canvas, key: UInt32[Array, " 2"]) -> State:
    """The sequence before step 0. All its draws come from `key`, wherever it lies in the batch."""
    zeros, blank = jnp.zeros(canvas.gen_length, jnp.int32), Predictions.blank((canvas.gen_length,))
    tokens = canvas.tokens.at[canvas.context_width :].set(recipe.predictor.mask_id)
    sequence = State(
        canvas=canvas.replace(tokens=tokens),
        status=jnp.int32(Status.RUNNING),
        steps=jnp.int32(0),
        unmask_step=zeros - 1,
        confidence=zeros.astype(jnp.float32),
        views=zeros,
        recomputed=zeros,
        padding=jnp.int32(0),
        drafted=zeros.astype(bool),
        memory=(),
        keys=key,
        latest=blank if recipe.drafts else None,
    )
    memory = recipe.sampler.begin(block := _block(recipe, sequence))
    entry = blank, recipe.sampler.phase(memory, block, blank.scores)
    record = jax.tree.map(lambda a: jnp.stack([a] * recipe.canvases), entry)
    return sequence.replace(memory=memory, record=record)


def choose_targets(recipe: Recipe, sequence: State) -> tuple[Block, Targets]:
    """The block that the next step works in, and what the step needs to see and predict."""
    block = _block(recipe, sequence)
    view, candidates = recipe.sampler.focus(sequence.memory, block)
    longest = recipe.longest_view(block, sequence.canvas.response_length)
    return block, Targets(jnp.minimum(view, longest), candidates & block.masked)


@jax.named_scope("commit")
def commit(
    recipe: Recipe,
    sequence: State,
    block: Block,
    targets: Targets,
    predictions: Predictions,
    recomputed: Int[Array, ""],
) -> State:
    """Writes the tokens that the sampler selects, and notes what the step cost."""
    sampler, canvas, step = recipe.sampler, sequence.canvas, sequence.steps
    candidates = targets.candidates & ~(recipe.defer_repeats & _repeats(recipe, predictions))
    scores = jnp.where(candidates, predictions.scores, -jnp.inf)
    selected, memory = sampler.select(sequence.memory, block, scores)
    # Whatever a sampler says, only candidates are written, and at least one, so the loop ends.
    best = jnp.where(candidates, jnp.nan_to_num(scores), -jnp.inf).argmax()
    selected &= candidates
    selected |= ~selected.any() & (jnp.arange(len(scores)) == best)
    broken = jnp.isnan(predictions.confidence).any() | ~targets.candidates.any()
    selected &= ~broken

    response = jnp.where(selected, predictions.tokens, canvas.response)
    settled = jnp.cumsum(sequence.masked & ~selected) == 0
    ended = (settled & jnp.isin(response, jnp.array(recipe.end_ids, jnp.int32))).any()
    done = settled.all() | (recipe.early_stop & ended)
    status = jnp.select([broken, done], [Status.NON_FINITE, Status.DONE], Status.RUNNING)

    entry = predictions, sampler.phase(sequence.memory, block, scores)
    sequence = sequence.replace(
        canvas=canvas.replace(tokens=canvas.tokens.at[canvas.context_width :].set(response)),
        status=status.astype(jnp.int32),
        steps=step + 1,
        unmask_step=jnp.where(selected, step, sequence.unmask_step),
        confidence=jnp.where(selected, predictions.confidence, sequence.confidence),
        views=sequence.views.at[step].set(targets.view),
        recomputed=sequence.recomputed.at[step].set(recomputed * recipe.slots_per_sequence),
        record=jax.tree.map(lambda a, b: a.at[step % len(a)].set(b), sequence.record, entry),
    )
    following = _block(recipe, sequence)
    restart = partial(jnp.where, following.lo != block.lo)
    return sequence.replace(memory=jax.tree.map(restart, sampler.begin(following), memory))


def _repeats(recipe: Recipe, predictions: Predictions) -> Bool[Array, " G"]:
    """The predictions that a better-scored neighbour shares. Ties go to the lower position.

    A model that is sure of a word, but not of its offset, predicts it at both. Once one is
    committed, the next step sees it. End tokens are meant to repeat.
    """
    tokens, _, scores = predictions
    twins = (tokens[:-1] == tokens[1:]) & (jnp.minimum(scores[:-1], scores[1:]) > -jnp.inf)
    twins &= ~jnp.isin(tokens[1:], jnp.array(recipe.end_ids, jnp.int32))
    left_wins = scores[:-1] >= scores[1:]
    return jnp.pad(twins & left_wins, (1, 0)) | jnp.pad(twins & ~left_wins, (0, 1))


def _block(recipe: Recipe, sequence: State) -> Block:
    """The block that holds the first masked position."""
    masked, size = sequence.masked, recipe.block_length
    lo = masked.argmax() // size * size
    hi = jnp.minimum(lo + size, sequence.canvas.response_length)
    return Block(lo, hi, masked & (jnp.arange(len(masked)) < hi), sequence.steps, size)
