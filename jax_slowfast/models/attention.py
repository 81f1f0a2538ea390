"""Rotary positions and bidirectional attention."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from jax.typing import DTypeLike
    from jaxtyping import Array, Bool, Float, Int


def precision_for(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Keeps float32 products in float32, which GPUs and TPUs would otherwise round."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def rotate(
    x: Float[Array, "B W H E"], positions: Int[Array, "B W"], theta: float, dtype: DTypeLike
) -> Float[Array, "B W H E"]:
    """RoPE: turns channels j and j + E/2 by position · theta^(-2j/E), working in `dtype`."""
    size = x.shape[-1]
    frequencies = 1 / theta ** (np.arange(0, size, 2, dtype=np.float32) / size)
    angles = positions.astype(jnp.float32)[:, :, None, None] * frequencies[None, None, None]
    cos, sin = jnp.cos(angles).astype(dtype), jnp.sin(angles).astype(dtype)
    u, v = jnp.split(x.astype(dtype), 2, axis=-1)
    return jnp.concatenate([u * cos - v * sin, v * cos + u * sin], axis=-1).astype(x.dtype)


def attend(
    queries: Float[Array, "B W H E"],
    keys: Float[Array, "B K S E"],
    values: Float[Array, "B K S E"],
    allowed: Bool[Array, "B #W S"],
) -> Float[Array, "B W H E"]:
    """softmax(q·k / √E) v over the allowed keys. Runs of H/K query heads share a key head."""
    batch, rows, _, size = queries.shape
    precision = precision_for(queries.dtype)
    grouped = queries.reshape(batch, rows, keys.shape[1], -1, size)
    scores = jnp.einsum(
        "bwkge,bkse->bkgws", grouped, keys, precision=precision, preferred_element_type=jnp.float32
    )
    # A finite floor, so that a padding query with no key in reach stays finite.
    scores = jnp.where(allowed[:, None, None], scores * size**-0.5, jnp.finfo(jnp.float32).min)
    weights = jax.nn.softmax(scores).astype(values.dtype)
    mixed = jnp.einsum("bkgws,bkse->bwkge", weights, values, precision=precision)
    return mixed.reshape(queries.shape)
