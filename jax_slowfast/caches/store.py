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
    """One layer's part. N counts lanes: a lane is a row, or one side of a row under guidance."""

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
    heads = (lanes, architecture.kv_heads, canvas_width, architecture.head_size)
    rows = (lanes, gen_length, architecture.width)
    layers = tuple(
        LayerStore(
            jnp.zeros(heads, dtype),
            jnp.zeros(heads, dtype),
            jnp.zeros(rows, dtype) if deltas else None,
        )
        for _ in architecture.layers
    )
    # In float32, so that an embedding plus its drift gives back a bfloat16 output exactly.
    return Store(layers, jnp.zeros(rows, jnp.float32))


def wipe(store: Store, lanes: Bool[Array, " N"]) -> Store:
    """Zeroes lanes for a new request. Hiding the old keys would not do, as 0 * NaN is NaN."""

    def wipe_lane(lane: Int[Array, " 1"], store: Store) -> Store:
        return jax.tree.map(lambda array: _pinned(array.at[lane[0]].set(0)), store)

    return for_groups(lanes, 1, wipe_lane, store)


def read_lanes(array: Float[Array, "N K S E"], lanes: Int[Array, " B"]) -> Float[Array, "B K S E"]:
    return array if len(lanes) == len(array) else array[lanes]


def read_window(
    array: Float[Array, "N *K S E"], lanes: Int[Array, " B"], starts: Int[Array, " B"], size: int
) -> Float[Array, "B *K size E"]:
    def read(lane: Int[Array, ""], start: Int[Array, ""]) -> Float[Array, "*K size E"]:
        corner = (lane, *[0] * (array.ndim - 3), start, 0)
        return jax.lax.dynamic_slice(array, corner, (1, *array.shape[1:-2], size, array.shape[-1]))

    return jax.vmap(read)(lanes, starts)[:, 0]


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
    return with_layout_constraint(array, Layout(major_to_minor=tuple(range(array.ndim))))
