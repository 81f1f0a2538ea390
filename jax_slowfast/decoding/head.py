"""From a pass's features to each candidate's token, confidence and score."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jax_slowfast.decoding.state import Guess, State
from jax_slowfast.groups import for_groups

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

    from jax_slowfast.decoding.recipe import Recipe
    from jax_slowfast.models.interface import MaskPredictor


@jax.named_scope("head")
def predict(
    model: MaskPredictor,
    recipe: Recipe,
    state: State,
    features: Float[Array, "N G D"],
    candidates: Bool[Array, "B G"],
) -> Guess:
    """Runs the head on the whole batch's candidates, a group at a time, so logits stay small."""
    batch, length = candidates.shape

    def predict_position(
        logits: Float[Array, " V"], row: Int[Array, ""], position: Int[Array, ""]
    ) -> Guess:
        key = jax.random.wrap_key_data(state.keys[row], impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, state.steps[row]), position)
        token_key, score_key = jax.random.split(key)
        belief = recipe.predictor(logits, token_key)
        return Guess(belief.token, belief.confidence, recipe.sampler.score(belief, score_key))

    def predict_group(indices: Int[Array, " W"], guess: Guess) -> Guess:
        rows, positions = jnp.divmod(indices, length)
        logits = model.logits(features[rows, positions]).astype(jnp.float32)
        if recipe.cfg_scale is not None:
            unconditional = model.logits(features[batch + rows, positions]).astype(jnp.float32)
            # A token that the model rules out on both sides would give -inf + inf.
            logits += recipe.cfg_scale * jnp.where(
                logits == unconditional, 0, logits - unconditional
            )
        found = jax.vmap(predict_position)(logits, rows, positions)
        return jax.tree.map(
            lambda a, new: a.at[rows, positions].set(new, mode="drop"), guess, found
        )

    size = min(recipe.head_rows, batch * recipe.block_length)
    return for_groups(candidates.ravel(), size, predict_group, Guess.blank(candidates.shape))
