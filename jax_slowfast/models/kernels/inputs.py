"""What the kernels for packed tokens take and give."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jax_slowfast.models.tiles import Runs, Tiles, cut_into_tiles

Attended = tuple[Float[Array, "T H*E"], Float[Array, "T H"]]
"""Each query's output, and the logarithm of its softmax's denominator."""

MASKED_SCORE = -1e30
"""The score of a key that a query may not see. It is finite, so that seeing none gives no NaN."""
KEY_PADDING = 256
"""Room after the last range of keys, for the last tile that any kernel reads."""


class Queries(NamedTuple):
    """The queries of N sequences, end to end. Those past the last sequence are padding."""

    vectors: Float[Array, "T H*E"]
    counts: Int[Array, " N"]
    limits: Int[Array, " T"]
    """A query sees its sequence's keys below this index. Bidirectional attention gives all the
    same limit, and causal attention gives each its own."""
    positions: Int[Array, " T"]
    floors: Int[Array, " T"] | None = None
    """If given, a query sees no key below this index, and a kernel skips those that none sees."""

    def tiles(self, size: int) -> Tiles:
        """Cuts each sequence's queries into tiles."""
        return cut_into_tiles(Runs.end_to_end(self.counts), size, len(self.vectors))


class KeyRange(NamedTuple):
    """For each sequence, a run of its keys and values, inside arrays that all sequences share."""

    keys: Float[Array, "P K*E"]
    values: Float[Array, "P K*E"]
    starts: Int[Array, " N"]
    """Where the run lies in those arrays."""
    lengths: Int[Array, " N"]
    first: Int[Array, " N"]
    """The index of the range's first key within its sequence."""
    positions: Int[Array, "N S"]
    """Each key's position id, by that index. Only a layer with a window reads them."""


def merged(outputs: Float[Array, "R T H*E"], log_sums: Float[Array, "R T H"]) -> Attended:
    """One softmax over all the keys, from those over R parts of them."""
    if len(outputs) == 1:
        return outputs[0], log_sums[0]
    shares = jax.nn.softmax(log_sums, axis=0)[..., None]
    by_head = shares * outputs.astype(jnp.float32).reshape(*log_sums.shape, -1)
    output = by_head.sum(0).astype(outputs.dtype).reshape(outputs.shape[1:])
    return output, jax.nn.logsumexp(log_sums, axis=0)
