"""Takes packed tokens through the layers, against the KV cache.

In each layer the tokens write their keys and values to the cache, attend to all that is in view
there, and go through the MLP. Two things narrow that work. V-verify computes every token's values,
but the rest only for those that it picks. And the last layer needs queries only for the tokens
whose output the head may read.

`caches/dllm.py` explains V-verify, and `models/interface.py` the letters in the shapes.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from jax_slowfast.decoding.forward import rings, v_verify
from jax_slowfast.decoding.forward.kv_cache import (
    NOWHERE,
    LayerCache,
    layer_shapes,
    write,
    write_heads,
    write_heads_in_runs,
    zeros,
)
from jax_slowfast.decoding.forward.packing import Packed
from jax_slowfast.decoding.forward.passes import PassShape
from jax_slowfast.decoding.forward.plan import Plan
from jax_slowfast.decoding.forward.rings import Range
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.models.kernels.inputs import KeyRange, Queries
from jax_slowfast.models.kernels.packed import attend
from jax_slowfast.models.rope import Rotation
from jax_slowfast.models.tiles import Tile, indices_of
from jax_slowfast.models.transformer import Layer, Transformer
from jax_slowfast.pytrees import PyTree, static


class Buffers(NamedTuple):
    """What a pass updates in place, a tile at a time."""

    hidden: Float[Array, "T D"]
    queries: Float[Array, "T H*E"]
    """Attention's outputs overwrite them."""
    cache: LayerCache | None
    uncached: LayerCache | None
    """Keys and values in packed order, for drafts and rings, and where there is no cache."""


class Subset(NamedTuple):
    """Some of the packed tokens, in order."""

    counts: Int[Array, " N"]
    indices: Int[Array, " R"] | None = None
    """None for all of them."""

    def read(self, tile: Tile, array: Shaped[Array, "T ..."]) -> Shaped[Array, "size ..."]:
        return tile.read(array) if self.indices is None else array[tile.read(self.indices)]

    def write(
        self, tile: Tile, array: Float[Array, "T D"], new: Float[Array, "size D"]
    ) -> Float[Array, "T D"]:
        if self.indices is None:
            return tile.write(array, new)
        return write(array, tile.read(self.indices), new)

    def addresses(self, tile: Tile, addresses: Int[Array, " T"]) -> Int[Array, " size"]:
        """As `read`, but a tile's padding gets addresses past the end."""
        real = tile.indices < self.counts.sum()
        return jnp.where(real, self.read(tile, addresses), 2 * NOWHERE - 1 - tile.indices)


def run_layers(
    model: Transformer,
    recipe: Recipe,
    plan: Plan,
    packed: Packed,
    wanted: Bool[Array, " T"],
    shape: PassShape,
    caches: tuple[LayerCache, ...] | None,
) -> tuple[Float[Array, "T D"], tuple[LayerCache, ...] | None]:
    """The last layer's output for the wanted tokens."""
    dtype, length = model.embedding.dtype, plan.canvas.tokens.shape[1]
    kinds = {layer.spec: layer for layer in model.layers}
    layout = _Layout.of(recipe, plan, packed, caches is not None)

    def inputs(tile: Tile) -> tuple[Float[Array, "W D"], list[Rotation]]:
        rotations = [layer.rotation(tile.read(packed.positions)) for layer in kinds.values()]
        x = model.embed(tile.read(packed.ids))
        if model.conditioning:
            assert plan.signal is not None and layout.in_block is not None
            places = tile.read(layout.in_block)
            signal = plan.signal[tile.read(packed.sequence), places].astype(dtype)
            # A token that cannot change is as good as a sure prediction of itself.
            signal = jnp.where(tile.read(wanted)[:, None], signal, x)
            x = jnp.where(places[:, None] >= 0, model.conditioning(x, signal), x)
        return x, rotations

    def begin(tile: Tile, arrays: Any) -> Any:
        return jax.tree.map(tile.write, arrays, inputs(tile))

    # RoPE's sines are stored, since XLA would take them anew for each head of each layer.
    blank = zeros(jax.eval_shape(lambda: inputs(Tile(0, shape.tokens))))
    hidden, sines = shape.cover(packed.counts.sum(), shape.tokens, begin, blank, cheap=True)
    rotations = dict(zip(kinds, sines, strict=True))

    def visit(ring: int | None, layer: Layer, index: ArrayLike, buffers: Buffers) -> Buffers:
        # Without tiles, fewer tokens would cost the same.
        last = wanted if model.is_last(layer) and shape.token_tiles else None
        stages = _LayerPass(layer, index, packed, layout, rotations[layer.spec], shape, ring)
        return stages.run(buffers, plan.picks, last)

    scratch: dict[Any, tuple[Array, LayerCache | None]] = {}
    updated = []
    for layer, cache in zip(model.layers, caches or [None] * len(model.layers), strict=True):
        ring = size if (size := rings.slot_size(layer, recipe, length)) < length else None
        if (kind := (layer.architecture, ring)) not in scratch:
            queries = jnp.zeros((shape.recomputed, layer.architecture.query_width), dtype)
            packs = cache is None or recipe.canvases > 1 or ring
            scratch[kind] = (
                queries,
                zeros(layer_shapes(layer, shape.tokens, dtype)) if packs else None,
            )
        queries, uncached = scratch[kind]
        buffers = layer.scan(partial(visit, ring), Buffers(hidden, queries, cache, uncached))
        hidden, scratch[kind] = buffers.hidden, (buffers.queries, buffers.uncached)
        updated.append(buffers.cache)
    return hidden, caches and tuple(filter(None, updated))


