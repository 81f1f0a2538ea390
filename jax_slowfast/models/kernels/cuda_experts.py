"""The experts' matrix products on NVIDIA GPUs, in Pallas on its Triton backend.

One launch covers all tiles, and each reads its own expert's weights where they lie. A loop over the
tiles would make the GPU wait for the host after every one.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jax_slowfast.models.modules import gated
from jax_slowfast.models.tiles import cut_into_tiles

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

    from jax_slowfast.models.kernels.experts import Pairs
    from jax_slowfast.models.modules import Linear, Mlp

CHANNELS = 64
"""Of the input and of the output, at a time."""


def mix(
    experts: Mlp, h: Float[Array, "T D"], pairs: Pairs, *, rows: int, interpret: bool = False
) -> Float[Array, "T D"]:
    count = len(pairs.order)
    table, places = jnp.stack(cut_into_tiles(pairs.runs, rows, count), 1), jnp.arange(count)

    def product(
        linear: Linear, sources: Int[Array, " T*C"], targets: Int[Array, " T*C"], x: Array
    ) -> Float[Array, "T*C O"]:
        """Each pair reads one row of `x`, and writes one row of the result."""
        outputs, scales = (
            linear.weight.shape[1],
            None if linear.scale is None else linear.scale[...],
        )
        return pl.pallas_call(
            partial(_kernel, size=rows),
            grid=(outputs // CHANNELS, len(table)),
            out_shape=jax.ShapeDtypeStruct((count, outputs), x.dtype),
            compiler_params=triton.CompilerParams(num_warps=4, num_stages=3),
            interpret=interpret,
            name="expert_product",
        )(x, linear.weight[...], scales, table, sources, targets)

    gate, up = (partial(product, each, pairs.tokens, places) for each in (experts.gate, experts.up))
    down = partial(product, experts.down, places, pairs.order)
    outputs = gated(gate, up, down, h, experts.activation)
    # The rows of pairs that have no expert were never written.
    written, weights = (
        jnp.zeros_like(a).at[pairs.order].set(a, unique_indices=True)[:, None]
        for a in (places < pairs.runs.counts.sum(), pairs.weights)
    )
    return jnp.where(written, outputs * weights, 0).reshape(len(h), -1, h.shape[1]).sum(1)


def _kernel(
    x: Any,
    weights: Any,
    scales: Any,
    table: Any,
    sources: Any,
    targets: Any,
    output: Any,
    *,
    size: int,
) -> None:
    """Some output channels of one tile. The arguments are references to device memory."""
    first, tile = pl.program_id(0) * CHANNELS, pl.program_id(1)
    expert, start, count = (table[tile, n] for n in range(3))

    @pl.when(count > 0)
    def multiply() -> None:
        real, channels = jnp.arange(size) < count, pl.ds(first, CHANNELS)
        source, target = (
            triton.load(each.at[pl.ds(start, size)], mask=real, other=0)
            for each in (sources, targets)
        )

        def add_inputs(index: Int[Array, ""], total: Array) -> Array:
            inputs = pl.ds(index * CHANNELS, CHANNELS)
            weight = weights[expert, channels, inputs].astype(x.dtype)
            return total + jnp.dot(x[source, inputs], weight.T, preferred_element_type=jnp.float32)

        zeros = jnp.zeros((size, CHANNELS), jnp.float32)
        total = jax.lax.fori_loop(0, x.shape[1] // CHANNELS, add_inputs, zeros)
        if scales is not None:
            total *= scales[expert, channels].astype(jnp.float32)[None, :]
        # Padding aims past the end, since the interpreter would write a masked row back.
        target = jnp.where(real, target, output.shape[0])
        triton.store(output.at[target, channels], total.astype(x.dtype), mask=real[:, None])
