"""Puts scores in order without a sort, which takes a TPU's compiler seconds for each use."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def ranks(scores: Float[Array, "*B N"]) -> Int[Array, "*B N"]:
    """How many others come before each score: the higher, and the equal at a lower index."""
    this, other = scores[..., :, None], scores[..., None, :]
    earlier = jax.lax.broadcast_to_rank(jnp.tri(scores.shape[-1], k=-1, dtype=bool), this.ndim)
    return jnp.where(earlier, other >= this, other > this).sum(-1)
