"""Flash attention for packed tokens on NVIDIA GPUs, in Pallas on its Triton backend.

cuDNN's public kernel needs a padded batch of queries, one entry for each slot of the KV cache.
This one takes packed queries, so a long prompt costs its neighbours nothing.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jax_slowfast.models.kernels.inputs import MASKED_SCORE

if TYPE_CHECKING:
    from collections.abc import Sequence

    from jaxtyping import Array, Int

    from jax_slowfast.models.kernels.inputs import Attended, KeyRange, Queries

KEY_TILE = 64


def attend(
    queries: Queries,
    key_range: KeyRange,
    *,
    head_size: int,
    window: int | None,
    tiles: Sequence[int],
    interpret: bool = False,
) -> Attended:
    tokens, heads = len(queries.vectors), queries.vectors.shape[1] // head_size
    group = queries.vectors.shape[1] // key_range.keys.shape[1]
    sequence, starts, counts = queries.tiles(tiles[0])
    lengths = jnp.where(counts > 0, key_range.lengths[sequence], 0)
    table = [
        sequence,
        starts,
        counts,
        key_range.starts[sequence],
        lengths,
        key_range.first[sequence],
    ]

    own_head = pl.BlockSpec((tokens, head_size), lambda head, _: (0, head))
    key_head = pl.BlockSpec((len(key_range.keys), head_size), lambda head, _: (0, head // group))
    output, log_sums = pl.pallas_call(
        partial(_kernel, size=tiles[0], window=window),
        # Heads come first, so those that share a key head run together and find it in L2.
        grid=(heads, len(counts)),
        in_specs=[own_head, key_head, key_head, *[pl.no_block_spec] * 4],
        out_specs=[own_head, pl.BlockSpec((tokens, None), lambda head, _: (0, head))],
        out_shape=[
            jax.ShapeDtypeStruct(queries.vectors.shape, queries.vectors.dtype),
            jax.ShapeDtypeStruct((tokens, heads), jnp.float32),
        ],
        input_output_aliases={0: 0},
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="packed_attention",
    )(
        queries.vectors,
        key_range.keys,
        key_range.values,
        jnp.stack(table, 1),
        queries.limits,
        queries.positions,
        key_range.positions,
    )
    return output, log_sums


def _kernel(
    queries: Any,
    keys: Any,
    values: Any,
    table: Any,
    limits: Any,
    positions: Any,
    key_positions: Any,
    output: Any,
    log_sums: Any,
    *,
    size: int,
    window: int | None,
) -> None:
    """One head of one tile of queries. The arguments are references to device memory."""
    tile = pl.program_id(1)
    sequence, start, count, key_start, length, first = (table[tile, n] for n in range(6))
    indices, real = pl.ds(start, size), jnp.arange(size) < count
    query = triton.load(queries.at[indices, :], mask=real[:, None], other=0)
    limit = jnp.minimum(triton.load(limits.at[indices], mask=real, other=0) - first, length)
    position = triton.load(positions.at[indices], mask=real, other=0)

    def add_keys(index: Int[Array, ""], carry: tuple[Array, ...]) -> tuple[Array, ...]:
        peak, total, weighted = carry
        offset = index * KEY_TILE
        numbers, place = offset + jnp.arange(KEY_TILE), pl.ds(key_start + offset, KEY_TILE)
        present = numbers < length
        allowed = numbers[None, :] < limit[:, None]
        if window is not None:
            others = key_positions.at[sequence, pl.ds(first + offset, KEY_TILE)]
            distance = position[:, None] - triton.load(others, mask=present, other=0)[None, :]
            allowed &= abs(distance) <= window
        key = triton.load(keys.at[place, :], mask=present[:, None], other=0)
        scores = jnp.where(allowed, _product(query, key.T) * query.shape[1] ** -0.5, MASKED_SCORE)
        new_peak = jnp.maximum(peak, scores.max(1))
        weights, rescale = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        value = triton.load(values.at[place, :], mask=present[:, None], other=0)
        weighted = rescale[:, None] * weighted + _product(weights.astype(value.dtype), value)
        return new_peak, rescale * total + weights.sum(1), weighted

    zeros = jnp.zeros(size, jnp.float32)
    empty = zeros + MASKED_SCORE, zeros, jnp.zeros(query.shape, jnp.float32)
    peak, total, weighted = jax.lax.fori_loop(0, pl.cdiv(limit.max(), KEY_TILE), add_keys, empty)
    total = jnp.maximum(total, 1)  # It is less only where the range is empty.
    mixed = (weighted / total[:, None]).astype(query.dtype)
    triton.store(output.at[indices, :], mixed, mask=real[:, None])
    triton.store(log_sums.at[indices], peak + jnp.log(total), mask=real)


def _product(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, preferred_element_type=jnp.float32)
