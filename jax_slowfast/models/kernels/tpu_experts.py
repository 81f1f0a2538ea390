"""The experts' matrix products on TPUs, which are slow at a loop over many small tiles."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm
from jaxtyping import Array, Float

from jax_slowfast.models.kernels.experts import Pairs
from jax_slowfast.models.modules import Linear, Mlp, gated
from jax_slowfast.models.products import precision_for
from jax_slowfast.models.tiles import spread

PAIRS, CHANNELS = 128, 1024
"""In a tile of the grouped product. With its buffers that takes 6 MiB, which any chip has."""
DENSE_TOKENS = 256
"""At a time. About so many take as long to compute as the weights take to read."""


def grouped(
    experts: Mlp, h: Float[Array, "T D"], pairs: Pairs, *, interpret: Any = False
) -> Float[Array, "T D"]:
    """By JAX's own kernel, which reads only the experts that were chosen."""
    count, sizes = len(pairs.order), pairs.runs.counts.astype(jnp.int32)

    def product(linear: Linear, x: Float[Array, "T*C I"]) -> Float[Array, "T*C O"]:
        outputs, inputs = linear.weight.shape[1:]
        tiling = PAIRS, min(inputs, CHANNELS), min(outputs, CHANNELS)
        weight = linear.weight[...]
        return gmm(x, weight, sizes, x.dtype, tiling, transpose_rhs=True, interpret=interpret)

    x = h[jnp.pad(pairs.tokens, (0, -count % PAIRS))]
    return pairs.summed(gated(experts, x, product)[:count], len(h))


def dense(experts: Mlp, h: Float[Array, "T D"], pairs: Pairs) -> Float[Array, "T D"]:
    """Takes every token through every expert, in plain products that widen their weights."""
    # Tied to the tokens, no layer's weights can be widened ahead of their turn.
    experts, h = jax.lax.optimization_barrier((experts, h))
    owners, _ = spread(pairs.runs.counts, len(pairs.order))
    shares = jnp.zeros((len(h), len(pairs.runs.counts)), jnp.float32)
    shares = shares.at[pairs.tokens, owners].add(pairs.weights, mode="drop")

    def product(linear: Linear, x: Float[Array, "*X I"]) -> Float[Array, "X O"]:
        subscripts = "xi,xoi->xo" if linear is experts.down else "i,xoi->xo"
        weight = (matrix := linear.matrix).unscaled(x.dtype)
        return matrix.scaled(jnp.einsum(subscripts, x, weight, precision=precision_for(x.dtype)))

    def mix_token(token: tuple[Float[Array, " D"], Float[Array, " X"]]) -> Float[Array, " D"]:
        x, share = token
        return (share[:, None] * gated(experts, x, product).astype(jnp.float32)).sum(0)

    return jax.lax.map(mix_token, (h, shares), batch_size=DENSE_TOKENS)
