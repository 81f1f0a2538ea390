"""dLLM-Cache's V-verify: a layer recomputes the response positions whose values moved most."""

from __future__ import annotations

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jax_slowfast.samplers.base import ranks

UNCHANGED = 0.9999
"""A cosine from here up counts as 1, so that rounding noise does not pick the positions."""


def movement(old: Float[Array, "T C"], new: Float[Array, "T C"]) -> Float[Array, " T"]:
    """Minus the cosine between each token's cached and new values."""
    old, new = old.astype(jnp.float32), new.astype(jnp.float32)
    norms = jnp.sqrt(jnp.square(old).sum(1) * jnp.square(new).sum(1))
    cosine = (old * new).sum(1) / jnp.maximum(norms, jnp.finfo(jnp.float32).tiny)
    # A NaN is picked, so that it shows in the logits.
    return -jnp.select([cosine >= UNCHANGED, ~jnp.isfinite(cosine)], [1, -1], cosine)


def most_moved(moved: Float[Array, "N G"], picks: Int[Array, " N"]) -> Bool[Array, "N G"]:
    """Ties go to the lowest position."""
    return ranks(moved) < picks[:, None]
