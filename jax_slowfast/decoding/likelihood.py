"""The Monte-Carlo bound on a continuation's log-likelihood, as LLaDA and Dream define it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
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


class Masked(NamedTuple):
    """Sequences that are padded on the right, with some of each continuation masked."""

    tokens: Int[Any, "B S"]
    lengths: Int[Any, " B"]
    blind: Int[Any, "B S"]
    """The tokens with the prompt masked too, for guidance."""
    columns: Int[Any, "B L"]
    """The output rows that predict the continuation."""
    targets: Int[Any, "B L"]


class Judged(NamedTuple):
    """Log-probabilities at each position of a continuation."""

    target: Float[Any, "*B L"]
    best: Float[Any, "*B L"]


@jax.jit
def judge(model: MaskPredictor, batch: Masked, cfg_scale: float | None) -> Judged:
    positions = jnp.broadcast_to(jnp.arange(batch.tokens.shape[1]), batch.tokens.shape)
    visible = positions < batch.lengths[:, None]
    sides = [batch.tokens] if cfg_scale is None else [batch.tokens, batch.blind]
    rows = jnp.arange(len(visible))[:, None], batch.columns
    wanted = jnp.zeros_like(visible).at[rows].set(True)
    features = [model.features(tokens, positions, visible, wanted)[rows] for tokens in sides]

    def judge_row(row: tuple[list[Float[Array, "L D"]], Int[Array, " L"]]) -> Judged:
        features, targets = row
        logits, *blind = (model.logits(side).astype(jnp.float32) for side in features)
        if cfg_scale is not None:
            logits += cfg_scale * (logits - blind[0])
        log_probs = jax.nn.log_softmax(logits)
        return Judged(jnp.take_along_axis(log_probs, targets[:, None], 1)[:, 0], log_probs.max(1))

    # The head takes a few hundred rows at a time, so that logits stay small.
    together = max(1, 256 // batch.targets.shape[1])
    return jax.lax.map(judge_row, (features, batch.targets), batch_size=together)
