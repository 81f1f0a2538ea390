"""The part of a step that is written for one sequence: its block, targets and commit."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from jax_slowfast.decoding import causal, constraints
from jax_slowfast.decoding.canvas import Canvas
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.decoding.revision import Changes, revised, spare_steps, with_changes
from jax_slowfast.decoding.state import Predictions, Revision, State, Status
from jax_slowfast.samplers.base import Block, Targets, flags_and
from jax_slowfast.samplers.revising import RevisingSampler


def begin(recipe: Recipe, canvas: Canvas, key: UInt32[Array, " 2"]) -> State:
    """The sequence before step 0. All its draws come from `key`, wherever it lies in the batch."""
    recipe.check()
    canvas = canvas.opened(recipe.predictor.mask_id)
    has_work = canvas.to_write.any()
    canvas = causal.to_whole_blocks(recipe, canvas) if recipe.causality else canvas
    zeros, blank = jnp.zeros(canvas.gen_length, jnp.int32), Predictions.blank((canvas.gen_length,))
    per_step = jnp.zeros(recipe.most_steps, jnp.int32)
    given = zeros > 0 if canvas.given is None else canvas.given[canvas.context_width :]
    response = jnp.where(given, canvas.response, recipe.predictor.mask_id)
    sequence = State(
        canvas=canvas.with_response(response),
        status=jnp.where(has_work, Status.RUNNING, Status.DONE).astype(jnp.int32),
        steps=jnp.int32(0),
        unmask_step=zeros - 1,
        confidence=given.astype(jnp.float32),
        views=per_step,
        recomputed=per_step,
        padding=jnp.int32(0),
        drafted=per_step.astype(bool),
        memory=(),
        keys=key,
        latest=blank if recipe.drafts else None,
        revision=Revision(zeros - 1, zeros > 0) if recipe.sampler.revises else None,
        frontier=causal.begin(recipe, canvas) if recipe.causality else None,
        lead=constraints.begin(recipe),
    )
    memory = recipe.sampler.begin(block := _block(recipe, sequence))
    entry = blank, recipe.sampler.phase(memory, block, blank.scores)
    record = jax.tree.map(lambda a: jnp.stack([a] * recipe.canvases), entry)
    return sequence.replace(memory=memory, record=record)


def choose_targets(recipe: Recipe, sequence: State) -> tuple[Block, Targets]:
    """The block that the next step works in, and what the step needs to see and predict."""
    block = _block(recipe, sequence)
    view, candidates = recipe.sampler.targets(sequence.memory, block)
    if isinstance(recipe.sampler, RevisingSampler):
        hurried = spare_steps(recipe.sampler, sequence) < 1  # Then it must have masks to commit.
        view = jnp.where(hurried, len(block.masked), view)
        candidates = jnp.where(hurried, block.masked, candidates)
    view, candidates = constraints.targets(sequence, Targets(view, candidates))
    # A hole is filled to fit the text after it, so that text is always in view.
    view = jnp.maximum(view, sequence.canvas.given_until())
    view = jnp.minimum(view, recipe.longest_view(block, sequence.canvas))
    targets = Targets(view, candidates & (block.masked | (block.written & sequence.open)))
    return block, causal.targets(recipe, sequence, block, targets) if recipe.causality else targets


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
    forced = constraints.forced(sequence)
    ranked = predictions._replace(scores=jnp.where(forced, jnp.inf, predictions.scores))
    waits = recipe.defer_repeats & _repeats(recipe, ranked.at(block.masked))
    scores = jnp.where(targets.candidates & ~waits, predictions.scores, -jnp.inf)
    changes, memory = _selected(recipe, sequence, block, targets.candidates & ~waits, scores)
    changes, is_step = changes._replace(commit=changes.commit | forced), jnp.bool(True)
    if recipe.causal_by_token:
        # The sampler has no say in a causal pass, and a pass that drafts commits nothing.
        is_causal = causal.is_causal_pass(recipe, sequence, block)
        taken = causal.accepted(sequence, targets.candidates, predictions) & is_causal
        is_step = causal.is_step(recipe, sequence, block, taken)
        passive = Changes(taken, jnp.zeros_like(taken), jnp.bool(False)), sequence.memory
        either = partial(jnp.where, is_causal | recipe.self_speculates)
        changes, memory = jax.tree.map(either, passive, (changes, memory))
    broken = jnp.isnan(predictions.confidence).any() | ~(targets.candidates.any() | sampler.revises)
    changes = jax.tree.map(lambda flags: flags & ~broken, changes)

    def written(new: ArrayLike, blank: ArrayLike, old: Array) -> Array:
        return jnp.where(changes.commit, new, jnp.where(changes.remask, blank, old))

    response = written(predictions.tokens, recipe.predictor.mask_id, canvas.response)
    # Writing the token that already stands there changes nothing.
    noted = changes.commit & (response != canvas.response)
    if isinstance(sampler, RevisingSampler) and sampler.keeps_first_commit:
        noted &= block.masked
    changes = changes._replace(commit=noted)
    entry = predictions, sampler.phase(sequence.memory, block, scores)
    after = sequence.replace(
        canvas=canvas.with_response(response),
        steps=step + (is_step | broken),
        unmask_step=written(step, -1, sequence.unmask_step),
        confidence=written(predictions.confidence, 0, sequence.confidence),
        views=sequence.views.at[step].set(targets.view),
        recomputed=sequence.recomputed.at[step].add(recomputed * recipe.slots_per_sequence),
        record=jax.tree.map(lambda a, b: a.at[step % len(a)].set(b), sequence.record, entry),
    )
    if sequence.lead:
        after = after.replace(lead=sequence.lead._replace(rewound=jnp.bool(False)))
    if sampler.revises:
        after = with_changes(sequence, after, block, changes)
    if recipe.causality:
        after = after.replace(frontier=causal.advanced(recipe, sequence, after, block, predictions))

    following = _block(recipe, after)
    settled = jnp.cumsum(after.open) == 0
    ended = (settled & jnp.isin(response, jnp.array(recipe.end_ids, jnp.int32))).any() & is_step
    if recipe.causality and not recipe.causal_by_token:
        ended &= following.lo != block.lo  # Their own code finishes the block first.
    done = settled.all() | (recipe.early_stop & ended)
    status = jnp.select([broken, done], [Status.NON_FINITE, Status.DONE], Status.RUNNING)
    restart = partial(jnp.where, following.lo != block.lo)
    memory = jax.tree.map(restart, sampler.begin(following), memory)
    return after.replace(status=status.astype(jnp.int32), memory=memory)


def follow(recipe: Recipe, sequence: State, verdict: constraints.Verdict) -> State:
    """Does as the host's automaton says. After a rewind, the sampler begins its block anew."""
    assert sequence.lead
    sequence = sequence.replace(lead=sequence.lead._replace(allowed=verdict.allowed))
    back = constraints.rewound(recipe, sequence, verdict.valid)
    back = back.replace(memory=recipe.sampler.begin(_block(recipe, back)))
    return jax.tree.map(partial(jnp.where, verdict.rewinds), back, sequence)


