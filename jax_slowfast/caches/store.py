"""What the caches keep between steps, and how it is updated without being copied."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from jax_slowfast.groups import for_groups

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int, Shaped

    from jax_slowfast.models.transformer import Transformer


class LayerStore(NamedTuple):
    """One layer's part. N counts lanes: a lane is a row, or one side of a row under guidance.

    A stack of layers has one part, in which each lane takes up one entry for each layer.
    """

    keys: Float[Array, "N K S E"]
    values: Float[Array, "N K S E"]
    deltas: Float[Array, "N G D"] | None
    """What this layer added to each response row. Only V-verify reads a stale row mid-pass."""


class Store(NamedTuple):
    layers: tuple[LayerStore, ...]
    drift: Float[Array, "N G D"]
    """What all layers together added to the row that predicts each response position."""


def empty_store(
    model: Transformer, lanes: int, canvas_width: int, gen_length: int, *, deltas: bool
) -> Store:
    architecture, dtype = model.architecture, model.embedding.dtype
    heads = (architecture.kv_heads, canvas_width, architecture.head_size)
    rows = (gen_length, architecture.width)
    layers = tuple(
        LayerStore(
            jnp.zeros((entries, *heads), dtype),
            jnp.zeros((entries, *heads), dtype),
            jnp.zeros((entries, *rows), dtype) if deltas else None,
        )
        for entries in (lanes * layer.depth for layer in model.layers)
    )
    # In float32, so that an embedding plus its drift gives back a bfloat16 output exactly.
    return Store(layers, jnp.zeros((lanes, *rows), jnp.float32))


def wipe(store: Store, lanes: Bool[Array, " N"]) -> Store:
    """Zeroes lanes for a new request. Hiding the old keys would not do, as 0 * NaN is NaN."""

    def wipe_lane(lane: Int[Array, " 1"], store: Store) -> Store:
        def zeroed(array: Float[Array, "N ..."]) -> Float[Array, "N ..."]:
            depth = len(array) // len(lanes)
            # Zeros that depend on the lane, or XLA would make them in every step.
            zeros = jnp.full_like(array[:depth], lane[0] < 0)
            return _pinned(jax.lax.dynamic_update_slice_in_dim(array, zeros, lane[0] * depth, 0))

        return jax.tree.map(zeroed, store)

    return for_groups(lanes, 1, wipe_lane, store)


def read_lanes(
    array: Float[Array, "N K S E"], lanes: Int[Array, " B"], reach: int
) -> Float[Array, "B K reach E"]:
    if (len(lanes), reach) == (len(array), array.shape[2]):
        return array
    return read_window(array, lanes, jnp.zeros_like(lanes), reach)


def read_window(
    array: Float[Array, "N *K S E"], lanes: Int[Array, " B"], starts: Int[Array, " B"], size: int
) -> Float[Array, "B *K size E"]:
    """A slice for each lane. For one gather of them all, a TPU would copy the whole array."""
    heads, shape = [0] * (array.ndim - 3), (1, *array.shape[1:-2], size, array.shape[-1])
    read = partial(jax.lax.dynamic_slice, array, slice_sizes=shape, allow_negative_indices=False)
    return jnp.concatenate([read((lanes[i], *heads, starts[i], 0)) for i in range(len(lanes))])


def write_window(
    array: Float[Array, "N *K S E"],
    lanes: Int[Array, " B"],
    starts: Int[Array, " B"],
    new: Float[Array, "B *K W E"],
    wanted: Bool[Array, "B W"],
) -> Float[Array, "N *K S E"]:
    """Writes the wanted rows of windows that lie within S. A lane past the end is dropped.

    Each lane's window goes in whole: a scatter of single rows is slow to compile for a TPU.
    """
    axis, inner = array.ndim - 2, tuple(range(1, array.ndim))
    if new.shape == array.shape and (half := new.shape[axis] // 2):
        # For a write over all of an array a GPU would make a new one, and so a second store.
        first, second = jnp.split(new, [half], axis)
        array = write_window(array, lanes, starts, first, wanted[:, :half])
        return write_window(array, lanes, starts + half, second, wanted[:, half:])
    wanted = jnp.expand_dims(wanted, [each for each in inner if each != axis])
    merged = jnp.where(wanted, new, read_window(array, lanes, starts, new.shape[axis]))
    layout = jax.lax.ScatterDimensionNumbers(inner, (0,), (0, axis))
    return _pinned(
        jax.lax.scatter(array, jnp.stack([lanes, starts], 1), merged, layout, mode="drop")
    )


def write_response(
    array: Float[Array, "N G D"],
    lanes: Int[Array, " B"],
    starts: Int[Array, " B"],
    new: Float[Array, "B W D"],
    wanted: Bool[Array, "B W"],
) -> Float[Array, "N G D"]:
    """The same for windows that may reach past either end of the response."""
    length, width = array.shape[1], new.shape[1]
    size = min(length, width)
    inside = jnp.clip(starts, 0, length - size)
    sources = (inside - starts)[:, None] + jnp.arange(size)[None]
    wanted = take_rows(wanted, sources) & (sources >= 0) & (sources < width)
    return write_window(array, lanes, inside, take_rows(new, sources), wanted)


def take_rows(array: Shaped[Array, "B W ..."], rows: Int[Array, "B R"]) -> Shaped[Array, "B R ..."]:
    """Each lane's own rows. An index out of range gives the nearest."""
    return jax.vmap(partial(jnp.take, axis=0, mode="clip"))(array, rows)


def _pinned(array: Float[Array, "..."]) -> Float[Array, "..."]:
    """Keeps XLA from choosing another layout inside the loop, which would take a copy."""
    pin = partial(with_layout_constraint, layouts=Layout(tuple(range(array.ndim))))
    mesh = jax.typeof(array).sharding.mesh
    if array.ndim == 4 and mesh.shape.get("model", 1) > 1:
        # XLA cannot split the constraint, and would gather every device's heads for it.
        heads = jax.P(None, "model")
        pin = jax.shard_map(pin, mesh=mesh, in_specs=heads, out_specs=heads, check_vma=False)
    return pin(array)
