"""A pass over some rows, which finds the others' keys and values in the store."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jax_slowfast.caches.store import LayerStore, Store, read_lanes, write_heads, write_rows
from jax_slowfast.models.attention import Keys

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

    from jax_slowfast.canvas import Canvas
    from jax_slowfast.models.transformer import Layer, Transformer

UNCHANGED = 0.9999
"""V-verify counts a cosine from here up as 1, so that rounding noise does not pick the rows."""


class Rows(NamedTuple):
    """The rows of one pass, gathered from a group of lanes."""

    lanes: Int[Array, " B"]
    canvas: Canvas
    visible: Bool[Array, "B S"]
    columns: Int[Array, "B W"]
    """Where each row lies on the canvas, in order. Padding has column S."""
    fresh_count: Int[Array, " B"]
    """How many of the rows each layer recomputes."""

    @property
    def real(self) -> Bool[Array, "B W"]:
        return self.columns < self.visible.shape[1]

    @property
    def tokens(self) -> Int[Array, "B W"]:
        return jnp.take_along_axis(self.canvas.tokens, self.columns, 1, mode="clip")

    @property
    def positions(self) -> Int[Array, "B W"]:
        return jnp.take_along_axis(self.canvas.positions, self.columns, 1, mode="clip")

    @property
    def offsets(self) -> Int[Array, "B W"]:
        """Columns counted from the response's start: negative in the context, G on padding."""
        return self.columns - self.canvas.context_width


def cached_pass(
    model: Transformer, store: Store, rows: Rows, picks: int | None, shift: int
) -> Store:
    """Recomputes `rows` in every layer or, with `picks`, those that V-verify picks in each."""
    x = embedded = model.embed(rows.tokens)
    layers = []
    for layer, stored in zip(model.layers, store.layers, strict=True):
        x, stored = _cached_layer(layer, stored, x, rows, picks)
        layers.append(stored)
    drift = x.astype(jnp.float32) - embedded.astype(jnp.float32)
    return Store(tuple(layers), write_rows(store.drift, rows.lanes, rows.offsets + shift, drift))


@partial(jax.jit, static_argnames="picks")
def _cached_layer(
    layer: Layer, stored: LayerStore, x: Float[Array, "B W D"], rows: Rows, picks: int | None
) -> tuple[Float[Array, "B W D"], LayerStore]:
    values = layer.values(x)
    if picks is None:
        stored = stored._replace(
            values=write_heads(stored.values, rows.lanes, rows.columns, values)
        )
        return _recompute(layer, stored, x, rows)

    order = _by_movement(stored, values, rows)[:, :picks]
    # Without this, XLA may copy the store to keep the old values while it writes the new ones.
    order, values = jax.lax.optimization_barrier((order, values))
    stored = stored._replace(values=write_heads(stored.values, rows.lanes, rows.columns, values))
    lane = jnp.arange(len(order))[:, None]
    fresh = jnp.arange(picks)[None] < rows.fresh_count[:, None]
    columns = jnp.where(fresh, rows.columns[lane, order], rows.visible.shape[1])
    outputs, stored = _recompute(layer, stored, x[lane, order], rows._replace(columns=columns))
    assert stored.deltas is not None
    x += stored.deltas[rows.lanes[:, None], jnp.maximum(rows.offsets, 0)]
    return x.at[lane, jnp.where(fresh, order, x.shape[1])].set(outputs, mode="drop"), stored


def _recompute(
    layer: Layer, stored: LayerStore, x: Float[Array, "B W D"], rows: Rows
) -> tuple[Float[Array, "B W D"], LayerStore]:
    """Runs the layer on fresh rows, whose values are stored already."""
    lanes, positions = rows.lanes, rows.positions
    stored = stored._replace(
        keys=write_heads(stored.keys, lanes, rows.columns, layer.keys(x, positions))
    )
    keys, values = read_lanes(stored.keys, lanes), read_lanes(stored.values, lanes)
    outputs = layer(x, positions, Keys(keys, values, rows.canvas.positions, rows.visible))
    if stored.deltas is not None:
        stored = stored._replace(deltas=write_rows(stored.deltas, lanes, rows.offsets, outputs - x))
    return outputs, stored


def _by_movement(
    stored: LayerStore, values: Float[Array, "B K W E"], rows: Rows
) -> Int[Array, "B W"]:
    """V-verify's order: any context first, then the response by rising cosine with the stored."""
    heads = jnp.arange(values.shape[1])[None, :, None]
    old = stored.values[rows.lanes[:, None, None], heads, rows.columns[:, None]]
    old, new = old.astype(jnp.float32), values.astype(jnp.float32)
    norms = jnp.sqrt(jnp.square(old).sum((1, 3)) * jnp.square(new).sum((1, 3)))
    cosine = (old * new).sum((1, 3)) / jnp.maximum(norms, jnp.finfo(jnp.float32).tiny)
    cosine = jnp.where(cosine >= UNCHANGED, 1, cosine)
    rank = jnp.select([rows.offsets < 0, rows.real], [-jnp.inf, cosine], jnp.inf)
    return jnp.argsort(rank, stable=True)
