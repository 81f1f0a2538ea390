"""Changes to the logits before a token is chosen: bans, biases, penalties and the like."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jax_slowfast.config.registry import PROCESSORS, Configurable
from jax_slowfast.decoding.canvas import Canvas
from jax_slowfast.decoding.resolve import Resolved
from jax_slowfast.errors import InputError
from jax_slowfast.pytrees import PyTree

if TYPE_CHECKING:
    from jax_slowfast.decoding.recipe import Recipe

FEWEST_BIASES = 16
"""The table grows by doubling from here, so that most changes to it do not recompile."""
MOST_BIASES = 512
"""The size of a table that never grows."""


class LogitsProcessor(PyTree, Configurable):
    """Written for one position. Its fields are traced, so changing one does not recompile."""

    _registry = PROCESSORS

    def __call__(
        self, logits: Float[Array, " V"], position: Int[Array, ""], canvas: Canvas
    ) -> Float[Array, " V"]:
        """`position` counts from the response's start, and `canvas` is this sequence's alone."""
        raise NotImplementedError


class TokenBias(NamedTuple):
    """A number to add to each of these tokens' logits, which is -inf for a ban."""

    tokens: Int[np.ndarray, " K"]
    values: Float[np.ndarray, " K"]


class Penalties(NamedTuple):
    frequency: float = 0.0
    presence: float = 0.0


def penalties(settings: Resolved) -> Penalties | None:
    found = Penalties(settings.frequency_penalty or 0.0, settings.presence_penalty or 0.0)
    return found if any(found) else None


def token_bias(settings: Resolved) -> TokenBias | None:
    conventions = settings.conventions
    biases, size = dict(settings.logit_bias or ()), conventions.vocab_size
    if size and (token := max(biases, default=0)) >= size:
        raise InputError(
            f"logit_bias names token {token}, outside the model's vocabulary of {size}",
            "logit_bias",
        )
    for text in settings.ban or ():
        if conventions.tokens_for is None:
            raise InputError("ban needs a tokenizer, which these conventions lack: use logit_bias")
        biases |= dict.fromkeys(conventions.tokens_for(text), -np.inf)
    if not biases:
        return None
    padding = 0, max(FEWEST_BIASES, 1 << (len(biases) - 1).bit_length()) - len(biases)
    tokens, values = np.array([*biases], np.int32), np.array([*biases.values()], np.float32)
    return TokenBias(np.pad(tokens, padding), np.pad(values, padding))


def with_room_to_steer(recipe: Recipe) -> Recipe:
    """The same recipe, in a form whose program no steering and no `top_logprobs` changes."""
    tokens, values = recipe.bias or (np.zeros(0, np.int32), np.zeros(0, np.float32))
    if len(tokens) > MOST_BIASES:
        message = f"logit_bias and ban together name over {MOST_BIASES} tokens, the limit"
        raise InputError(message, "logit_bias")
    padding = 0, MOST_BIASES - len(tokens)
    # Updates outside the vocabulary are dropped, where those of one token would run in series.
    tokens = np.pad(tokens, padding, constant_values=np.iinfo(np.int32).max)
    bias = TokenBias(tokens, np.pad(values, padding))
    return recipe.replace(
        bias=bias,
        min_length=recipe.min_length or 0,
        penalties=recipe.penalties or Penalties(),
        lists_top=bool(recipe.lists_top),
    )


def steer(
    recipe: Recipe, logits: Float[Array, "W V"], positions: Int[Array, " W"], canvases: Canvas
) -> Float[Array, "W V"]:
    """The logits as they are, unless something steers. Each has its own sequence's canvas."""
    parts = recipe.processor, recipe.bias, recipe.min_length, recipe.penalties, canvases.given
    if all(part is None for part in parts):
        return logits
    with jax.named_scope("steer"):
        logits = logits.astype(jnp.float32)
        if recipe.penalties is not None:
            # A loop of one turn or none works in place, where a skipped branch would copy.
            turns = (jnp.asarray(recipe.penalties) != 0).any().astype(jnp.int32)
            penalise = recipe.vmap(_penalised)
            logits = jax.lax.fori_loop(
                0, turns, lambda _, x: penalise(x, positions, canvases), logits
            )
        return recipe.vmap(_steer_one)(logits, positions, canvases)


def _penalised(
    recipe: Recipe, logits: Float[Array, " V"], position: Int[Array, ""], canvas: Canvas
) -> Float[Array, " V"]:
    """By the tokens on both sides. End tokens fill a canvas after its answer, and do not count."""
    assert recipe.penalties is not None
    free = jnp.array([*recipe.end_ids, recipe.predictor.mask_id], jnp.int32)
    counted = canvas.real[canvas.context_width :] & (jnp.arange(canvas.gen_length) != position)
    counted &= ~jnp.isin(canvas.response, free)
    counts = (
        jnp.zeros_like(logits).at[canvas.response].add(counted.astype(jnp.float32), mode="drop")
    )
    frequency, presence = recipe.penalties
    return logits - frequency * counts - presence * jnp.minimum(counts, 1)


def _steer_one(
    recipe: Recipe, logits: Float[Array, " V"], position: Int[Array, ""], canvas: Canvas
) -> Float[Array, " V"]:
    # The user's goes first, so that it cannot undo a ban.
    if recipe.processor is not None:
        found = jnp.asarray(recipe.processor(logits, position, canvas), jnp.float32)
        if found.shape != logits.shape:
            raise InputError(f"a processor must give logits {logits.shape}, not {found.shape}")
        logits = found
    if recipe.bias is not None:
        logits = logits.at[recipe.bias.tokens].add(recipe.bias.values)
    end_ids = jnp.array(recipe.end_ids, jnp.int32)
    asked = 0 if recipe.min_length is None else recipe.min_length
    # An end token before the last given text would cut that text off.
    least = jnp.maximum(asked, canvas.given_until(where=~jnp.isin(canvas.response, end_ids)))
    is_end = (jnp.arange(len(logits))[:, None] == end_ids[None]).any(1)
    return jnp.where(is_end & (position < least), -jnp.inf, logits)
