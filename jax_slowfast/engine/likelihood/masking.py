"""The Monte-Carlo bound on a continuation's log-likelihood, as LLaDA and Dream define it.

A block-causal model's bound is the sum of its blocks' bounds. A model that is causal by token needs
none: one pass gives the exact value.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jax_slowfast.models.interface import MaskPredictor

Draws = tuple[Bool[np.ndarray, "N L"], Float[np.ndarray, " N"]]

LEAST_RATE = 1e-3  # Dream's ε


def draw_counts(rng: np.random.Generator, length: int, draws: int) -> Draws:
    """LLaDA's masks, each of an exact size, with their rates. The sizes are spread evenly."""
    counts = (rng.integers(length) + np.rint(np.arange(draws) * length / draws)) % length + 1
    return rng.permuted(np.arange(length) < counts[:, None], axis=1), counts / length


def draw_rates(rng: np.random.Generator, length: int, draws: int) -> Draws:
    """Dream's masks, which take each position by chance, at rates that are spread evenly."""
    rates = (1 - LEAST_RATE) * ((rng.random() + np.arange(draws) / draws) % 1) + LEAST_RATE
    return rng.random((draws, length)) < rates[:, None], rates


class MaskedBatch(NamedTuple):
    """Sequences that are padded on the right, with some of each continuation masked."""

    tokens: Int[Any, "B S"]
    lengths: Int[Any, " B"]
    unconditional: Int[Any, "B S"]
    """The tokens with the prompt masked too, for guidance."""
    columns: Int[Any, "B L"]
    """The outputs that predict the continuation."""
    targets: Int[Any, "B L"]
    limits: Int[Any, "B S"] | None = None
    """A token sees the positions below its limit. None is the model's own mask."""


class LogProbs(NamedTuple):
    """Log-probabilities at each position of a continuation."""

    target: Float[Any, "*B L"]
    best: Float[Any, "*B L"]
    best_token: Int[Any, "*B L"]


@jax.jit
def log_probs(model: MaskPredictor, batch: MaskedBatch, cfg_scale: float | None) -> LogProbs:
    positions = jnp.broadcast_to(jnp.arange(batch.tokens.shape[1]), batch.tokens.shape)
    visible = positions < batch.lengths[:, None]
    sides = [batch.tokens] if cfg_scale is None else [batch.tokens, batch.unconditional]
    predicting = jnp.arange(len(visible))[:, None], batch.columns
    wanted = jnp.zeros_like(visible).at[predicting].set(True)
    mask = {} if batch.limits is None else {"limits": batch.limits}
    features = [model.features(a, positions, visible, wanted, **mask)[predicting] for a in sides]

    def score_sequence(inputs: tuple[list[Float[Array, "L D"]], Int[Array, " L"]]) -> LogProbs:
        features, targets = inputs
        logits, *unconditional = (model.logits(side).astype(jnp.float32) for side in features)
        if cfg_scale is not None:
            logits += cfg_scale * (logits - unconditional[0])
        scores = jax.nn.log_softmax(logits)
        target = jnp.take_along_axis(scores, targets[:, None], 1)[:, 0]
        return LogProbs(target, scores.max(1), scores.argmax(1))

    # The head takes a few hundred positions at a time, so that logits stay small.
    together = max(1, 256 // batch.targets.shape[1])
    return jax.lax.map(score_sequence, (features, batch.targets), batch_size=together)
