"""Matrix products with a weight that stays in its own dtype, on every device."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

FEW_TOKENS = 128


def precision_for(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Keeps float32 products in float32, which GPUs and TPUs would otherwise round."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def project(x: Float[Array, "*T I"], weight: Float[Array, "O I"]) -> Float[Array, "*T O"]:
    if weight.dtype != jnp.float32:
        return jax.lax.platform_dependent(x, weight, cpu=_without_upcast, default=_product)
    if x.size <= FEW_TOKENS * x.shape[-1]:
        return jax.lax.platform_dependent(x, weight, cpu=_weight_first, default=_product)
    return _product(x, weight)


def _product(x: Float[Array, "*T I"], weight: Float[Array, "O I"]) -> Float[Array, "*T O"]:
    return jnp.einsum("...i,oi->...o", x, weight.astype(x.dtype), precision=precision_for(x.dtype))


def _weight_first(x: Float[Array, "*T I"], weight: Float[Array, "O I"]) -> Float[Array, "*T O"]:
    """XLA on a CPU repacks the second operand on each call, so the small one goes second."""
    # Without the barriers XLA folds both transposes into the product, which is slower.
    y = jax.lax.dot(weight, jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T))
    return jax.lax.optimization_barrier(y).T.reshape(*x.shape[:-1], len(weight))


def _without_upcast(x: Float[Array, "*T I"], weight: Float[Array, "O I"]) -> Float[Array, "*T O"]:
    """With `_product`, XLA on a CPU would copy all weights to float32 before the loop starts."""
    rows = x.reshape(-1, x.shape[-1])
    # Its bfloat16 kernel needs a float32 result, and at least two rows.
    padded = jnp.pad(rows, [(0, int(len(rows) == 1)), (0, 0)])
    y = jnp.einsum("ri,oi->ro", padded, weight.astype(x.dtype), preferred_element_type=jnp.float32)
    return y[: len(rows)].astype(x.dtype).reshape(*x.shape[:-1], len(weight))
