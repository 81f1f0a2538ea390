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
from jaxtyping import Array, Float

from jax_slowfast.models.kernels.cuda_narrow import Grid, inputs_at_a_time, tile_product
from jax_slowfast.models.kernels.experts import Pairs
from jax_slowfast.models.modules import Linear, Mlp, gated
from jax_slowfast.models.narrow.matrix import Matrix
from jax_slowfast.models.narrow.products import CHANNELS
from jax_slowfast.models.tiles import cut_into_tiles


def mix(
    experts: Mlp, h: Float[Array, "T D"], pairs: Pairs, *, rows: int, interpret: bool = False
) -> Float[Array, "T D"]:
    count = len(pairs.order)
    table = jnp.stack(cut_into_tiles(pairs.runs, rows, count), 1)

    def product(linear: Linear, x: Array) -> Float[Array, "T*C O"]:
        """Each pair reads one row of `x`. A tile's worth of padding keeps the last in bounds."""
        sources = jnp.arange(count) if linear is experts.down else pairs.tokens
        matrix, outputs = linear.matrix, linear.weight.shape[1]
        return pl.pallas_call(
            partial(_kernel, grid=Grid(rows, CHANNELS, inputs_at_a_time(matrix), splits=1)),
            grid=(outputs // CHANNELS, len(table)),
            out_shape=jax.ShapeDtypeStruct((count + rows, outputs), x.dtype),
            compiler_params=triton.CompilerParams(num_warps=4, num_stages=3),
            interpret=interpret,
            name="expert_product",
        )(x, matrix, table, jnp.pad(sources, (0, rows)))[:count]

    return pairs.summed(gated(experts, h, product), len(h))


def _kernel(x: Any, matrix: Matrix, table: Any, sources: Any, output: Any, *, grid: Grid) -> None:
    """Some output channels of one tile. The arrays are references to device memory."""
    first, tile = pl.program_id(0) * grid.outputs, pl.program_id(1)
    expert, start, count = (table[tile, n] for n in range(3))

    @pl.when(count > 0)
    def multiply() -> None:
        real, channels = jnp.arange(grid.tokens) < count, pl.ds(first, grid.outputs)
        pairs, steps = pl.ds(start, grid.tokens), x.shape[1] // grid.inputs
        source = triton.load(sources.at[pairs], mask=real, other=0)
        total = tile_product(
            lambda inputs: x[source, inputs], matrix, (expert, channels), grid, 0, steps
        )
        triton.store(output.at[pairs, channels], total.astype(x.dtype), mask=real[:, None])
