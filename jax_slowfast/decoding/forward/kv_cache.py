"""The KV cache, and how it is updated without being copied.

Each sequence has a slot, and under guidance two. A slot holds the context and then the response,
aligned to the left, so the keys in view are always its first few. A slot is never cleared: no step
reads a position that its own sequence has not written or, for a shared prefix, been given.
`rings.py` has the exception: the layers that keep only a window.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jax_slowfast.decoding.forward.rings import slot_size
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.models.kernels.inputs import KEY_PADDING
from jax_slowfast.models.tiles import Runs, Tile, copy_runs, cut_into_tiles, indices_of
from jax_slowfast.models.transformer import Layer, Transformer

Tree = TypeVar("Tree")
_shape: Any = jax.ShapeDtypeStruct

NOWHERE = 2**30
"""An address past the end of every array. A write there is dropped."""
COPY_TILE = 256


class LayerCache(NamedTuple):
    """One layer's slots, end to end. In a stack of layers, each layer's follow the last one's."""

    keys: Float[Array, "P K*E"]
    values: Float[Array, "P K*E"]
    deltas: Float[Array, "N*G D"] | None = None
    """What the layer added to the residual at each response position. Only V-verify needs it."""


class KVCache(NamedTuple):
    """All that is too large to copy, and so is donated. Without a cache rule it has no layers."""

    layers: tuple[LayerCache, ...] = ()
    total_deltas: Any = None
    """[N*G, D]: what all layers added to the token that predicts each response position."""
    history: Any = None
    """The sampler's, if it keeps one for each position."""
    written: Any = None
    """[N]: how far each slot's rings have been written. None if no layer has one."""


def cache_shapes(model: Transformer, recipe: Recipe, batch_size: int, length: int) -> KVCache:
    """The KV cache for `batch_size` canvases of `length` positions, as shapes alone."""
    slots, width = batch_size * recipe.slots_per_sequence, model.architecture.width
    responses = slots * recipe.gen_length

    sizes = [slot_size(layer, recipe, length) for layer in model.layers]

    def of(layer: Layer, size: int) -> LayerCache:
        deltas = _shape((layer.depth * responses, width), model.embedding.dtype)
        heads = layer_shapes(layer, slots * size, model.embedding.dtype, layer.depth)
        return heads._replace(deltas=deltas if recipe.cache.verifies else None)

    # In float32, so that an embedding plus its total gives back a bfloat16 output exactly.
    total_deltas = _shape((responses * recipe.canvases, width), jnp.float32)
    written = _shape((slots,), jnp.int32) if min(sizes) < length else None
    return KVCache(tuple(map(of, model.layers, sizes)), total_deltas, written=written)


def layer_shapes(layer: Layer, positions: int, dtype: DTypeLike, depth: int = 1) -> LayerCache:
    return LayerCache(*[_shape((depth * (positions + KEY_PADDING), layer.kv_width), dtype)] * 2)


def share_prefixes(
    model: Transformer,
    recipe: Recipe,
    cache: KVCache,
    sources: Int[Array, " N"],
    counts: Int[Array, " N"],
    starting: Bool[Array, " N"],
    length: int,
) -> tuple[KVCache, Int[Array, " N"]]:
    """Gives each slot in turn the first `counts` keys and values of its source's.

    Also gives how many each got: none, if the source's rings have gone too far past them.
    """
    if (written := cache.written) is not None:
        written = jax.lax.fori_loop(
            0, len(counts), lambda n, w: w.at[n].set(w[sources[n]]), written
        )
        for layer in {layer.spec: layer for layer in model.layers}.values():
            needed = jnp.maximum(counts - (layer.spec.window or length), 0)
            counts = jnp.where(written - slot_size(layer, recipe, length) <= needed, counts, 0)
        cache = cache._replace(written=jnp.where(starting & (counts == 0), 0, written))
    size, copied = min(COPY_TILE, length), jnp.where(sources == jnp.arange(len(counts)), 0, counts)
    tiles = cut_into_tiles(Runs(0 * copied, copied), size, len(counts) * length)

    def copy_tile(index: Int[Array, ""], cache: KVCache) -> KVCache:
        slot, start, count = (column[index] for column in tiles)

        def copy(stack: Layer, array: Float[Array, "P K*E"]) -> Float[Array, "P K*E"]:
            depth, room = stack.depth, slot_size(stack, recipe, length)
            is_prefix = jnp.arange(size)[:, None] < jnp.minimum(count, room - start)

            def in_layer(layer: ArrayLike, array: Float[Array, "P K*E"]) -> Float[Array, "P K*E"]:
                first = layer * (len(array) // depth) + jnp.minimum(start, room)
                source, target = (Tile(first + n * room, size) for n in (sources[slot], slot))
                new = jnp.where(is_prefix, source.read(array), target.read(array))
                return _pinned(target.write(array, jax.lax.optimization_barrier(new)))

            return jax.lax.fori_loop(0, depth, in_layer, array, unroll=depth == 1)

        pairs = zip(model.layers, cache.layers, strict=True)
        layers = (jax.tree.map(partial(copy, layer), arrays) for layer, arrays in pairs)
        return cache._replace(layers=tuple(layers))

    return jax.lax.fori_loop(0, (tiles.counts > 0).sum(), copy_tile, cache), counts


def zeros(shapes: Tree) -> Tree:
    return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)


def write(
    array: Float[Array, "P C"], addresses: Int[Array, " T"], new: Float[Array, "T C"]
) -> Float[Array, "P C"]:
    return array.at[addresses].set(
        new, mode="drop", unique_indices=True, wrap_negative_indices=False
    )


def write_heads(
    array: Float[Array, "P K*E"], addresses: Int[Array, " T"], new: Float[Array, "T K*E"]
) -> Float[Array, "P K*E"]:
    return _pinned(write(array, addresses, new))


def write_heads_in_runs(
    array: Float[Array, "P K*E"],
    addresses: Int[Array, " T"],
    new: Float[Array, "T K*E"],
    *,
    most_runs: int,
    size: int,
) -> Float[Array, "P K*E"]:
    """As `write_heads`, for addresses that make at most so many runs."""
    is_real = addresses < len(array)
    breaks = addresses[1:] != addresses[:-1] + 1
    firsts, lasts = (
        indices_of(is_real & jnp.pad(breaks, side, constant_values=True), most_runs)
        for side in ((1, 0), (0, 1))
    )
    runs = Runs(firsts, jnp.where(firsts < len(new), lasts + 1 - firsts, 0))
    return _pinned(copy_runs(new, runs, _pinned(array), addresses[firsts], size))


def _pinned(array: Float[Array, "P K*E"]) -> Float[Array, "P K*E"]:
    """Fixes the layout. XLA would copy the cache to change it inside the loop."""
    pin = partial(with_layout_constraint, layouts=Layout((0, 1)))
    mesh = jax.typeof(array).sharding.mesh
    if mesh.shape.get("model", 1) > 1:
        # XLA cannot split the constraint, and would gather every device's heads for it.
        heads = jax.P(None, "model")
        pin = jax.shard_map(pin, mesh=mesh, in_specs=heads, out_specs=heads, check_vma=False)
    return pin(array)
