"""From one position's logits to its token and confidence, in float32."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray


class Belief(NamedTuple):
    """What the model makes of one position."""

    token: Int[Array, ""]
    confidence: Float[Array, ""]
    """The token's probability, or NaN where the logits were not finite."""
    probabilities: Float[Array, " V"]
    allowed: Bool[Array, " V"]
    """All but the mask token, which keeps its probability and is never predicted."""

    @property
    def entropy(self) -> Float[Array, ""]:
        return -(self.probabilities * jnp.log(self.probabilities + 1e-10)).sum()


class Predictor(struct.PyTreeNode):
    """Takes the likeliest token or, with a temperature, draws one."""

    mask_id: int = struct.field(pytree_node=False)
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    tempered_confidence: bool = struct.field(pytree_node=False, default=False)

    def __call__(self, logits: Float[Array, " V"], key: PRNGKeyArray) -> Belief:
        allowed = jnp.arange(len(logits)) != self.mask_id
        choices = jnp.where(allowed, logits, -jnp.inf)
        best = choices.max()
        if self.temperature is None:
            token = choices.argmax()
        else:
            # Measured from the best, so that a tiny temperature cannot overflow.
            limits = jnp.finfo(jnp.float32)
            temperature = jnp.maximum(self.temperature, limits.tiny)
            tempered = jnp.minimum((logits - best) / temperature, limits.max)
            tempered = jnp.where(self._kept(tempered, allowed), tempered, -jnp.inf)
            token = jax.random.categorical(key, jnp.where(allowed, tempered, -jnp.inf))
            logits = tempered if self.tempered_confidence else logits
        probabilities = jax.nn.softmax(logits)
        confidence = jnp.where(jnp.isfinite(best), probabilities[token], jnp.nan)
        return Belief(token, confidence, probabilities, allowed)

    def _kept(self, logits: Float[Array, " V"], allowed: Bool[Array, " V"]) -> Bool[Array, " V"]:
        """The tokens that pass both top-k and top-p, each taken over the whole distribution."""
        shortfall = jnp.maximum(-logits, 0)
        kept = jnp.ones_like(allowed)
        if self.top_k is not None:
            kept &= _best_until(shortfall, allowed.astype(jnp.float32), self.top_k)
        if self.top_p is not None:
            kept &= _best_until(shortfall, jax.nn.softmax(logits, where=allowed), self.top_p)
        return kept


def _best_until(
    shortfall: Float[Array, " V"], weights: Float[Array, " V"], total: float
) -> Bool[Array, " V"]:
    """The tokens of least shortfall whose weights reach `total`, with any that tie with the last.

    Floats that are not negative order as their bits do, so 31 comparisons find the cut-off exactly,
    for a traced `total` and without sorting the vocabulary.
    """
    bits = jax.lax.bitcast_convert_type(jnp.abs(shortfall), jnp.int32)

    def refine(index: Int[Array, ""], cutoff: Int[Array, ""]) -> Int[Array, ""]:
        trial = cutoff | (1 << (30 - index))
        return jnp.where(jnp.where(bits < trial, weights, 0).sum() < total, trial, cutoff)

    return bits <= jax.lax.fori_loop(0, 31, refine, jnp.int32(0))
