"""Matrix products with a weight that stays in its own dtype, on every device."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Real

WIDENED_ROWS = 512
"""The most rows of an int8 weight that a CPU holds as floats."""
FEW_TOKENS = 128


def precision_for(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Keeps float32 products in float32, which GPUs and TPUs would otherwise round."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def project(x: Float[Array, "*T I"], weight: Real[Array, "O I"]) -> Float[Array, "*T O"]:
    if weight.dtype != jnp.float32:
        return jax.lax.platform_dependent(x, weight, cpu=_without_upcast, default=_product)
    if x.size <= FEW_TOKENS * x.shape[-1]:
        return jax.lax.platform_dependent(x, weight, cpu=_weight_first, default=_product)
    return _product(x, weight)


def _product(x: Float[Array, "*T I"], weight: Real[Array, "O I"]) -> Float[Array, "*T O"]:
    return jnp.einsum("...i,oi->...o", x, weight.astype(x.dtype), precision=precision_for(x.dtype))


def _weight_first(x: Float[Array, "*T I"], weight: Real[Array, "O I"]) -> Float[Array, "*T O"]:
    """XLA on a CPU repacks the second operand on each call, so the small one goes second."""
    # Without the barriers XLA folds both transposes into the product, which is slower.
    y = jax.lax.dot(weight, jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T))
    return jax.lax.optimization_barrier(y).T.reshape(*x.shape[:-1], len(weight))


def _without_upcast(x: Float[Array, "*T I"], weight: Real[Array, "O I"]) -> Float[Array, "*T O"]:
    """With `_product`, XLA on a CPU would copy all weights to float32 before the loop starts."""
    rows = x.reshape(-1, x.shape[-1])
    # Its bfloat16 kernel needs a float32 result, and at least two rows.
    padded = jnp.pad(rows, [(0, int(len(rows) == 1)), (0, 0)])

    def times(block: Real[Array, "C I"]) -> Float[Array, "R C"]:
        block = block.astype(x.dtype)
        y = jnp.einsum("ri,ci->rc", padded, block, preferred_element_type=jnp.float32)
        return y[: len(rows)].astype(x.dtype)

    if weight.dtype == jnp.int8:
        size = max(n for n in range(1, WIDENED_ROWS + 1) if len(weight) % n == 0)
        y = jax.lax.map(times, weight.reshape(-1, size, weight.shape[1])).swapaxes(0, 1)
    else:
        y = times(weight)
    return y.reshape(*x.shape[:-1], len(weight))
