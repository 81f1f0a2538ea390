"""From a pass's features to each candidate's token, confidence and score."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jax_slowfast.config.plugins import wrong_result
from jax_slowfast.config.settings import MOST_TOP
from jax_slowfast.decoding import history
from jax_slowfast.decoding.decoders.base import NARROW_TOKENS
from jax_slowfast.decoding.forward.features import Features
from jax_slowfast.decoding.grammar import restricted
from jax_slowfast.decoding.head.steering import steer
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.decoding.state import Predictions, State, Top
from jax_slowfast.models.functions import hardware_of, vocab_size_of
from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.interface import MaskPredictor
from jax_slowfast.models.tiles import Tile, for_tiles, indices_of, round_up
from jax_slowfast.samplers.base import Block, Distribution, Targets, key_at

Carry = tuple[Predictions, Any, Any]


class Predicted(NamedTuple):
    predictions: Predictions
    observed: Bool[Array, "B G"] | None
    blocks: Block
    """With the history that `select` reads, and the decoder's feedback."""
    rings: Any


def head_tile(hardware: Hardware, recipe: Recipe, sequences: int) -> int:
    """How many candidates go through the head at a time. It bounds the logits' memory."""
    most = sequences * recipe.watched_length
    # With small blocks, use a larger tile, so that the head's weights are read only once.
    is_narrow = (
        hardware.is_accelerator
        and recipe.cache.uses_kv_cache
        and recipe.block_length <= NARROW_TOKENS
    )
    return min(most, hardware.head_tile * (2 if is_narrow else 1))


@jax.named_scope("head")
def predict(
    model: MaskPredictor,
    recipe: Recipe,
    state: State,
    features: Features,
    blocks: Block,
    targets: Targets,
    rings: Any,
) -> Predicted:
    """`rings` hold the sampler's histories, and are None if it keeps none."""
    if rings is None:
        return _predict(model, recipe, state, features, blocks, targets.candidates, None)
    assert state.observed is not None
    watched = recipe.vmap(history.watched)(state, blocks, targets) & state.running[:, None]
    predictions, _, blocks, rings = _predict(model, recipe, state, features, blocks, watched, rings)
    state = state.replace(observed=state.observed | watched)
    blocks = history.by_position(recipe, state, blocks, rings, vocab_size_of(model))
    return Predicted(predictions.at(targets.candidates), state.observed, blocks, rings)


def _predict(
    model: MaskPredictor,
    recipe: Recipe,
    state: State,
    features: Features,
    blocks: Block,
    candidates: Bool[Array, "B G"],
    rings: Any,
) -> Predicted:
    """Packs the whole batch's candidates, and runs the head on those alone."""
    batch, length = candidates.shape
    size, most = head_tile(hardware_of(model), recipe, batch), batch * recipe.watched_length
    order = indices_of(candidates.ravel(), round_up(most, size))

    def keys_for(sequence: Int[Array, ""], position: Int[Array, ""]) -> PRNGKeyArray:
        return jax.random.split(key_at(state.keys[sequence], state.steps[sequence], position))

    def predict_tile(tile: Tile, carry: Carry) -> Carry:
        predictions, feedback, rings = carry
        sequences, positions = jnp.divmod(tile.read(order), length)
        tiled, logits = recipe.of(sequences), model.logits(features(sequences, positions))
        if tiled.cfg_scale is not None:
            logits = logits.astype(jnp.float32)
            unconditional = model.logits(features(batch + sequences, positions)).astype(jnp.float32)
            # A token that the model rules out on both sides would give -inf + inf.
            difference = jnp.where(logits == unconditional, 0, logits - unconditional)
            logits += jnp.reshape(tiled.cfg_scale, (-1, 1)) * difference
        canvases = jax.tree.map(lambda a: a[sequences], state.canvas)
        logits = restricted(state, steer(tiled, logits, positions, canvases), sequences, positions)
        token_keys, score_keys = jax.vmap(keys_for, out_axes=1)(sequences, positions)
        choose = partial(
            tiled.decoder.predict, model, tiled.predictor, logits, token_keys, state, sequences
        )
        found, fed = choose()
        top = None
        if tiled.lists_top is not None:
            # It chooses anew in the branch, or every step would have to store its probabilities.
            is_wanted = (tiled.lists_top & (sequences < batch)).any()
            top = jax.lax.cond(is_wanted, lambda: _top(choose()[0]), lambda: Top.blank((size,)))
        place = sequences, positions - blocks.lo[sequences]
        feedback = jax.tree.map(lambda a, new: a.at[place].set(new, mode="drop"), feedback, fed)
        found = found._replace(position=positions, current=state.response[sequences, positions])
        if rings is not None:
            rings, found = history.observe(recipe, state, rings, sequences, found)
        scores = tiled.vmap(_score)(found, score_keys)
        predictions = jax.tree.map(
            lambda a, new: a.at[sequences, positions].set(new.astype(a.dtype), mode="drop"),
            predictions,
            Predictions(found.token, found.confidence, scores, top),
        )
        return predictions, feedback, rings

    nothing = Predictions.blank(candidates.shape)
    if recipe.lists_top is not None:
        nothing = nothing._replace(top=Top.blank(candidates.shape))
    blank = nothing, recipe.decoder.no_feedback(batch, recipe), rings
    predictions, feedback, rings = (
        predict_tile(Tile(0, size), blank)
        if size == most
        else for_tiles(candidates.sum(), [size], predict_tile, blank)
    )
    return Predicted(predictions, None, blocks.replace(feedback=feedback), rings)


def _top(found: Distribution) -> Top:
    """Where fewer tokens can be chosen than it has room for, the rest have no probability."""
    probabilities = jnp.where(found.allowed, found.probabilities, 0)
    padding = [(0, 0), (0, max(0, MOST_TOP - probabilities.shape[1]))]
    values, tokens = jax.lax.top_k(jnp.pad(probabilities, padding), MOST_TOP)
    return Top(tokens, values)


def _score(recipe: Recipe, distribution: Distribution, key: PRNGKeyArray) -> Float[Array, ""]:
    """The sampler's score for one candidate. Each measure of confidence runs from 0 to 1."""
    confidence = distribution.confidence
    match recipe.measure:
        case "margin":
            p = jnp.where(distribution.allowed, distribution.probabilities, 0)
            confidence = p.max() - jnp.where(jnp.arange(len(p)) == p.argmax(), 0, p).max()
        case "entropy":
            confidence = jnp.exp(-distribution.entropy)
        case "random":
            confidence = jax.random.uniform(key)
    score = recipe.sampler.score(distribution._replace(confidence=confidence), key)
    if jnp.shape(score):
        raise wrong_result(recipe.sampler.score, f"one number, not the shape {jnp.shape(score)}")
    return score
