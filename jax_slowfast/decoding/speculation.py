"""Lossless draft-and-verify, after FreeDave (Wu and Zhang, arXiv 2510.00294).

A draft is where the sampler would be in a few steps if its latest predictions held. One pass takes
a row's canvas and its drafts side by side. The row then steps as it always does, and whenever it
lands on a draft, that step's predictions are in hand. So a draft decides nothing.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_slowfast import passes
from jax_slowfast.decoding import head
from jax_slowfast.decoding.commit import aim, commit
from jax_slowfast.decoding.state import Guess, State, Status

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Int

    from jax_slowfast.caches.store import Store
    from jax_slowfast.decoding.recipe import Recipe
    from jax_slowfast.models.interface import MaskPredictor
    from jax_slowfast.samplers.base import Focus


class Tried(NamedTuple):
    """A canvas that went through the pass, and all that its predictions depend on."""

    response: Int[Array, "*B G"]
    steps: Int[Array, "*B"]
    view: Int[Array, "*B"]
    candidates: Bool[Array, "*B G"]
    guess: Guess


def step(
    model: MaskPredictor, recipe: Recipe, state: State, store: Store | None
) -> tuple[State, Store | None]:
    def by_row(tree: Any) -> Any:
        return jax.tree.map(lambda a: a.reshape(-1, recipe.canvases, *a.shape[1:]), tree)

    futures = jax.vmap(partial(_futures, recipe))(state)
    has_drafts = futures.running[:, 1]
    futures = jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), futures)
    blocks, focus = jax.vmap(partial(aim, recipe))(futures)
    plan = partial(jax.vmap(partial(passes.plan, recipe)), futures.canvas, blocks, focus.view)

    # A row that has no drafts, as in a block's first step, takes the usual pass.
    together = futures.running & has_drafts.repeat(recipe.canvases)
    alone = jax.tree.map(lambda a: a[:: recipe.canvases], plan(futures.running & ~together))
    features, store = passes.forward(model, recipe, alone, store)
    features, store = passes.forward_drafts(
        model, recipe, drafts := plan(together), features, store
    )

    candidates = focus.candidates & futures.running[:, None]
    guess = head.predict(model, recipe, futures, features, candidates)
    tried = by_row(Tried(futures.response, futures.steps, focus.view, candidates, guess))
    fresh = alone.fresh_count + by_row(drafts.fresh_count).sum(1)
    return jax.vmap(partial(_follow, recipe))(state, tried, fresh), store


@jax.named_scope("draft")
def _futures(recipe: Recipe, row: State) -> State:
    """The row and then its drafts, along a new axis. Those that are of no use do not run."""

    def draft(row: State, _: None) -> tuple[State, State]:
        assert row.latest is not None
        block, focus = aim(recipe, row)
        guess = row.latest.at(focus.candidates)
        after = commit(recipe, row, block, focus, guess, jnp.int32(0))
        usable = row.running & (guess.scores > -jnp.inf).any()
        if recipe.cache.stores:  # A block's first step writes the store, which drafts only read.
            usable &= ~aim(recipe, after)[0].untouched
        return after.replace(status=jnp.where(usable, after.status, Status.IDLE.value)), row

    return jax.lax.scan(draft, row, length=recipe.canvases)[1]


@jax.named_scope("verify")
def _follow(recipe: Recipe, row: State, tried: Tried, fresh: Int[Array, ""]) -> State:
    """Takes a step from each tried canvas, in turn, that the row turns out to be on."""
    first_step = row.steps

    def try_step(row: State, tried: Tried) -> tuple[State, None]:
        block, focus = aim(recipe, row)
        guess, drafted = tried.guess.at(focus.candidates), row.steps > first_step
        after = commit(recipe, row, block, focus, guess, jnp.where(drafted, 0, fresh))
        after = after.replace(latest=guess, drafted=row.drafted.at[row.steps].set(drafted))
        return jax.tree.map(partial(jnp.where, _holds(recipe, tried, row, focus)), after, row), None

    return jax.lax.scan(try_step, row, tried)[0]


def _holds(recipe: Recipe, tried: Tried, row: State, focus: Focus) -> Bool[Array, ""]:
    """Whether the row's own pass would give the predictions that `tried` has."""
    same_input = (tried.response == row.response).all() & (tried.view == focus.view)
    same_draws = (tried.steps == row.steps) | (not recipe.sampler.scores_at_random)
    return row.running & same_input & same_draws & (tried.candidates >= focus.candidates).all()
