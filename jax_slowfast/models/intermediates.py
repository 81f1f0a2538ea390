"""A look inside the transformer: its layers' outputs and attention weights."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Int

from jax_slowfast.errors import InputError
from jax_slowfast.models.transformer import Transformer


def intermediates(network: Transformer, canvas: Any, layers: Iterable[int] | None = None) -> Any:
    """One pass over a `Canvas`, as an `nnx.State` of `nnx.Intermediate`s under the layers' paths.

    `found["layers"][n]` has `hidden_states` [B, S, D] and `attention_weights` [B, H, S, S]. They
    are in reading order, with zeros for the padding at the end. The loop never runs this.
    """
    if not isinstance(network, Transformer) or len(network.layers) < len(
        network.architecture.layers
    ):
        raise InputError("intermediates takes model.network, whose layers can be told apart")
    count = len(network.layers)
    asked = range(count) if layers is None else [*layers]
    if outside := [number for number in asked if not -count <= number < count]:
        raise InputError(f"there is no layer {outside[0]}: the network has {count}")
    chosen = {number % count for number in asked}

    tokens, visible = _in_reading_order(
        *map(jnp.asarray, (canvas.tokens, canvas.positions, canvas.real))
    )
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    x, limits, found = network.embed(tokens), network.limits(positions), {}
    for number in range(max(chosen, default=-1) + 1):
        layer, before = network.layers[number], x
        x = layer(x, positions, visible, None, limits)
        if number in chosen:
            weights = layer.attention_weights(before, positions, visible, limits)
            found[number] = {
                "hidden_states": nnx.Intermediate(jnp.where(visible[:, :, None], x, 0)),
                "attention_weights": nnx.Intermediate(
                    jnp.where(visible[:, None, :, None], weights, 0)
                ),
            }
    return nnx.State({"layers": found})


def _in_reading_order(
    tokens: Int[Array, "B S"], positions: Int[Array, "B S"], real: Bool[Array, "B S"]
) -> tuple[Int[Array, "B S"], Bool[Array, "B S"]]:
    order = jnp.where(real, positions, tokens.shape[1]).argsort(1)
    return jnp.take_along_axis(tokens, order, 1), jnp.take_along_axis(real, order, 1)
