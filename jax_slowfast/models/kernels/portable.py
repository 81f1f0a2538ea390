"""Flash attention for packed tokens in plain JAX, for any device and dtype."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jax_slowfast.models.kernels.inputs import MASKED_SCORE, Attended, KeyRange, Queries
from jax_slowfast.models.products import precision_for
from jax_slowfast.models.tiles import Tile, for_tiles, indices_of, round_up

KEY_TILE = 128
WIDE_QUERIES, WIDE_KEY_TILE = 256, 512
"""Smaller matmuls do not parallelise well over a CPU's threads."""


class Softmax(NamedTuple):
    """A softmax-weighted sum over the keys so far. R counts the queries that share a key head."""

    peak: Float[Array, "K R 1"]
    total: Float[Array, "K R 1"]
    weighted: Float[Array, "K R E"]


def attend(
    queries: Queries,
    *ranges: KeyRange,
    head_size: int,
    window: int | None,
    tiles: Sequence[int],
) -> Attended:
    tokens, heads = len(queries.vectors), queries.vectors.shape[1] // head_size
    starts = jnp.cumsum(queries.counts) - queries.counts
    order = indices_of(queries.counts > 0, len(starts))

    def attend_sequence(index: Int[Array, ""], attended: Attended) -> Attended:
        sequence = order[index]
        seen = [KeyRange(k, v, *(part[sequence] for part in rest)) for k, v, *rest in ranges]

        def attend_tile(tile: Tile, attended: Attended) -> Attended:
            real = tile.indices < queries.counts[sequence]
            indices = jnp.where(real, starts[sequence], tokens) + tile.indices
            vectors = attended[0][indices].reshape(tile.size, heads, head_size)
            limits = jnp.where(real, queries.limits[indices], 0)
            floors = None
            if queries.floors is not None:
                floors = queries.floors[jnp.where(real, indices, indices[0])]
            found = _over_keys(vectors, floors, limits, queries.positions[indices], seen, window)
            return jax.tree.map(lambda a, new: a.at[indices].set(new, mode="drop"), attended, found)

        # A large tile is so much more efficient that it pays when half full.
        count, large = queries.counts[sequence], tiles[0]
        count = jnp.where(count % large > large // 2, round_up(count, large), count)
        return for_tiles(count, tiles, attend_tile, attended)

    # Each output replaces its query, so that no array of all T tokens is made.
    attended = queries.vectors, jnp.zeros((tokens, heads), jnp.float32)
    return jax.lax.fori_loop(0, (queries.counts > 0).sum(), attend_sequence, attended)


def _over_keys(
    vectors: Float[Array, "Q H E"],
    floors: Int[Array, " Q"] | None,
    limits: Int[Array, " Q"],
    positions: Int[Array, " Q"],
    ranges: Sequence[KeyRange],
    window: int | None,
) -> Attended:
    """One tile of queries against one sequence's ranges."""
    count, heads, size = vectors.shape
    kv_heads = ranges[0].keys.shape[1] // size
    # A tile's steps are too small for XLA to share among threads, but two can run side by side.
    halves = 2 if kv_heads % 2 == 0 and kv_heads * size >= 512 else 1
    grouped = vectors.swapaxes(0, 1).reshape(halves, kv_heads // halves, -1, size) * size**-0.5

    def add_keys(key_range: KeyRange, tile: Tile, softmaxes: list[Softmax]) -> list[Softmax]:
        numbers, present = key_range.first + tile.indices, tile.indices < key_range.lengths
        allowed = present[None] & (numbers[None] < limits[:, None])
        if floors is not None:
            allowed &= numbers[None] >= floors[:, None]
        if window is not None:
            allowed &= abs(positions[:, None] - key_range.positions[numbers][None]) <= window
        allowed = jnp.tile(allowed, (heads // kv_heads, 1))

        def read(array: Float[Array, "P K*E"], half: int) -> Float[Array, "K C E"]:
            width = array.shape[1] // halves
            corner = key_range.starts + tile.start, half * width
            block = jax.lax.dynamic_slice(
                array, corner, (tile.size, width), allow_negative_indices=False
            )
            # What follows the range is another sequence's. Hiding it would not do: 0 * NaN is NaN.
            block = jnp.where(present[:, None], block, 0)
            return block.reshape(tile.size, -1, size).swapaxes(0, 1)

        return [
            _add(
                softmax,
                grouped[half],
                read(key_range.keys, half),
                read(key_range.values, half),
                allowed,
            )
            for half, softmax in enumerate(softmaxes)
        ]

    zeros = jnp.zeros(grouped.shape[1:], jnp.float32)
    empty = Softmax(zeros[..., :1] + MASKED_SCORE, zeros[..., :1], zeros)
    softmaxes = [empty] * halves
    for key_range in ranges:
        if floors is not None:
            starts, lengths, first = key_range[2:5]
            skipped = jnp.clip(floors.min() - first, 0, lengths)
            key_range = key_range._replace(
                starts=starts + skipped, lengths=lengths - skipped, first=first + skipped
            )
        is_wide = count >= WIDE_QUERIES and len(key_range.keys) >= WIDE_KEY_TILE
        key_tiles = [WIDE_KEY_TILE, KEY_TILE] if is_wide else [KEY_TILE]
        seen = jnp.clip(limits.max() - key_range.first, 0, key_range.lengths)
        softmaxes = for_tiles(seen, key_tiles, partial(add_keys, key_range), softmaxes)
    peak, total, weighted = jax.tree.map(lambda *parts: jnp.stack(parts), *softmaxes)
    total = jnp.maximum(total, 1)  # It is less only where the range is empty.
    output = (weighted / total).astype(vectors.dtype).reshape(heads, count, size)
    return output.swapaxes(0, 1).reshape(count, -1), (peak + jnp.log(total)).reshape(heads, count).T


def _add(
    softmax: Softmax,
    queries: Float[Array, "K R E"],
    keys: Float[Array, "K C E"],
    values: Float[Array, "K C E"],
    allowed: Bool[Array, "R C"],
) -> Softmax:
    product = partial(
        jnp.einsum, precision=precision_for(queries.dtype), preferred_element_type=jnp.float32
    )
    scores = jnp.where(allowed[None], product("kre,kce->krc", queries, keys), MASKED_SCORE)
    peak = jnp.maximum(softmax.peak, scores.max(-1, keepdims=True))
    weights, rescale = jnp.exp(scores - peak), jnp.exp(softmax.peak - peak)
    return Softmax(
        peak,
        rescale * softmax.total + weights.sum(-1, keepdims=True),
        rescale * softmax.weighted + product("krc,kce->kre", weights.astype(values.dtype), values),
    )
