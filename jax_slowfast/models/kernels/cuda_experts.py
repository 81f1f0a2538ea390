"""The experts' matrix products on NVIDIA GPUs, in Pallas on its Triton backend.

One launch covers all tiles, and each reads its own expert's weights where they lie. A loop over the
tiles would make the GPU wait for the host after every one.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from jax_slowfast.models.kernels.experts import Pairs
from jax_slowfast.models.modules import Linear, Mlp, gated
from jax_slowfast.models.tiles import cut_into_tiles

CHANNELS = 64
"""Of the input and of the output, at a time."""


def mix(
    experts: Mlp, h: Float[Array, "T D"], pairs: Pairs, *, rows: int, interpret: bool = False
) -> Float[Array, "T D"]:
    count = len(pairs.order)
    table = jnp.stack(cut_into_tiles(pairs.runs, rows, count), 1)

    def product(linear: Linear, x: Array) -> Float[Array, "T*C O"]:
        """Each pair reads one row of `x`. A tile's worth of padding keeps the last in bounds."""
        sources = jnp.arange(count) if linear is experts.down else pairs.tokens
        outputs = linear.weight.shape[1]
        scales = None if linear.scale is None else linear.scale[...]
        return pl.pallas_call(
            partial(_kernel, size=rows),
            grid=(outputs // CHANNELS, len(table)),
            out_shape=jax.ShapeDtypeStruct((count + rows, outputs), x.dtype),
            compiler_params=triton.CompilerParams(num_warps=4, num_stages=3),
            interpret=interpret,
            name="expert_product",
        )(x, linear.weight[...], scales, table, jnp.pad(sources, (0, rows)))[:count]

    return pairs.summed(gated(experts, h, product), len(h))


def _kernel(
    x: Any, weights: Any, scales: Any, table: Any, sources: Any, output: Any, *, size: int
) -> None:
    """Some output channels of one tile. The arguments are references to device memory."""
    first, tile = pl.program_id(0) * CHANNELS, pl.program_id(1)
    expert, start, count = (table[tile, n] for n in range(3))

    @pl.when(count > 0)
    def multiply() -> None:
        real, channels = jnp.arange(size) < count, pl.ds(first, CHANNELS)
        source = triton.load(sources.at[pl.ds(start, size)], mask=real, other=0)

        def add_inputs(index: Int[Array, ""], total: Array) -> Array:
            inputs = pl.ds(index * CHANNELS, CHANNELS)
            weight = weights[expert, channels, inputs].astype(x.dtype)
            return total + jnp.dot(x[source, inputs], weight.T, preferred_element_type=jnp.float32)

        zeros = jnp.zeros((size, CHANNELS), jnp.float32)
        total = jax.lax.fori_loop(0, x.shape[1] // CHANNELS, add_inputs, zeros)
        if scales is not None:
            total *= scales[expert, channels].astype(jnp.float32)[None, :]
        rows = output.at[pl.ds(start, size), channels]
        triton.store(rows, total.astype(x.dtype), mask=real[:, None])
