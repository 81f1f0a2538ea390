"""Flash attention for packed tokens on TPUs, in Pallas.

A TPU fetches aligned blocks. So the queries are first gathered into whole tiles, and each tile goes
over the blocks of the KV cache that its sequence's range touches, with all heads at once.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu

from jax_slowfast.models.kernels.inputs import MASKED_SCORE
from jax_slowfast.models.tiles import spread

if TYPE_CHECKING:
    from collections.abc import Sequence

    from jax_slowfast.models.kernels.inputs import Attended, KeyRange, Queries

KEY_BLOCK = 256
ON_CHIP_BYTES = 48 * 2**20
"""With 32 heads of 128, the blocks and their double buffers pass the default limit of 16 MiB."""


def attend(
    queries: Queries,
    key_range: KeyRange,
    *,
    head_size: int,
    tiles: Sequence[int],
    interpret: bool = False,
) -> Attended:
    (tokens, width), size = queries.vectors.shape, tiles[0]
    heads = width // head_size
    sequence, starts, counts = queries.tiles(size)
    indices = starts[:, None] + jnp.arange(size)[None]
    key_starts = key_range.starts[sequence]
    limits = queries.limits[indices] + (key_starts - key_range.first[sequence])[:, None]
    key_ends = key_starts + jnp.where(counts > 0, key_range.lengths[sequence], 0)
    key_ends = jnp.minimum(key_ends, limits.max(1))

    def own_block(tile: Any, step: Any, starts: Any, ends: Any) -> tuple[Any, int]:
        # Past its range, a tile stays on its last block, which is then not fetched again.
        last = jax.lax.div(jnp.maximum(ends[tile] - 1, 0), KEY_BLOCK)
        return jnp.minimum(jax.lax.div(starts[tile], KEY_BLOCK) + step, last), 0

    def own_tile(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, *shape), lambda tile, *_: (tile, 0, 0))

    key_spec = pl.BlockSpec((KEY_BLOCK, key_range.keys.shape[1]), own_block)
    by_head = partial(tpu.VMEM, dtype=jnp.float32)
    output, log_sums = pl.pallas_call(
        _kernel,
        grid_spec=tpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(len(counts), pl.cdiv(key_range.positions.shape[1], KEY_BLOCK) + 1),
            in_specs=[own_tile(size, width), own_tile(size, 1), key_spec, key_spec],
            out_specs=[own_tile(size, width), own_tile(size, heads)],
            scratch_shapes=[by_head((heads, size, n)) for n in (1, 1, head_size)],
        ),
        out_shape=[
            jax.ShapeDtypeStruct((*indices.shape, width), queries.vectors.dtype),
            jax.ShapeDtypeStruct((*indices.shape, heads), jnp.float32),
        ],
        compiler_params=tpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=ON_CHIP_BYTES
        ),
        interpret=interpret,
        name="packed_attention",
    )(
        key_starts,
        key_ends,
        queries.vectors[indices],
        limits[..., None],
        key_range.keys,
        key_range.values,
    )
    place = spread(counts, tokens)
    return output[place], log_sums[place]


def _kernel(
    starts: Any,
    ends: Any,
    queries: Any,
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
    heads, size, head_size = weighted.shape
    group = queries.shape[1] // keys.shape[1]
    start, end = starts[tile], ends[tile]
    offset = (jax.lax.div(start, KEY_BLOCK) + step) * KEY_BLOCK

    def channels(head: int) -> slice:
        return slice(head * head_size, (head + 1) * head_size)

    @pl.when(step == 0)
    def begin() -> None:
        peaks[...] = jnp.full(peaks.shape, MASKED_SCORE, jnp.float32)
        totals[...] = jnp.zeros(totals.shape, jnp.float32)
        weighted[...] = jnp.zeros(weighted.shape, jnp.float32)

    @pl.when((offset < end) & (start < end))
    def add_keys() -> None:
        across = offset + jax.lax.broadcasted_iota(jnp.int32, (size, KEY_BLOCK), 1)
        allowed = (start <= across) & (across < jnp.minimum(limits[...], end))
        down = offset + jax.lax.broadcasted_iota(jnp.int32, (KEY_BLOCK, head_size), 0)
        present = (start <= down) & (down < end)
        for head in range(heads):
            query, shared = queries[:, channels(head)], channels(head // group)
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
        column = jax.lax.broadcasted_iota(jnp.int32, (size, heads), 1)
        logs = jnp.zeros((size, heads), jnp.float32)
        for head in range(heads):
            total = jnp.maximum(totals[head], 1)  # It is less only where the range is empty.
            output[:, channels(head)] = (weighted[head] / total).astype(output.dtype)
            logs = jnp.where(column == head, peaks[head] + jnp.log(total), logs)
        log_sums[...] = logs


def _product(a: Any, b: Any, axis: int) -> Any:
    """Sums over the last axis of `a` and the given one of `b`."""
    return jax.lax.dot_general(
        a, b, (((1,), (axis,)), ((), ())), preferred_element_type=jnp.float32
    )
