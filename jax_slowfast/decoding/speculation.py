"""Lossless draft-and-verify, after FreeDave (Wu and Zhang, arXiv 2510.00294).

A draft is the canvas that the sampler would reach in a few steps if its latest predictions held.
One forward pass takes a sequence's canvas and its drafts side by side. The sequence then steps as
it always does, and whenever it lands on a draft, that step's predictions are already computed. So
a draft never decides a token.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jax_slowfast.decoding.commit import choose_targets, commit
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.decoding.state import Predictions, State, Status
from jax_slowfast.samplers.base import Block, Targets


class Computed(NamedTuple):
    """The predictions for a canvas that went through the pass, and all that they depend on."""

    response: Int[Array, "*B G"]
    steps: Int[Array, "*B"]
    targets: Targets
    predictions: Predictions


def with_drafts(recipe: Recipe, state: State) -> tuple[State, Recipe]:
    """A batch in which each sequence is followed by its drafts, and the recipe for that batch."""
    if not recipe.drafts:
        return state, recipe
    canvases = jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), recipe.vmap(_draft)(state))
    return canvases, recipe.of(jnp.arange(len(canvases.steps)) // recipe.canvases)


def commit_all(
    recipe: Recipe,
    state: State,
    canvases: State,
    blocks: Block,
    targets: Targets,
    predictions: Predictions,
    recomputed: Int[Array, " B*C"],
) -> State:
    """Commits each sequence's own step, and goes on while its canvas equals a computed draft."""
    if not recipe.drafts:
        return recipe.vmap(commit)(state, blocks, targets, predictions, recomputed)
    computed, recomputed = jax.tree.map(
        lambda a: a.reshape(-1, recipe.canvases, *a.shape[1:]),
        (Computed(canvases.response, canvases.steps, targets, predictions), recomputed),
    )
    return recipe.vmap(_accept)(state, computed, recomputed.sum(1))


@jax.named_scope("draft")
def _draft(recipe: Recipe, sequence: State) -> State:
    """The sequence and then its drafts, along a new axis. Unusable drafts are marked idle."""

    def draft(sequence: State, _: None) -> tuple[State, State]:
        assert sequence.latest is not None
        block, targets = choose_targets(recipe, sequence)
        predictions = sequence.latest.at(targets.candidates)
        after = commit(recipe, sequence, block, targets, predictions, jnp.int32(0))
        usable = sequence.running & (predictions.scores > -jnp.inf).any()
        if recipe.cache.uses_kv_cache:
            # A block's first step or a longer view must write the cache.
            block, targets = choose_targets(recipe, after)
            usable &= ~block.untouched & (targets.view <= after.views.max())
        return after.replace(status=jnp.where(usable, after.status, Status.IDLE.value)), sequence

    return jax.lax.scan(draft, sequence, length=recipe.canvases)[1]


@jax.named_scope("verify")
def _accept(
    recipe: Recipe, sequence: State, computed: Computed, recomputed: Int[Array, ""]
) -> State:
    first_step = sequence.steps

    def try_step(sequence: State, computed: Computed) -> tuple[State, None]:
        block, targets = choose_targets(recipe, sequence)
        predictions = computed.predictions.at(targets.candidates)
        drafted = sequence.steps > first_step
        after = commit(
            recipe, sequence, block, targets, predictions, jnp.where(drafted, 0, recomputed)
        )
        passes = jnp.where(drafted, sequence.passes, after.passes)
        after = after.replace(latest=predictions._replace(top=None), passes=passes)
        valid = _is_valid(recipe, computed, sequence, targets)
        return jax.tree.map(partial(jnp.where, valid), after, sequence), None

    return jax.lax.scan(try_step, sequence, computed)[0]


def _is_valid(
    recipe: Recipe, computed: Computed, sequence: State, targets: Targets
) -> Bool[Array, ""]:
    """Whether the sequence's own pass would give the predictions that were computed."""
    same_input = (computed.response == sequence.response).all() & (
        computed.targets.view == targets.view
    )
    draws = recipe.sampler.scores_at_random or recipe.measure == "random"
    same_draws = (computed.steps == sequence.steps) | (not draws)
    covered = (computed.targets.candidates >= targets.candidates).all()
    return sequence.running & same_input & same_draws & covered