class _Layout(NamedTuple):
    """Where the tokens' keys go, and which keys each sequence sees, in any layer."""

    key_addresses: Int[Array, " T"]
    delta_addresses: Int[Array, " T"]
    limits: Int[Array, " T"]
    key_positions: Int[Array, "N S"]
    cached: list[Range]
    uncached: Range
    computed: Range
    """All the keys that this pass computes, in packed order."""
    final_keys: Int[Array, " N"] | None
    in_block: Int[Array, " T"] | None
    """For a causal model, each token's place among those that see each other, or else negative."""

    @classmethod
    def of(cls, recipe: Recipe, plan: Plan, packed: Packed, has_cache: bool) -> _Layout:
        canvas, sequence, canvases = plan.canvas, packed.sequence, recipe.canvases
        (count, length), context = canvas.tokens.shape, canvas.context_length
        in_view, origin = context + plan.view, jnp.zeros_like(context)
        slots, is_draft = jnp.divmod(jnp.arange(count), canvases)
        starts, is_draft = slots * length, is_draft > 0

        # A draft reads its own keys for [lo, hi), and its sequence's slot before and after them.
        lo = jnp.where(is_draft, context + plan.lo - plan.context, in_view) if has_cache else origin
        hi = jnp.where(is_draft, context + plan.hi, in_view) if has_cache else in_view
        cached = [Range(starts, lo, origin), Range(starts + hi, in_view - hi, hi)]

        limits = recipe.decoder.limits(recipe, plan, sequence, packed.offsets)
        columns = (canvas.context_width - context)[:, None] + jnp.arange(length)[None]
        packed_starts, two_way_from = jnp.cumsum(packed.counts) - packed.counts, plan.two_way_from
        return cls(
            key_addresses=packed.addresses(
                ~is_draft[sequence], (starts + context)[sequence] + packed.offsets
            ),
            delta_addresses=packed.addresses(
                packed.offsets >= 0, sequence * canvas.gen_length + packed.offsets
            ),
            limits=context[sequence] + limits,
            key_positions=jnp.take_along_axis(canvas.positions, columns, 1, mode="clip"),
            # Without drafts, the first range is the whole slot.
            cached=cached[: min(canvases, 2) * has_cache],
            uncached=Range(packed_starts, hi - lo, lo),
            computed=Range(packed_starts, packed.counts, context + plan.lo - plan.context),
            final_keys=None if two_way_from is None else plan.final_keys,
            in_block=None if two_way_from is None else packed.offsets - two_way_from[sequence],
        )


