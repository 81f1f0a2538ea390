"""The sampling loop: `init` makes a state, `step` advances it, and `run` steps on the device.

A response starts as masks, and each step fills some of them in:

1. The sampler names the positions to predict (`choose_targets`).
2. The decoder plans the pass (`plan_pass`): by the cache rule under bidirectional attention, and
   from its mask for a causal model. Step 0, the prefill, computes every position.
3. One forward pass computes those for the whole batch, against the KV cache (`forward`).
4. The head predicts a token and its confidence for each candidate position (`predict`).
5. The sampler picks the predictions to keep, and they are written to the canvas (`commit`).

Every sequence is at its own step, but all shapes are fixed. So the loop is one compiled
`lax.while_loop`, and the host is not involved until a sequence ends.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jax_slowfast.decoding import speculation
from jax_slowfast.decoding.canvas import Canvas
from jax_slowfast.decoding.commit import begin, choose_targets, plan_pass
from jax_slowfast.decoding.forward.features import forward
from jax_slowfast.decoding.forward.kv_cache import KVCache, cache_shapes, zeros
from jax_slowfast.decoding.head.predict import predict
from jax_slowfast.decoding.history import history_shapes
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.decoding.state import State, choose
from jax_slowfast.errors import InputError
from jax_slowfast.io.process import make_room_for_a_program
from jax_slowfast.models.functions import vocab_size_of
from jax_slowfast.models.interface import MaskPredictor
from jax_slowfast.models.transformer import Transformer, check_conventions


def init(recipe: Recipe, canvas: Canvas, key: PRNGKeyArray | None = None) -> State:
    """The state before step 0. Draws come from `key`, or else from the settings' seed."""
    _refuse_explicit_axes(canvas)
    if canvas.gen_length != (asked := recipe.gen_length - recipe.overhang):
        raise InputError(f"the canvas has gen_length {canvas.gen_length}, and the settings {asked}")
    if not isinstance(prompts := canvas.is_prompt.sum(1), jax.core.Tracer):
        has_suffix = bool((prompts < canvas.context_length).any())
        recipe.decoder.check_context(has_prompt=bool(prompts.all()), has_suffix=has_suffix)
    canvas = canvas.widened(recipe.overhang)
    if key is None:
        key = jax.random.wrap_key_data(jnp.asarray(recipe.seed), impl="threefry2x32")
    return recipe.vmap(begin)(canvas, jax.random.bits(key, (len(canvas.tokens), 2), jnp.uint32))


def init_store(model: MaskPredictor, recipe: Recipe, canvas: Canvas) -> KVCache | None:
    """The KV cache and the sampler's histories, or None if the recipe needs neither.

    It serves every canvas of this shape.
    """
    if not recipe.uses_store:
        return None
    batch, length = len(canvas.tokens), canvas.context_width + recipe.gen_length
    shapes = KVCache()
    if recipe.cache.uses_kv_cache:
        if not isinstance(model, Transformer):
            raise InputError('a cache needs a model with layers: for this one, set cache="none"')
        shapes = cache_shapes(model, recipe, batch, length)
    return zeros(shapes._replace(history=history_shapes(recipe, batch, vocab_size_of(model))))


def step(
    model: MaskPredictor, recipe: Recipe, state: State, store: KVCache | None = None
) -> tuple[State, KVCache | None]:
    """One forward pass and one commit for every running sequence. The others cost no work.

    `store` is what `init_store` gave. Under speculation, the pass may yield more commits.
    """
    _check_arguments(model, recipe, store)
    if isinstance(state.steps, jax.core.Tracer):  # Once for each program that has the loop.
        make_room_for_a_program()
    # Without speculation, these are `state` and `recipe`, and `commit_all` is `commit`.
    drafted, drafted_recipe = speculation.with_drafts(recipe, state)
    blocks, targets = drafted_recipe.vmap(choose_targets)(drafted)
    plan = drafted_recipe.vmap(plan_pass)(drafted, blocks, targets)
    kv, rings = store or KVCache(), store and store.history
    features, kv, padding = forward(model, recipe, plan, kv)
    targets = targets._replace(candidates=targets.candidates & drafted.running[:, None])
    predictions, observed, blocks, rings = predict(
        model, drafted_recipe, drafted, features, blocks, targets, rings
    )
    after = speculation.commit_all(
        recipe, state, drafted, blocks, targets, predictions, plan.recomputed
    )
    after = after.replace(
        observed=observed, padding=after.padding.at[state.running.argmax()].add(padding)
    )
    return choose(state.running, after, state), store and kv._replace(history=rings)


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

    By default that is to the end of them all. The KV cache is donated: use the returned one.
    """
    limit = recipe.decoder.most_passes(recipe.most_steps) if max_steps is None else max_steps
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
    state, _ = run(model, recipe, init(recipe, canvas, key), init_store(model, recipe, canvas))
    return state.cut(canvas.gen_length)


def _check_arguments(model: MaskPredictor, recipe: Recipe, store: KVCache | None) -> None:
    _refuse_explicit_axes(model)
    if recipe.uses_store != (store is not None):
        raise InputError("store must be the KV cache for this recipe: make it with init_store")
    decoder = recipe.decoder
    check_conventions(model, is_causal=bool(decoder.causality), is_shifted=decoder.shifted)


def _refuse_explicit_axes(arrays: Any) -> None:
    if any(any(jax.typeof(array).sharding.spec) for array in jax.tree.leaves(arrays)):
        raise InputError(
            "the loop leaves sharding to the compiler: make the mesh with AxisType.Auto"
        )
