"""Attention over a padded batch, for training and likelihoods.

The kernels for packed tokens loop over lengths that depend on the data, which JAX cannot
differentiate. These can be differentiated, and neither holds all the scores at once.
"""

from __future__ import annotations

from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.products import precision_for

QUERY_CHUNK = 256
"""The most queries whose scores the portable kernel holds."""


class Keys(NamedTuple):
    """All that a pass's queries can attend to."""

    keys: Float[Array, "B K S E"]
    values: Float[Array, "B K S E"]
    positions: Int[Array, "B S"]
    visible: Bool[Array, "B S"]


def attend(
    queries: Float[Array, "B W H E"],
    positions: Int[Array, "B W"],
    kv: Keys,
    window: int | None,
    hardware: Hardware,
    limits: Int[Array, "B W"] | None = None,
) -> Float[Array, "B W H E"]:
    """softmax(q·k / √E) v over the visible keys in the window, at positions below the limit.

    H/K query heads share a key head.
    """
    fusable = queries.shape[-1] in (64, 128) and window is None and limits is None
    if hardware.kernel_for("padded attention", queries.dtype) != "cuda" or not fusable:
        return portable(queries, positions, kv, window, limits)
    query_heads, key_heads = jax.P(None, None, "model"), jax.P(None, "model")
    kernel = hardware.per_shard(cudnn, (query_heads, key_heads, key_heads, jax.P()), query_heads)
    return kernel(queries, kv.keys, kv.values, kv.visible)


def portable(
    queries: Float[Array, "B W H E"],
    positions: Int[Array, "B W"],
    kv: Keys,
    window: int | None,
    limits: Int[Array, "B W"] | None = None,
) -> Float[Array, "B W H E"]:
    """Plain attention on a chunk of the queries at a time, for any device and dtype."""
    batch, count, heads, size = queries.shape
    kv_heads, by_head = kv.keys.shape[1], ((0, 1), (0, 1))
    product = partial(
        jax.lax.dot_general,
        precision=precision_for(queries.dtype),
        preferred_element_type=jnp.float32,
    )

    def attend_chunk(
        chunk: tuple[Float[Array, "B C H E"], Int[Array, "B C"], Int[Array, "B C"] | None],
    ) -> Float[Array, "B C H E"]:
        queries, positions, limits = chunk
        allowed = _allowed(positions, kv, window, limits)
        if allowed.shape[1] > 1:
            allowed = jnp.tile(allowed, (1, heads // kv_heads, 1))
        # With a key head's queries as the rows of one matrix, XLA need not transpose the scores.
        grouped = queries.swapaxes(1, 2).reshape(batch, kv_heads, -1, size) * size**-0.5
        scores = product(grouped, kv.keys, (((3,), (3,)), by_head))
        # A finite floor, so that a padding query with no key in its window stays finite.
        scores = jnp.where(allowed[:, None], scores, jnp.finfo(jnp.float32).min)
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        mixed = product(weights.astype(queries.dtype), kv.values, (((3,), (2,)), by_head))
        mixed = (mixed / weights.sum(-1, keepdims=True)).astype(queries.dtype)
        return mixed.reshape(batch, heads, -1, size).swapaxes(1, 2)

    chunks = -(-count // QUERY_CHUNK)
    if chunks == 1:
        return attend_chunk((queries, positions, limits))

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -count % chunks), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(batch, chunks, -1, *x.shape[2:]).swapaxes(0, 1)

    mixed = jax.lax.map(attend_chunk, jax.tree.map(split, (queries, positions, limits)))
    return mixed.swapaxes(0, 1).reshape(batch, -1, *queries.shape[2:])[:, :count]


def attention_weights(
    queries: Float[Array, "B W H E"],
    positions: Int[Array, "B W"],
    kv: Keys,
    window: int | None,
    limits: Int[Array, "B W"] | None,
) -> Float[Array, "B H W S"]:
    """What `attend` mixes the values by, which it never holds whole."""
    keys = jnp.repeat(kv.keys, queries.shape[2] // kv.keys.shape[1], axis=1).astype(jnp.float32)
    scaled = queries.astype(jnp.float32) * queries.shape[-1] ** -0.5
    scores = jnp.einsum("bwhe,bhse->bhws", scaled, keys, precision=precision_for(jnp.float32))
    return jax.nn.softmax(scores, where=_allowed(positions, kv, window, limits)[:, None])


def _allowed(
    positions: Int[Array, "B W"], kv: Keys, window: int | None, limits: Int[Array, "B W"] | None
) -> Bool[Array, "B #W S"]:
    allowed = kv.visible[:, None]
    if window is not None:
        allowed &= abs(positions[:, :, None] - kv.positions[:, None]) <= window
    if limits is not None:
        allowed &= kv.positions[:, None] < limits[:, :, None]
    return allowed


def cudnn(
    queries: Float[Array, "B W H E"],
    keys: Float[Array, "B K S E"],
    values: Float[Array, "B K S E"],
    visible: Bool[Array, "B S"],
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> Float[Array, "B W H E"]:
    """cuDNN takes a mask only as W × S numbers, so the visible keys go first, with their count."""
    visible_first = jax.vmap(partial(jnp.flatnonzero, size=visible.shape[1]))(visible)
    gather = jax.vmap(lambda heads, order: heads[:, order].swapaxes(0, 1))
    return jax.nn.dot_product_attention(
        queries,
        gather(keys, visible_first),
        gather(values, visible_first),
        key_value_seq_lengths=jnp.maximum(visible.sum(1, dtype=jnp.int32), 1),
        implementation=implementation,
    )
