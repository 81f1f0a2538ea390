"""Packs all sequences' recomputed tokens into one array, so that the weights are read once."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jax_slowfast.decoding.forward.kv_cache import NOWHERE
from jax_slowfast.decoding.forward.plan import Plan
from jax_slowfast.models.tiles import spread


class Packed(NamedTuple):
    """One pass's tokens. Those past the last sequence's are padding."""

    counts: Int[Array, " N"]
    sequence: Int[Array, " T"]
    """N on padding."""
    ids: Int[Array, " T"]
    positions: Int[Array, " T"]
    offsets: Int[Array, " T"]
    """Columns counted from the response's start, so negative in the context."""

    @property
    def real(self) -> Bool[Array, " T"]:
        return self.sequence < len(self.counts)

    def addresses(self, where: Bool[Array, " T"], addresses: Int[Array, " T"]) -> Int[Array, " T"]:
        """Sends padding, and the tokens outside `where`, each to its own place past the end."""
        return jnp.where(self.real & where, addresses, NOWHERE + jnp.arange(len(addresses)))


def pack(plan: Plan, chosen: Bool[Array, " N"], size: int) -> Packed:
    counts = jnp.where(chosen, plan.tokens, 0)
    sequence, number = spread(counts, size)
    offsets = number - plan.context[sequence]
    offsets += jnp.where(offsets < 0, 0, plan.lo[sequence])
    place = sequence, plan.canvas.context_width + offsets
    ids = jnp.where(sequence < len(counts), plan.canvas.tokens[place], 0)
    return Packed(counts, sequence, ids, plan.canvas.positions[place], offsets)
