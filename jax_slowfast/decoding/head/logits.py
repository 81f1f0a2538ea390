"""From logits to tokens and their confidences, in float32."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jax_slowfast.decoding.head.filters import cutoffs
from jax_slowfast.pytrees import PyTree, static
from jax_slowfast.samplers.base import Distribution


class Predictor(PyTree):
    """Takes the likeliest token or, with a temperature, draws one.

    Its numbers may differ for each position. A greedy batch skips the draws.
    """

    mask_id: int = static()
    temperature: float = 0.0
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    tempered_confidence: bool = static(default=False)

    def __call__(
        self, logits: Float[Array, "W V"], keys: PRNGKeyArray, real: Bool[Array, " W"]
    ) -> Distribution:
        """One distribution for each of W positions. Those that are not `real` are padding."""
        allowed = jnp.arange(logits.shape[1])[None] != self.mask_id
        likeliest, indices = jnp.where(allowed, logits, -jnp.inf).argmax(1), jnp.arange(len(logits))
        best = logits[indices, likeliest].astype(jnp.float32)
        drawing = real & (jnp.asarray(self.temperature) > 0)

        def drawn_from() -> Float[Array, "W V"]:
            """Each use computes it anew, since XLA would write out what a branch is given."""
            return jnp.where(allowed, self._tempered(logits, best), -jnp.inf)

        def draw() -> tuple[Int[Array, " W"], Float[Array, " W"]]:
            top_k, top_p = jnp.where(drawing, self.top_k, 0), jnp.where(drawing, self.top_p, 1)
            cutoff = jax.lax.cond(
                ((top_k > 0) | (top_p < 1)).any(),
                lambda: cutoffs(drawn_from(), top_k, top_p),
                lambda: jnp.full_like(best, -jnp.inf),
            )
            tempered = drawn_from()
            kept = jnp.where(tempered >= cutoff[:, None], tempered, -jnp.inf)
            return jnp.where(
                drawing, jax.vmap(jax.random.categorical)(keys, kept), likeliest
            ), cutoff

        tokens, cutoff = jax.lax.cond(drawing.any(), draw, lambda: (likeliest, best))
        measured = logits.astype(jnp.float32)
        if self.tempered_confidence:
            tempered = self._tempered(logits, best)
            tempered = jnp.where(tempered >= cutoff[:, None], tempered, -jnp.inf)
            measured = jnp.where(drawing[:, None], tempered, measured)
        # Softmax is written out, so that XLA does not materialise all probabilities to read one.
        mask = min(self.mask_id, logits.shape[1] - 1)  # An autoregressive model has none.
        peak = jnp.maximum(measured[indices, likeliest], measured[:, mask])
        shifted = measured - peak[:, None]
        total = jnp.exp(shifted).sum(1, keepdims=True)
        confidence = jnp.exp(jnp.take_along_axis(shifted, tokens[:, None], 1)) / total
        confidence = jnp.where(
            jnp.isfinite(best) & (likeliest != self.mask_id), confidence[:, 0], jnp.nan
        )
        allowed = jnp.broadcast_to(allowed, logits.shape)
        return Distribution(
            tokens, confidence, jnp.exp(shifted) / total, allowed, logits=logits.astype(jnp.float32)
        )

    def _tempered(
        self, logits: Float[Array, "W V"], best: Float[Array, " W"]
    ) -> Float[Array, "W V"]:
        """Measured from the best, so that a tiny temperature cannot overflow."""
        limits = jnp.finfo(jnp.float32)
        temperature = jnp.maximum(jnp.float32(self.temperature).reshape(-1, 1), limits.tiny)
        return jnp.minimum((logits.astype(jnp.float32) - best[:, None]) / temperature, limits.max)
