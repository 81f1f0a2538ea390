"""Keeps a sampler's arrays for each position from step to step.

They may be as large as the vocabulary, so only the block in hand has them, and the next one if the
sampler looks ahead. Each sequence has a ring of that many entries, beside the KV cache. An entry
is never cleared: `State.observed` says which are the sequence's own.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jax_slowfast.config.plugins import wrong_result
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.decoding.state import State
from jax_slowfast.samplers.base import Block, Distribution, Targets

KINDS = {"b": 0, "i": 1, "u": 1}
"""Of numbers, from the narrowest. Floats come last."""


def history_shapes(recipe: Recipe, batch_size: int, vocab_size: int) -> Any:
    """The rings end to end, as shapes alone, or None if the sampler keeps nothing."""
    entries = batch_size * recipe.watched_length
    one = jax.eval_shape(lambda: recipe.of(jnp.int32(0)).sampler.initial_history(vocab_size))
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((entries, *a.shape), a.dtype), one)


def watched(recipe: Recipe, sequence: State, block: Block, targets: Targets) -> Bool[Array, " G"]:
    """The positions that go through the head: the candidates, and any that are only observed."""
    positions = jnp.arange(len(block.masked))
    # A suffix window's last position stands in for the response's end.
    is_cut = (recipe.suffix_window is not None) & (targets.view < sequence.canvas.response_length)
    end = jnp.minimum(block.lo + recipe.watched_length, targets.view - jnp.where(is_cut, 1, 0))
    is_ahead = sequence.masked & (block.hi <= positions) & (positions < end)
    return targets.candidates | is_ahead if recipe.sampler.looks_ahead else targets.candidates


def observe(
    recipe: Recipe, state: State, rings: Any, sequences: Int[Array, " W"], found: Distribution
) -> tuple[Any, Distribution]:
    """Updates the entries of a tile of predictions, and gives those their new history."""
    assert state.observed is not None
    addresses = sequences * recipe.watched_length + found.position % recipe.watched_length
    before = jax.tree.map(lambda ring: ring[addresses], rings)
    is_own = state.observed[sequences, found.position]
    after = recipe.of(sequences).vmap(_observe_one)(before, is_own, found)
    rings = jax.tree.map(lambda ring, new: ring.at[addresses].set(new, mode="drop"), rings, after)
    return rings, found._replace(history=after)


def by_position(recipe: Recipe, state: State, blocks: Block, rings: Any, vocab_size: int) -> Block:
    """The blocks with `history`. XLA computes only the arrays of it that `select` reads."""

    def of_one(recipe: Recipe, ring: Any, observed: Bool[Array, " G"], block: Block) -> Any:
        positions, size = jnp.arange(len(observed)), recipe.watched_length
        is_own = observed & (block.lo <= positions) & (positions < block.lo + size)
        entries = jax.tree.map(lambda array: array[positions % size], ring)
        return jax.vmap(partial(_or_initial, recipe, vocab_size=vocab_size), (0, 0))(
            entries, is_own
        )

    split = jax.tree.map(lambda a: a.reshape(-1, recipe.watched_length, *a.shape[1:]), rings)
    return blocks.replace(history=recipe.vmap(of_one)(split, state.observed, blocks))


def _observe_one(recipe: Recipe, entry: Any, is_own: Bool[Array, ""], found: Distribution) -> Any:
    before = _or_initial(recipe, entry, is_own, len(found.logits))
    after = recipe.sampler.observe(before, found)
    shapes, expected = (jax.tree.map(jnp.shape, tree) for tree in (after, before))
    if shapes != expected:
        raise wrong_result(recipe.sampler.observe, f"the shapes {expected}, not {shapes}")

    def cast(new: Any, old: Array) -> Array:
        kinds = [np.dtype(jnp.result_type(array)).kind for array in (new, old)]
        if KINDS.get(kinds[0], 2) > KINDS.get(kinds[1], 2):
            found = f"{old.dtype}, as initial_history does, and not {jnp.result_type(new)}"
            raise wrong_result(recipe.sampler.observe, found)
        return jnp.asarray(new).astype(old.dtype)

    return jax.tree.map(cast, after, before)


def _or_initial(recipe: Recipe, entry: Any, is_own: Bool[Array, ""], vocab_size: int) -> Any:
    initial = recipe.sampler.initial_history(vocab_size)
    return jax.tree.map(lambda own, new: jnp.where(is_own, own, new), entry, initial)
