"""Top-k and top-p, exactly and without sorting the vocabulary.

Most cut-offs lie among the few best tokens, which one sweep of the logits finds. For the rest, a
bisection jumps between values that occur, so bfloat16 logits need far fewer sweeps than their bits.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

Bracket = tuple[Float[Array, " W"], Float[Array, " W"]]

SHORTLIST, GROUP = 64, 64


def cutoffs(
    logits: Float[Array, "W V"], top_k: Int[Array, " W"], top_p: Float[Array, " W"]
) -> Float[Array, " W"]:
    """The least logit that passes both filters, each taken over the whole distribution.

    Each position's largest logit must be 0. A `top_k` of 0 and a `top_p` of 1 keep every token.
    """
    filtering = (top_k > 0) | (top_p < 1)
    top_k = jnp.where(top_k > 0, top_k, logits.shape[1] + 1)
    mass = jnp.where(top_p < 1, top_p * jnp.exp(logits).sum(1), jnp.inf)
    best = _shortlist(logits)
    enough = jnp.arange(1, best.shape[1] + 1)[None] >= top_k[:, None]
    enough |= jnp.cumsum(jnp.exp(best), 1) >= mass[:, None]
    found = jnp.where(enough, best, -jnp.inf).max(1)
    high = jnp.where(enough.any(1) | ~filtering, found, best[:, -1])
    return _bisect(logits, top_k, mass, (found, high))


def _shortlist(logits: Float[Array, "W V"]) -> Float[Array, "W C"]:
    """The largest logits, in order. They all lie in the groups with the largest maxima."""
    count, size = logits.shape
    if size > SHORTLIST * GROUP:
        padded = jnp.pad(logits, [(0, 0), (0, -size % GROUP)], constant_values=-jnp.inf)
        groups = padded.reshape(count, -1, GROUP)
        _, best = jax.lax.top_k(groups.max(2), SHORTLIST)
        logits = jnp.take_along_axis(groups, best[..., None], 1).reshape(count, -1)
    return jax.lax.top_k(logits, min(size, SHORTLIST))[0]


def _bisect(
    logits: Float[Array, "W V"], top_k: Int[Array, " W"], mass: Float[Array, " W"], bracket: Bracket
) -> Float[Array, " W"]:
    """Narrows [low, high] to the largest logit from which up there are enough tokens or mass."""

    def is_open(bracket: Bracket) -> Bool[Array, " W"]:
        return bracket[0] < bracket[1]

    def merge(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        return a[0] + b[0], a[1] + b[1], jnp.minimum(a[2], b[2]), jnp.maximum(a[3], b[3])

    weights = jnp.exp(logits)

    def narrow(bracket: Bracket) -> Bracket:
        low, high = bracket
        # Halfway by their bits, which order as the floats do, so that 31 sweeps are the most.
        far, near = (jax.lax.bitcast_convert_type(abs(end), jnp.int32) for end in bracket)
        middle = -jax.lax.bitcast_convert_type(near + (far - near) // 2, jnp.float32)
        kept = logits >= middle[:, None]
        # One reduction of four things, so that every backend takes one sweep.
        parts = (
            kept.astype(jnp.float32),
            jnp.where(kept, weights, 0),
            jnp.where(kept, logits, 0),
            jnp.where(kept, -jnp.inf, logits),
        )
        count, total, above, below = jax.lax.reduce(
            parts, tuple(np.array([0, 0, 0, -np.inf], np.float32)), merge, [1]
        )
        enough = (count >= top_k.astype(jnp.float32)) | (total >= mass)
        moves = is_open(bracket)
        return jnp.where(moves & enough, above, low), jnp.where(moves & ~enough, below, high)

    return jax.lax.while_loop(lambda bracket: is_open(bracket).any(), narrow, bracket)[0]
