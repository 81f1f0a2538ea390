"""What the caches keep between steps, and how it is updated without being copied."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from jax_slowfast.groups import for_groups

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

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


def write_heads(
    array: Float[Array, "N K S E"],
    lanes: Int[Array, " B"],
    columns: Int[Array, "B W"],
    new: Float[Array, "B K W E"],
) -> Float[Array, "N K S E"]:
    """Writes keys or values, and drops those whose lane or column is past the end."""
    heads = jnp.arange(array.shape[1])[None, :, None]
    return _pinned(array.at[lanes[:, None, None], heads, columns[:, None]].set(new, mode="drop"))


def write_rows(
    array: Float[Array, "N G D"],
    lanes: Int[Array, " B"],
    positions: Int[Array, "B W"],
    new: Float[Array, "B W D"],
) -> Float[Array, "N G D"]:
    """Writes the rows whose position is within the response, and drops the others."""
    target = array.at[lanes[:, None], positions]
    return _pinned(target.set(new, mode="drop", wrap_negative_indices=False))


def _pinned(array: Float[Array, "..."]) -> Float[Array, "..."]:
    """Keeps XLA from choosing another layout inside the loop, which would take a copy."""
    return with_layout_constraint(array, Layout(major_to_minor=tuple(range(array.ndim))))
