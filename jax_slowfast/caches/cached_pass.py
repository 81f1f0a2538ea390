"""A pass over some rows, which finds the others' keys and values in the store."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jax_slowfast.caches.store import (
    LayerStore,
    Store,
    read_lanes,
    read_window,
    take_rows,
    write_response,
    write_window,
)
from jax_slowfast.models.attention import Keys
from jax_slowfast.ranking import ranks

if TYPE_CHECKING:
    from collections.abc import Callable

    from jax.typing import ArrayLike
    from jaxtyping import Array, Bool, Float, Int

    from jax_slowfast.caches.rules import PassShape
    from jax_slowfast.decoding.canvas import Canvas
    from jax_slowfast.models.transformer import Layer, Transformer

    Passing = tuple[Float[Array, "B W D"], LayerStore]

UNCHANGED = 0.9999
"""V-verify counts a cosine from here up as 1, so that rounding noise does not pick the rows."""


class Rows(NamedTuple):
    """The rows of one pass: a window on each canvas of a group of lanes."""

    lanes: Int[Array, " B"]
    canvas: Canvas
    visible: Bool[Array, "B reach"]
    columns: Int[Array, "B W"]
    """The window's columns, which are consecutive."""
    real: Bool[Array, "B W"]
    """False where the window is wider than the rows that the pass is for."""
    wanted: Bool[Array, "B W"]
    """The rows whose output the head may read, now or while they are stale."""
    fresh_count: Int[Array, " B"]
    """How many of the rows each layer recomputes."""

    @property
    def tokens(self) -> Int[Array, "B W"]:
        return take_rows(self.canvas.tokens, self.columns)

    @property
    def positions(self) -> Int[Array, "B W"]:
        return take_rows(self.canvas.positions, self.columns)

    @property
    def offsets(self) -> Int[Array, "B W"]:
        """Columns counted from the response's start, so negative in the context."""
        return self.columns - self.canvas.context_width

    def write_heads(
        self, stored: Float[Array, "N K S E"], new: Float[Array, "B K W E"]
    ) -> Float[Array, "N K S E"]:
        return write_window(stored, self.lanes, self.columns[:, 0], new, self.real)

    def write_response(
        self, stored: Float[Array, "N G D"], new: Float[Array, "B W D"], shift: int = 0
    ) -> Float[Array, "N G D"]:
        return write_response(stored, self.lanes, self.offsets[:, 0] + shift, new, self.real)


def cached_pass(
    model: Transformer, store: Store, rows: Rows, shape: PassShape, shift: int
) -> Store:
    """Recomputes `rows` in every layer or, if the shape says so, those that V-verify picks."""
    embedded, positions = model.embed(rows.tokens), rows.positions

    def visit(layer: Layer, index: ArrayLike, carry: Passing) -> Passing:
        x, stored = carry
        own = rows._replace(lanes=rows.lanes * layer.depth + index)
        if shape.picks is not None:
            return _verified_layer(layer, stored, x, positions, own, shape.picks)
        wanted = rows.wanted if model.is_last(layer) else None
        return _fresh_layer(layer, stored, x, positions, own, wanted, shape.whole)

    x, layers = _through_layers(model, store, embedded, visit)
    drift = x.astype(jnp.float32) - embedded.astype(jnp.float32)
    return Store(layers, rows.write_response(store.drift, drift, shift))


def draft_pass(
    model: Transformer, store: Store, rows: Rows, owners: Int[Array, " B"]
) -> tuple[Float[Array, "B W D"], Store]:
    """The output for `rows`, with each one's other keys from its owner's lane, left unchanged."""
    positions, own = rows.positions, rows._replace(lanes=jnp.arange(len(owners)))

    def visit(layer: Layer, index: ArrayLike, carry: Passing) -> Passing:
        x, stored = carry
        lanes, length = owners * layer.depth + index, rows.visible.shape[1]
        copies = jax.tree.map(
            lambda a: read_window(a, lanes, jnp.zeros_like(lanes), length), stored
        )
        wanted = rows.wanted if model.is_last(layer) else None
        return _fresh_layer(layer, copies, x, positions, own, wanted, whole=False)[0], stored

    x, layers = _through_layers(model, store, model.embed(rows.tokens), visit)
    return x, store._replace(layers=layers)


