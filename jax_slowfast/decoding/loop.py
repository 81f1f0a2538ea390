"""The sampling loop: `init` makes a state, `step` advances it, and `run` steps on the device.

In a step, the sampler says which positions it needs predicted, and the cache rule says which to
recompute. One forward pass computes those for the whole batch, the head predicts the candidates,
and the sampler commits some of them. All shapes are fixed, so the loop is one compiled program.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jax_slowfast.decoding import head, speculation
from jax_slowfast.decoding.commit import begin, commit, next_step
from jax_slowfast.decoding.forward import forward
from jax_slowfast.decoding.kv_cache import KVCache, empty_cache
from jax_slowfast.decoding.plan import plan_pass
from jax_slowfast.decoding.state import State, choose
from jax_slowfast.errors import InputError
from jax_slowfast.models.transformer import Transformer

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Int, PRNGKeyArray

    from jax_slowfast.decoding.canvas import Canvas
    from jax_slowfast.decoding.recipe import Recipe
    from jax_slowfast.models.interface import MaskPredictor


def init(recipe: Recipe, canvas: Canvas, key: PRNGKeyArray | None = None) -> State:
    """The state before step 0. Draws come from `key`, or else from the settings' seed."""
    _refuse_explicit_axes(canvas)
    if canvas.gen_length != recipe.gen_length:
        raise InputError(
            f"the canvas has gen_length {canvas.gen_length}, and the settings {recipe.gen_length}"
        )
    if key is None:
        key = jax.random.wrap_key_data(jnp.asarray(recipe.seed), impl="threefry2x32")
    return recipe.vmap(begin)(canvas, jax.random.bits(key, (len(canvas.tokens), 2), jnp.uint32))


def init_store(model: MaskPredictor, recipe: Recipe, canvas: Canvas) -> KVCache | None:
    """The KV cache that the recipe needs, if any. It serves every canvas of this shape."""
    if not recipe.cache.uses_kv_cache:
        return None
    if not isinstance(model, Transformer):
        raise InputError("a cache needs a model with layers, such as a Transformer")
    return empty_cache(model, recipe, *canvas.tokens.shape)


def step(
    model: MaskPredictor, recipe: Recipe, state: State, store: KVCache | None = None
) -> tuple[State, KVCache | None]:
    """One forward pass and one commit for every running sequence. The others cost no work.

    `store` is the KV cache. Under speculation, the pass may yield more commits.
    """
    _refuse_explicit_axes(model)
    if recipe.cache.uses_kv_cache != (store is not None):
        raise InputError("the store does not go with the recipe's cache: make it with init_store")
    canvases, own = speculation.with_drafts(recipe, state) if recipe.drafts else (state, recipe)
    blocks, targets = own.vmap(next_step)(canvases)
    plan = own.vmap(plan_pass)(canvases, blocks, targets.view)
    features, store, padding = forward(model, recipe, plan, store)
    targets = targets._replace(candidates=targets.candidates & canvases.running[:, None])
    predictions = head.predict(model, own, canvases, features, targets.candidates)

    if recipe.drafts:
        after = speculation.verify(recipe, state, canvases, targets, predictions, plan.recomputed)
    else:
        after = recipe.vmap(commit)(state, blocks, targets, predictions, plan.recomputed)
    after = after.replace(padding=after.padding.at[state.running.argmax()].add(padding))
    return choose(state.running, after, state), store


@partial(jax.jit, donate_argnames="store")
def run(
    model: MaskPredictor,
    recipe: Recipe,
    state: State,
    store: KVCache | None = None,
    *,
    max_steps: int | Int[Array, ""] | None = None,
    min_running: int | Int[Array, ""] = 1,
) -> tuple[State, KVCache | None]:
    """Steps until fewer than `min_running` sequences are running, or `max_steps` times.

    By default that is to the end of them all. The store is donated: use the one that comes back.
    """
    limit = state.canvas.gen_length if max_steps is None else max_steps
    Carry = tuple[Any, State, KVCache | None]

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