def _selected(
    recipe: Recipe,
    sequence: State,
    block: Block,
    candidates: Bool[Array, " G"],
    scores: Float[Array, " G"],
) -> tuple[Changes, Any]:
    """What the sampler changes, and its next memory."""
    sampler = recipe.sampler
    selected, memory = flags_and(sampler.select(sequence.memory, block, scores), block, "select")
    selected &= candidates
    # Whatever a sampler says, an ordinary step fills at least one mask, so the loop ends.
    ordinary = _at_least_one(selected, candidates & block.masked, scores)
    changes = Changes(ordinary, jnp.zeros_like(ordinary), jnp.bool(False))
    if isinstance(sampler, RevisingSampler):
        changes = revised(sampler, sequence, block, memory, scores, selected, changes)
    return changes, memory


def _at_least_one(
    selected: Bool[Array, " G"], candidates: Bool[Array, " G"], scores: Float[Array, " G"]
) -> Bool[Array, " G"]:
    best = jnp.where(candidates, jnp.nan_to_num(scores), -jnp.inf).argmax()
    selected &= candidates
    return selected | (~selected.any() & candidates & (jnp.arange(len(scores)) == best))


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
    """The block that holds the first position that may yet change."""
    size, canvas, to_write = recipe.block_length, sequence.canvas, sequence.canvas.to_write
    position = jnp.arange(len(to_write))
    start = recipe.block_start(sequence.open.argmax(), canvas)
    lo, hi = jnp.maximum(start, 0), jnp.minimum(start + size, canvas.response_length)
    earlier, own = to_write & (position < lo), to_write & (lo <= position) & (position < hi)
    return Block(
        lo=lo,
        hi=hi,
        masked=own & sequence.masked,
        step=sequence.steps,
        length=size,
        taken=sequence.steps - 1 - sequence.final_step.max(where=earlier, initial=-1),
        previous=jnp.maximum(recipe.block_start(position.max(where=earlier, initial=0), canvas), 0),
        written=own & ~sequence.masked,
        tokens=sequence.response,
        confidence=sequence.confidence,
        seed=sequence.keys,
    )