def _through_layers(
    model: Transformer,
    store: Store,
    x: Float[Array, "B W D"],
    visit: Callable[[Layer, ArrayLike, Passing], Passing],
) -> tuple[Float[Array, "B W D"], tuple[LayerStore, ...]]:
    layers = []
    for layer, stored in zip(model.layers, store.layers, strict=True):
        # Otherwise a GPU reads all layers' windows at the start, or writes them all at the end.
        in_turn = jax.lax.optimization_barrier if layer.depth == 1 else lambda carry: carry
        x, stored = in_turn(layer.each(visit, in_turn((x, stored))))
        layers.append(stored)
    return x, tuple(layers)


@partial(jax.jit, static_argnames="whole")
def _fresh_layer(
    layer: Layer,
    stored: LayerStore,
    x: Float[Array, "B W D"],
    positions: Int[Array, "B W"],
    rows: Rows,
    wanted: Bool[Array, "B W"] | None,
    whole: bool,
) -> Passing:
    own = Keys(layer.keys(x, positions), layer.values(x), positions, rows.real)
    keys = rows.write_heads(stored.keys, own.keys)
    values = rows.write_heads(stored.values, own.values)
    outputs = layer(x, positions, own if whole else _seen(keys, values, rows), wanted)
    deltas = None if stored.deltas is None else rows.write_response(stored.deltas, outputs - x)
    return outputs, LayerStore(keys, values, deltas)


@partial(jax.jit, static_argnames="picks")
def _verified_layer(
    layer: Layer,
    stored: LayerStore,
    x: Float[Array, "B W D"],
    positions: Int[Array, "B W"],
    rows: Rows,
    picks: int,
) -> Passing:
    """Renews every row's values, and the rest only where those moved most."""
    assert stored.deltas is not None
    new_values = layer.values(x)
    rank = ranks(_movement(stored.values, new_values, rows))
    # Real rows rank first. Going by rank makes the write wait until the old values are read;
    # otherwise XLA copies the store to keep them.
    real = rank < rows.real.sum(1, keepdims=True)
    values = rows._replace(real=real).write_heads(stored.values, new_values)

    order = (rank[:, None] == jnp.arange(picks)[None, :, None]).argmax(2)
    picked, positions = take_rows(x, order), take_rows(positions, order)
    fresh = rows._replace(real=rank < rows.fresh_count[:, None])
    new_keys = take_rows(layer.keys(picked, positions).swapaxes(1, 2), rank).swapaxes(1, 2)
    keys = fresh.write_heads(stored.keys, new_keys)
    outputs = take_rows(layer(picked, positions, _seen(keys, values, rows)), rank)
    deltas = fresh.write_response(stored.deltas, outputs - x)
    stale = x + deltas[rows.lanes[:, None], jnp.maximum(rows.offsets, 0)]
    return jnp.where(fresh.real[..., None], outputs, stale), LayerStore(keys, values, deltas)


def _seen(keys: Float[Array, "N K S E"], values: Float[Array, "N K S E"], rows: Rows) -> Keys:
    reach = rows.visible.shape[1]
    keys, values = read_lanes(keys, rows.lanes, reach), read_lanes(values, rows.lanes, reach)
    return Keys(keys, values, rows.canvas.positions[:, :reach], rows.visible)


def _movement(
    stored: Float[Array, "N K S E"], values: Float[Array, "B K W E"], rows: Rows
) -> Float[Array, "B W"]:
    """Minus the cosine between a row's values and the stored. Any context comes first."""
    old = read_window(stored, rows.lanes, rows.columns[:, 0], values.shape[2])
    old, new = old.astype(jnp.float32), values.astype(jnp.float32)
    norms = jnp.sqrt(jnp.square(old).sum((1, 3)) * jnp.square(new).sum((1, 3)))
    cosine = (old * new).sum((1, 3)) / jnp.maximum(norms, jnp.finfo(jnp.float32).tiny)
    # A NaN is picked, so that it shows in the logits.
    cosine = jnp.select([cosine >= UNCHANGED, jnp.isnan(cosine)], [1, -1], cosine)
    return jnp.select([~rows.real, rows.offsets < 0], [-jnp.inf, jnp.inf], -cosine)
