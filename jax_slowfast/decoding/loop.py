"""The sampling loop: `init` makes a state, `step` advances it, and `run` steps on the device."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp

from jax_slowfast import passes
from jax_slowfast.caches.store import Store, empty_store
from jax_slowfast.decoding import commit as row
from jax_slowfast.decoding import head, speculation
from jax_slowfast.decoding.state import State, choose_rows
from jax_slowfast.errors import InputError

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Int, PRNGKeyArray, UInt32

    from jax_slowfast.decoding.canvas import Canvas
    from jax_slowfast.decoding.recipe import Recipe
    from jax_slowfast.models.interface import MaskPredictor
    from jax_slowfast.models.transformer import Transformer


def init(recipe: Recipe, canvas: Canvas, key: PRNGKeyArray | None = None) -> State:
    """The state before step 0. Draws come from `key`, or else from the settings' seed."""
    _refuse_explicit_axes(canvas)
    if key is None:
        key = jax.random.wrap_key_data(jnp.asarray(recipe.seed), impl="threefry2x32")
    return start_rows(recipe, canvas, jax.random.bits(key, (len(canvas.tokens), 2), jnp.uint32))


def start_rows(recipe: Recipe, canvas: Canvas, keys: UInt32[Array, "B 2"]) -> State:
    """The same with each row's own key, so that its draws do not depend on its place."""
    if canvas.gen_length != recipe.gen_length:
        raise InputError(
            f"the canvas has gen_length {canvas.gen_length}, and the settings {recipe.gen_length}"
        )
    return jax.vmap(partial(row.begin, recipe))(canvas, keys)


def init_store(model: MaskPredictor, recipe: Recipe, canvas: Canvas) -> Store | None:
    """The store that the recipe's cache needs, if any. It serves every canvas of this shape."""
    if not recipe.cache.stores:
        return None
    if not hasattr(model, "layers"):
        raise InputError("a cache needs a model with layers, such as a Transformer")
    rows, width = canvas.tokens.shape
    return empty_store(
        cast("Transformer", model),
        rows * recipe.lanes_per_row,
        width,
        canvas.gen_length,
        deltas=recipe.cache.verifies,
    )


def step(
    model: MaskPredictor, recipe: Recipe, state: State, store: Store | None = None
) -> tuple[State, Store | None]:
    """One pass and one commit for every running row. The other rows cost no pass, and stay put.

    Under speculation, the pass may yield more commits.
    """
    _refuse_explicit_axes(model)
    if recipe.cache.stores != (store is not None):
        raise InputError("the store does not go with the recipe's cache: make it with init_store")
    if recipe.drafts:
        return speculation.step(model, recipe, state, store)
    blocks, focus = jax.vmap(partial(row.aim, recipe))(state)
    demand = jax.vmap(partial(passes.plan, recipe))(state.canvas, blocks, focus.view, state.running)
    features, store = passes.forward(model, recipe, demand, store)
    guess = head.predict(model, recipe, state, features, focus.candidates & state.running[:, None])
    after = jax.vmap(partial(row.commit, recipe))(state, blocks, focus, guess, demand.fresh_count)
    return choose_rows(state.running, after, state), store


@partial(jax.jit, donate_argnames="store")
def run(
    model: MaskPredictor,
    recipe: Recipe,
    state: State,
    store: Store | None = None,
    *,
    max_steps: int | Int[Array, ""] | None = None,
    min_running: int | Int[Array, ""] = 1,
) -> tuple[State, Store | None]:
    """Steps until fewer than `min_running` rows are running, or `max_steps` times.

    By default that is to the end of every row. The store is donated: use the one that comes back.
    """
    limit = state.canvas.gen_length if max_steps is None else max_steps
    Carry = tuple[Any, State, Store | None]

    def unfinished(carry: Carry) -> Bool[Array, ""]:
        taken, state, _ = carry
        return (taken < limit) & (state.running.sum() >= min_running)

    def advance(carry: Carry) -> Carry:
        taken, state, store = carry
        return taken + 1, *step(model, recipe, state, store)

    return jax.lax.while_loop(unfinished, advance, (0, state, store))[1:]


@jax.jit
def sample(
    model: MaskPredictor, recipe: Recipe, canvas: Canvas, key: PRNGKeyArray | None = None
) -> State:
    """Fills a canvas from start to end. No gradient passes through it."""
    model = jax.lax.stop_gradient(model)
    return run(model, recipe, init(recipe, canvas, key), init_store(model, recipe, canvas))[0]


def _refuse_explicit_axes(arrays: Any) -> None:
    if any(any(jax.typeof(array).sharding.spec) for array in jax.tree.leaves(arrays)):
        raise InputError(
            "the loop leaves sharding to the compiler: make the mesh with AxisType.Auto"
        )
