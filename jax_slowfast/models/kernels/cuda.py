"""Flash attention for packed tokens on NVIDIA GPUs, in Pallas on its Triton backend.

cuDNN's public kernel needs a padded batch of queries, one entry for each slot of the KV cache.
This one takes packed queries, so a long prompt costs its neighbours nothing.

Each block of the grid takes a tile of tokens, one key head and one split of the keys. All query
heads that share the key head are rows of one product, so the block reads its keys once.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Int

from jax_slowfast.models.kernels.inputs import MASKED_SCORE, Attended, KeyRange, Queries, merged

FEWEST_ROWS, MOST_ROWS = 16, 256
"""Of a product: the least that tensor cores take, and the most whose sums fit in registers."""
USUAL_HEAD, WIDE_ROWS = 128, 64
"""Wider heads leave room for fewer rows."""


class Grid(NamedTuple):
    rows: int
    """Pairs of a token and a query head in a block. Triton needs a power of two."""
    group: int
    """Query heads for each key head."""
    splits: int
    """Parts into which each sequence's keys are cut, so that a narrow pass fills the GPU."""

    @property
    def tile(self) -> int:
        return self.rows // self.group

    @classmethod
    def of(
        cls,
        tokens: int,
        heads: int,
        kv_heads: int,
        tile: int,
        cores: int,
        head_size: int = USUAL_HEAD,
    ) -> Grid:
        group, most = heads // kv_heads, MOST_ROWS if head_size <= USUAL_HEAD else WIDE_ROWS
        rows = pl.next_power_of_2(max(FEWEST_ROWS, group, min(tile * group, most)))
        # A pass may be up to half padding, whose blocks end at once. Wide heads take that risk,
        # since each split writes out a whole result.
        real = max(1, tokens // 2) if head_size <= USUAL_HEAD else tokens
        busy = kv_heads * pl.cdiv(real, rows // group)
        return cls(rows, group, pl.cdiv(cores, busy))


def attend(
    queries: Queries,
    key_range: KeyRange,
    *,
    head_size: int,
    window: int | None,
    tiles: Sequence[int],
    cores: int,
    interpret: bool = False,
) -> Attended:
    tokens, width = queries.vectors.shape
    heads, kv_heads = width // head_size, key_range.keys.shape[1] // head_size
    grid = Grid.of(tokens, heads, kv_heads, tiles[0], cores, head_size)
    sequence, starts, counts = queries.tiles(grid.tile)
    lengths = jnp.where(counts > 0, key_range.lengths[sequence], 0)
    key_starts, first = key_range.starts[sequence], key_range.first[sequence]
    table = jnp.stack([sequence, starts, counts, key_starts, lengths, first], 1)

    def split_spec(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, *shape), lambda head, tile, split: (split, *[0] * len(shape)))

    key_head = pl.BlockSpec((len(key_range.keys), head_size), lambda head, *_: (0, head))
    # A large block's queries take most of a 4090's shared memory, which leaves less for keys.
    widening = max(1, head_size // USUAL_HEAD)
    key_tile = (32 if grid.rows == MOST_ROWS else 64) // widening
    warps, stages = 8 if grid.rows * widening > 64 else 4, 2 if widening <= 2 else 1
    floors_spec = None if queries.floors is None else pl.no_block_spec
    outputs, log_sums = pl.pallas_call(
        partial(_kernel, grid=grid, key_tile=key_tile, window=window),
        grid=(kv_heads, len(counts), grid.splits),
        in_specs=[pl.no_block_spec, key_head, key_head, *[pl.no_block_spec] * 4, floors_spec],
        out_specs=[split_spec(tokens * heads, head_size), split_spec(tokens * heads)],
        out_shape=[
            jax.ShapeDtypeStruct((grid.splits, tokens * heads, head_size), queries.vectors.dtype),
            jax.ShapeDtypeStruct((grid.splits, tokens * heads), jnp.float32),
        ],
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=interpret,
        name="packed_attention",
    )(
        queries.vectors.reshape(-1, head_size),
        key_range.keys,
        key_range.values,
        table,
        queries.limits,
        queries.positions,
        key_range.positions,
        queries.floors,
    )
    return merged(outputs.reshape(-1, tokens, width), log_sums.reshape(-1, tokens, heads))


def _kernel(
    queries: Any,
    keys: Any,
    values: Any,
    table: Any,
    limits: Any,
    positions: Any,
    key_positions: Any,
    floors: Any,
    output: Any,
    log_sums: Any,
    *,
    grid: Grid,
    key_tile: int,
    window: int | None,
) -> None:
    """One block. The arguments are references to device memory."""
    key_head, tile, split = (pl.program_id(axis) for axis in range(3))
    sequence, start, count, key_start, length, first = (table[tile, n] for n in range(6))
    rows = jnp.arange(grid.rows)
    tokens, real = start + jax.lax.div(rows, grid.group), rows < count * grid.group
    heads = queries.shape[0] // limits.shape[0]
    places = tokens * heads + key_head * grid.group + jax.lax.rem(rows, grid.group)
    vectors = places[:, None], jnp.arange(queries.shape[1])[None, :]
    query = triton.load(queries.at[vectors], mask=real[:, None], other=0)
    position = triton.load(positions.at[tokens], mask=real, other=0)
    skipped: Array | int = 0
    if floors is not None:
        floor = triton.load(floors.at[tokens], mask=real, other=2**30) - first
        skipped = jnp.minimum(jnp.maximum(floor.min(), 0), length)
    share = pl.cdiv(length - skipped, grid.splits)
    lo = skipped + split * share
    hi = jnp.minimum(lo + share, length)
    limit = jnp.minimum(triton.load(limits.at[tokens], mask=real, other=0) - first, hi)

    def add_keys(index: Int[Array, ""], carry: tuple[Array, ...]) -> tuple[Array, ...]:
        peak, total, weighted = carry
        offset = lo + index * key_tile
        numbers, place = offset + jnp.arange(key_tile), pl.ds(key_start + offset, key_tile)
        present = numbers < hi
        allowed = numbers[None, :] < limit[:, None]
        if floors is not None:
            allowed &= numbers[None, :] >= floor[:, None]
        if window is not None:
            others = key_positions.at[sequence, pl.ds(first + offset, key_tile)]
            distance = position[:, None] - triton.load(others, mask=present, other=0)[None, :]
            allowed &= abs(distance) <= window
        key = triton.load(keys.at[place, :], mask=present[:, None], other=0)
        scores = jnp.where(allowed, _product(query, key.T) * query.shape[1] ** -0.5, MASKED_SCORE)
        new_peak = jnp.maximum(peak, scores.max(1))
        weights, rescale = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        value = triton.load(values.at[place, :], mask=present[:, None], other=0)
        weighted = rescale[:, None] * weighted + _product(weights.astype(value.dtype), value)
        return new_peak, rescale * total + weights.sum(1), weighted

    zeros = jnp.zeros(grid.rows, jnp.float32)
    empty = zeros + MASKED_SCORE, zeros, jnp.zeros(query.shape, jnp.float32)
    steps = pl.cdiv(jnp.maximum(limit.max() - lo, 0), key_tile)
    peak, total, weighted = jax.lax.fori_loop(0, steps, add_keys, empty)
    total = jnp.maximum(total, 1)  # It is less only where the split is empty.
    mixed = (weighted / total[:, None]).astype(query.dtype)
    triton.store(output.at[vectors], mixed, mask=real[:, None])
    triton.store(log_sums.at[places], peak + jnp.log(total), mask=real)


def _product(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, preferred_element_type=jnp.float32)