class _LayerPass(PyTree):
    """One layer's stages."""

    layer: Layer
    index: ArrayLike
    """The layer's place in its stack."""
    packed: Packed
    layout: _Layout
    rotation: Rotation
    shape: PassShape = static()
    ring: int | None = static()
    """The size of each slot, if it is a ring."""

    @jax.jit  # So that Python traces one layer and not all of them.
    @jax.named_scope("layer")
    def run(
        self, buffers: Buffers, picks: Int[Array, " N"], wanted: Bool[Array, " T"] | None
    ) -> Buffers:
        recomputed, chosen, parts = Subset(self.packed.counts), self.packed.real, {"keys", "values"}
        if buffers.cache and buffers.cache.deltas is not None:
            buffers, chosen = self._verify(buffers, picks)
            recomputed, parts = self._subset(chosen), {"keys"}
        if wanted is None:
            buffers = self._project(buffers, recomputed, {*parts, "queries"})
        else:
            buffers = self._project(buffers, recomputed, parts)
            recomputed = self._subset(chosen & wanted)
            buffers = self._project(buffers, recomputed, {"queries"})
        buffers = self._attend(buffers, recomputed)
        return self._finish(self._fill_ring(buffers) if self.ring else buffers, recomputed)

    def _verify(
        self, buffers: Buffers, picks: Int[Array, " N"]
    ) -> tuple[Buffers, Bool[Array, " T"]]:
        """Recomputes all values, and picks the tokens to recompute. The rest add a cached delta."""
        cache, hidden, packed, shape = buffers.cache, buffers.hidden, self.packed, self.shape
        assert cache is not None and cache.deltas is not None
        count, places = packed.counts.sum(), self.layout.delta_addresses
        values, deltas = cache.values, cache.deltas
        if self.layer.hardware.platform == "gpu":
            # In a switch, XLA copies an array that a branch reads before it has written to it.
            nowhere = NOWHERE + count + jnp.arange(2)  # For one row, it would read the old one.
            values, deltas = (write(a, nowhere, jnp.zeros_like(a[:2])) for a in (values, deltas))

        def recompute_values(tile: Tile, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            values, moved = carry
            addresses = tile.read(self.layout.key_addresses) + self._key_offset(cache)
            new = self.layer.values(self.layer.normed(tile.read(hidden)))
            movement = v_verify.movement(values[addresses], new)
            # Always true. It makes the write wait for the read, or XLA would copy the old values.
            addresses = jnp.where(movement < 2, addresses, NOWHERE)
            return self._write(values, addresses, new), write(moved, tile.read(places), movement)

        moved = jnp.full(len(deltas) // self.layer.depth, -jnp.inf)
        values, moved = shape.cover(count, shape.tokens, recompute_values, (values, moved))
        picked = v_verify.most_moved(moved.reshape(len(picks), -1), picks).ravel()
        chosen = packed.real & ((packed.offsets < 0) | picked[places])

        def add_deltas(tile: Tile, hidden: Float[Array, "T D"]) -> Float[Array, "T D"]:
            x, delta = tile.read(hidden), deltas[tile.read(places) + self._delta_offset(deltas)]
            return tile.write(hidden, jnp.where(tile.read(chosen)[:, None], x, x + delta))

        hidden = shape.cover(count, shape.tokens, add_deltas, hidden, cheap=True)
        return buffers._replace(
            hidden=hidden, cache=cache._replace(values=values, deltas=deltas)
        ), chosen

    def _project(self, buffers: Buffers, subset: Subset, parts: set[str]) -> Buffers:
        """Computes some of the queries, keys and values."""
        layer, hidden = self.layer, buffers.hidden

        def project(tile: Tile, buffers: Buffers) -> Buffers:
            h = layer.normed(subset.read(tile, hidden))
            rotation = jax.tree.map(partial(subset.read, tile), self.rotation)
            cache, uncached = buffers[2:]
            new = {"keys": layer.keys(h, rotation)} if "keys" in parts else {}
            new |= {"values": layer.values(h)} if "values" in parts else {}
            for name, vectors in new.items():
                if cache and not self.ring:
                    places = subset.addresses(
                        tile, self.layout.key_addresses + self._key_offset(cache)
                    )
                    # The tokens that V-verify picks make no runs.
                    put = self._write if subset.indices is None else write_heads
                    cache = cache._replace(**{name: put(getattr(cache, name), places, vectors)})
                if uncached:
                    uncached = uncached._replace(
                        **{name: tile.write(getattr(uncached, name), vectors)}
                    )
            queries = buffers.queries
            if "queries" in parts:
                queries = tile.write(queries, layer.queries(h, rotation))
            return Buffers(buffers.hidden, queries, cache, uncached)

        return self.shape.cover(subset.counts.sum(), self.shape.recomputed, project, buffers)

    def _attend(self, buffers: Buffers, subset: Subset) -> Buffers:
        layout, cache, whole = self.layout, buffers.cache, Tile(0, self.shape.recomputed)
        limits, positions = (subset.read(whole, a) for a in (layout.limits, self.packed.positions))

        def within(arrays: LayerCache, run: Range, offset: ArrayLike = 0) -> KeyRange:
            place = run.starts + offset, run.lengths, run.first
            return KeyRange(arrays.keys, arrays.values, *place, layout.key_positions)

        cached, uncached = layout.cached, layout.uncached
        if self.ring:
            cached, uncached = rings.held(layout.computed.first, self.ring), layout.computed
        ranges = [within(cache, run, self._key_offset(cache)) for run in cached if cache]
        ranges += [within(buffers.uncached, uncached)] if buffers.uncached else []
        window, floors = self.layer.spec.window, None
        if window is not None and layout.in_block is not None:
            # A causal model's keys lie in order, and a whole block has its first token's window.
            anchors = positions - jnp.maximum(subset.read(whole, layout.in_block), 0)
            floors = anchors - window
            window = None
        attended = attend(
            Queries(buffers.queries, subset.counts, limits, positions, floors),
            ranges,
            head_size=self.layer.architecture.head_size,
            window=window,
            tiles=self.shape.query_tiles,
            hardware=self.layer.hardware,
        )
        return buffers._replace(queries=attended)

    def _fill_ring(self, buffers: Buffers) -> Buffers:
        """Writes the last of the final keys, which must wait until attention has read the ring."""
        packed, ring, final_keys = self.packed, self.ring, self.layout.final_keys
        assert ring and buffers.cache and buffers.uncached and final_keys is not None
        queries, cache = jax.lax.optimization_barrier((buffers.queries, buffers.cache))
        age = final_keys[packed.sequence] - packed.positions
        places = packed.sequence * ring + packed.positions % ring + self._key_offset(cache)
        addresses = packed.addresses((age > 0) & (age <= ring), places)

        def fill(tile: Tile, cache: LayerCache) -> LayerCache:
            def put(array: Float[Array, "P K*E"], new: Float[Array, "T K*E"]) -> Array:
                return self._write(array, tile.read(addresses), tile.read(new))

            return jax.tree.map(put, cache, buffers.uncached)

        cache = self.shape.cover(packed.counts.sum(), self.shape.tokens, fill, cache, cheap=True)
        return buffers._replace(queries=queries, cache=cache)

    def _finish(self, buffers: Buffers, subset: Subset) -> Buffers:
        count, in_block = subset.counts.sum(), self.layout.in_block

        def finish(tile: Tile, buffers: Buffers) -> Buffers:
            x, cache = subset.read(tile, buffers.hidden), buffers.cache
            denoising = None if in_block is None else subset.read(tile, in_block) >= 0
            attended = tile.read(buffers.queries)
            output = self.layer.finish(x, attended, tile.indices < count, denoising)
            if cache and cache.deltas is not None:
                places = self.layout.delta_addresses + self._delta_offset(cache.deltas)
                deltas = write(cache.deltas, subset.addresses(tile, places), output - x)
                cache = cache._replace(deltas=deltas)
            return buffers._replace(hidden=subset.write(tile, buffers.hidden, output), cache=cache)

        # A tile reads most of the experts, however few its tokens, and padding goes to none.
        routed = self.layer.spec.routed
        return self.shape.cover(count, self.shape.recomputed, finish, buffers, eager=routed)

    def _write(
        self, array: Float[Array, "P K*E"], addresses: Int[Array, " W"], new: Float[Array, "W K*E"]
    ) -> Float[Array, "P K*E"]:
        """For tokens in packed order, where a sequence has a run of context and one of response."""
        if not self.layer.hardware.writes_runs:
            return write_heads(array, addresses, new)
        runs, size = 2 * len(self.packed.counts), self.shape.query_tiles[0]
        return write_heads_in_runs(array, addresses, new, most_runs=runs, size=size)

    def _subset(self, chosen: Bool[Array, " T"]) -> Subset:
        owners = self.packed.sequence[None] == jnp.arange(len(self.packed.counts))[:, None]
        return Subset((owners & chosen[None]).sum(1), indices_of(chosen, self.shape.recomputed))

    def _key_offset(self, cache: LayerCache) -> ArrayLike:
        return self.index * (len(cache.keys) // self.layer.depth)

    def _delta_offset(self, deltas: Float[Array, "N*G D"]) -> ArrayLike:
        return self.index * (len(deltas) // self.layer.depth)
