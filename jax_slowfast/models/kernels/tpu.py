"""Flash attention for packed tokens on TPUs, in Pallas.

A TPU fetches aligned blocks. So the queries are first copied into whole tiles, and each tile goes
over the blocks of the KV cache that its sequence's range touches, with all heads at once. The query
heads that share a key head are rows of one product.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu
from jaxtyping import Array, Float

from jax_slowfast.models.kernels.inputs import MASKED_SCORE, Attended, KeyRange, Queries
from jax_slowfast.models.tiles import Runs, copy_runs

BLOCKS = ((128, 256), (64, 256), (64, 128), (32, 128), (16, 128))
"""Queries and keys at a time, best first."""
LANES = 128
"""On the chip, a number for each query takes as much room as this many."""
USABLE = 0.75
"""The share of VMEM that a kernel asks for."""


def block_sizes(
    tile: int, heads: int, kv_heads: int, vmem_bytes: int, head_size: int = LANES
) -> tuple[int, int]:
    """The largest blocks that fit, in bfloat16."""

    def needed(size: int, keys: int) -> int:
        fetched = 2 * 2 * head_size * (2 * size * heads + 2 * keys * kv_heads)  # Double-buffered.
        sums, scores = heads * size * (2 * LANES + head_size), 4 * (heads // kv_heads) * size * keys
        return fetched + 4 * (sums + scores)

    sizes = [(min(size, tile), keys) for size, keys in BLOCKS]
    return next((pair for pair in sizes if needed(*pair) <= USABLE * vmem_bytes), sizes[-1])


def attend(
    queries: Queries,
    key_range: KeyRange,
    *,
    head_size: int,
    tiles: Sequence[int],
    vmem_bytes: int,
    interpret: Any = False,
) -> Attended:
    tokens, width = queries.vectors.shape
    heads, kv_heads = width // head_size, key_range.keys.shape[1] // head_size
    size, key_block = block_sizes(tiles[0], heads, kv_heads, vmem_bytes, head_size)
    sequence, starts, counts = queries.tiles(size)
    indices, packed = starts[:, None] + jnp.arange(size)[None], Runs(starts, counts)
    tiled = Runs(jnp.arange(len(counts)) * size, counts)
    key_starts = key_range.starts[sequence]
    origins = (key_starts - key_range.first[sequence])[:, None]
    floors = jnp.zeros_like(queries.limits) if queries.floors is None else queries.floors
    is_real = jnp.arange(size)[None] < counts[:, None]
    floors = floors[jnp.where(is_real, indices, starts[:, None])] + origins
    limits = queries.limits[indices] + origins
    key_ends = key_starts + jnp.where(counts > 0, key_range.lengths[sequence], 0)
    key_ends = jnp.minimum(key_ends, limits.max(1))
    key_starts = jnp.maximum(key_starts, floors.min(1))

    def key_block_of(tile: Any, step: Any, starts: Any, ends: Any) -> tuple[Any, int]:
        # Past its range, a tile stays on its last block, which is then not fetched again.
        last = jax.lax.div(jnp.maximum(ends[tile] - 1, 0), key_block)
        return jnp.minimum(jax.lax.div(starts[tile], key_block) + step, last), 0

    def tile_spec(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, *shape), lambda tile, *_: (tile, 0, 0))

    key_spec = pl.BlockSpec((key_block, key_range.keys.shape[1]), key_block_of)
    by_head, rows = partial(tpu.VMEM, dtype=jnp.float32), heads // kv_heads * size
    vectors = jnp.zeros((indices.size, width), queries.vectors.dtype)
    vectors = copy_runs(queries.vectors, packed, vectors, tiled.starts, size)
    output, log_sums = pl.pallas_call(
        _kernel,
        grid_spec=tpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(len(counts), pl.cdiv(key_range.positions.shape[1], key_block) + 1),
            in_specs=[tile_spec(size, width), *[tile_spec(size, 1)] * 2, key_spec, key_spec],
            out_specs=[tile_spec(size, width), tile_spec(size, heads)],
            scratch_shapes=[by_head((kv_heads, rows, n)) for n in (1, 1, head_size)],
        ),
        out_shape=[
            jax.ShapeDtypeStruct((*indices.shape, width), queries.vectors.dtype),
            jax.ShapeDtypeStruct((*indices.shape, heads), jnp.float32),
        ],
        compiler_params=tpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"),
            vmem_limit_bytes=int(USABLE * vmem_bytes),
        ),
        interpret=interpret,
        name="packed_attention",
    )(
        key_starts,
        key_ends,
        vectors.reshape(*indices.shape, width),
        floors[..., None],
        limits[..., None],
        key_range.keys,
        key_range.values,
    )

    def repacked(array: Float[Array, "M size C"]) -> Float[Array, "T C"]:
        blank = jnp.zeros((tokens + size, array.shape[2]), array.dtype)
        return copy_runs(array.reshape(indices.size, -1), tiled, blank, starts, size)[:tokens]

    return repacked(output), repacked(log_sums)


def _kernel(
    starts: Any,
    ends: Any,
    queries: Any,
    floors: Any,
    limits: Any,
    keys: Any,
    values: Any,
    output: Any,
    log_sums: Any,
    peaks: Any,
    totals: Any,
    weighted: Any,
) -> None:
    """One tile of queries against one block of keys. The arguments are references to memory."""
    tile, step = pl.program_id(0), pl.program_id(1)
    (kv_heads, rows, head_size), size, key_block = weighted.shape, queries.shape[0], keys.shape[0]
    group = rows // size
    start, end = starts[tile], ends[tile]
    offset = (jax.lax.div(start, key_block) + step) * key_block

    def channels(head: int) -> slice:
        return slice(head * head_size, (head + 1) * head_size)

    @pl.when(step == 0)
    def begin() -> None:
        peaks[...] = jnp.full(peaks.shape, MASKED_SCORE, jnp.float32)
        totals[...] = jnp.zeros(totals.shape, jnp.float32)
        weighted[...] = jnp.zeros(weighted.shape, jnp.float32)

    @pl.when((offset < end) & (start < end))
    def add_keys() -> None:
        across = offset + jax.lax.broadcasted_iota(jnp.int32, (rows, key_block), 1)
        limit = jnp.concatenate([jnp.minimum(limits[...], end)] * group)
        floor = jnp.concatenate([jnp.maximum(floors[...], start)] * group)
        allowed = (floor <= across) & (across < limit)
        down = offset + jax.lax.broadcasted_iota(jnp.int32, (key_block, head_size), 0)
        present = (start <= down) & (down < end)
        for head in range(kv_heads):
            shared = channels(head)
            query = jnp.concatenate([queries[:, channels(head * group + n)] for n in range(group)])
            scores = _product(query, keys[:, shared], 1) * head_size**-0.5
            scores = jnp.where(allowed, scores, MASKED_SCORE)
            peak = jnp.maximum(peaks[head], scores.max(1, keepdims=True))
            weights, rescale = jnp.exp(scores - peak), jnp.exp(peaks[head] - peak)
            # The rest of the block is another sequence's. Hiding it would not do: 0 * NaN is NaN.
            value = jnp.where(present, values[:, shared].astype(jnp.float32), 0).astype(query.dtype)
            weighted[head] = rescale * weighted[head] + _product(
                weights.astype(query.dtype), value, 0
            )
            totals[head] = rescale * totals[head] + weights.sum(1, keepdims=True)
            peaks[head] = peak

    @pl.when(step == pl.num_programs(1) - 1)
    def finish() -> None:
        column = jax.lax.broadcasted_iota(jnp.int32, log_sums.shape, 1)
        logs = jnp.zeros(log_sums.shape, jnp.float32)
        for head in range(kv_heads * group):
            place = head // group, pl.ds(head % group * size, size)
            total = jnp.maximum(totals[place], 1)  # It is less only where the range is empty.
            output[:, channels(head)] = (weighted[place] / total).astype(output.dtype)
            logs = jnp.where(column == head, peaks[place] + jnp.log(total), logs)
        log_sums[...] = logs


def _product(a: Any, b: Any, axis: int) -> Any:
    """Sums over the last axis of `a` and the given one of `b`."""
    return jax.lax.dot_general(
        a, b, (((1,), (axis,)), ((), ())), preferred_element_type=jnp.float32
    )
