"""The one bidirectional transformer, which every model family configures."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_slowfast.models.attention import Hardware, Keys, attend
from jax_slowfast.models.products import project

if TYPE_CHECKING:
    from collections.abc import Callable

    from jax.typing import ArrayLike, DTypeLike
    from jaxtyping import Array, Bool, Float, Int

    from jax_slowfast.models.architecture import Architecture, Reach

Carry = TypeVar("Carry")

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
}


def rotate(
    x: Float[Array, "B W H E"], positions: Int[Array, "B W"], reach: Reach, dtype: DTypeLike
) -> Float[Array, "B W H E"]:
    """RoPE: turns channels j and j + E/2 by position · theta^(-2j/E), working in `dtype`."""
    size = x.shape[-1]
    frequencies = 1 / reach.rope_theta ** (np.arange(0, size, 2, dtype=np.float32) / size)
    if stretch := reach.stretch:
        turns = frequencies * stretch.original_context / (2 * np.pi)
        ramp = (stretch.few_turns, stretch.many_turns), (1 / stretch.factor, 1)
        frequencies *= np.interp(turns, *ramp)
    angles = positions.astype(jnp.float32)[:, :, None, None] * frequencies[None, None, None]
    cos, sin = jnp.cos(angles).astype(dtype), jnp.sin(angles).astype(dtype)
    u, v = jnp.split(x.astype(dtype), 2, axis=-1)
    return jnp.concatenate([u * cos - v * sin, v * cos + u * sin], axis=-1).astype(x.dtype)


class Linear(nnx.Module):
    """A dense layer whose weight is [out, in] as published, so that loading transposes nothing."""

    def __init__(
        self, inputs: int, outputs: int, rngs: nnx.Rngs, *, bias: bool = False, int8: bool = False
    ) -> None:
        weight = jax.random.normal(rngs.params(), (outputs, inputs))
        self.weight = nnx.Param((weight * 32).astype(jnp.int8) if int8 else weight / inputs**0.5)
        self.scale = nnx.Param(jnp.full(outputs, inputs**-0.5 / 32)) if int8 else None
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None

    def __call__(self, x: Float[Array, "*rows I"]) -> Float[Array, "*rows O"]:
        y = project(x, self.weight[...])
        y = y if self.scale is None else y * self.scale[...]
        return y if self.bias is None else y + self.bias[...]


class Norm(nnx.Module):
    """RMS or layer norm in float32, cast back before the weight, as the original models do."""

    def __init__(self, architecture: Architecture, size: int | None = None) -> None:
        self.weight = nnx.Param(jnp.ones(size or architecture.width))
        self.eps = architecture.norm_eps
        self.centred = architecture.norm == "layer"

    def __call__(self, x: Float[Array, "*rows D"]) -> Float[Array, "*rows D"]:
        y = x.astype(jnp.float32)
        if self.centred:
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.eps)
        return y.astype(x.dtype) * self.weight[...]


class Layer(nnx.Module):
    """Attention and a gated MLP, in parts, so that a cache can stand between keys and queries.

    The parts are jitted only so that Python traces one layer and not all of them.
    """

    def __init__(
        self,
        architecture: Architecture,
        reach: Reach,
        rngs: nnx.Rngs,
        hardware: Hardware,
        *,
        input_is_normed: bool,
    ) -> None:
        width, mlp_width, bias = architecture.width, architecture.mlp_width, architecture.qkv_bias
        kv_width = architecture.kv_heads * architecture.head_size
        head_norm = partial(Norm, architecture, architecture.head_size)
        linear = partial(Linear, rngs=rngs, int8=architecture.int8)
        self.architecture = architecture
        self.reach = reach
        self.hardware = hardware
        self.depth = 1
        """Above 1, this is a stack of layers, and each weight has a leading axis for them."""
        self.attention_norm = None if input_is_normed else Norm(architecture)
        self.query = linear(width, architecture.query_width, bias=bias)
        self.key = linear(width, kv_width, bias=bias)
        self.value = linear(width, kv_width, bias=bias)
        self.query_norm = head_norm() if architecture.qk_norm else None
        self.key_norm = head_norm() if architecture.qk_norm else None
        self.out = linear(architecture.query_width, width)
        self.mlp_norm = Norm(architecture)
        self.gate = linear(width, mlp_width)
        self.up = linear(width, mlp_width)
        self.down = linear(mlp_width, width)

    def each(self, visit: Callable[[Layer, ArrayLike, Carry], Carry], carry: Carry) -> Carry:
        """Passes `carry` through each layer of the stack, with its index there."""
        if self.depth == 1:
            return visit(self, 0, carry)

        def turn(carry: Carry, entry: tuple[Layer, Int[Array, ""]]) -> tuple[Carry, None]:
            return visit(*entry, carry), None

        return jax.lax.scan(turn, carry, (self, jnp.arange(self.depth)))[0]

    @jax.jit
    def keys(
        self, x: Float[Array, "B W D"], positions: Int[Array, "B W"]
    ) -> Float[Array, "B K W E"]:
        return self._rotated(self._heads(self.key, x), self.key_norm, positions).swapaxes(1, 2)

    @jax.jit
    def values(self, x: Float[Array, "B W D"]) -> Float[Array, "B K W E"]:
        return self._heads(self.value, x).swapaxes(1, 2)

    def __call__(
        self,
        x: Float[Array, "B W D"],
        positions: Int[Array, "B W"],
        seen: Keys,
        wanted: Bool[Array, "B W"] | None = None,
    ) -> Float[Array, "B W D"]:
        """The layer's output for the rows `x`, which attend to the visible keys.

        Rows that are not `wanted` may come back unchanged.
        """
        (batch, width, _), least = x.shape, self.hardware.tile_rows
        if wanted is None or width <= least:
            return self._outputs(x, positions, seen)
        tile = least * max(1, width // (8 * least))
        queue = jax.vmap(partial(jnp.flatnonzero, size=width + -width % tile, fill_value=width))
        tiles = queue(wanted).reshape(batch, -1, tile)

        def turn(index: Int[Array, ""], x: Float[Array, "B W D"]) -> Float[Array, "B W D"]:
            rows = jnp.arange(batch)[:, None], tiles[:, index]
            return x.at[rows].set(self._outputs(x[rows], positions[rows], seen), mode="drop")

        return jax.lax.fori_loop(0, -(-wanted.sum(1).max() // tile), turn, x)

    @jax.jit
    def _outputs(
        self, x: Float[Array, "B W D"], positions: Int[Array, "B W"], seen: Keys
    ) -> Float[Array, "B W D"]:
        with jax.named_scope("attention"):
            queries = self._rotated(self._heads(self.query, x), self.query_norm, positions)
            mixed = attend(queries, positions, seen, self.reach.window, self.hardware)
            x += self.out(mixed.reshape(*x.shape[:2], -1))
        with jax.named_scope("mlp"):
            h, activation = self.mlp_norm(x), ACTIVATIONS[self.architecture.activation]
            return x + self.down(activation(self.gate(h)) * self.up(h))

    def _heads(self, linear: Linear, x: Float[Array, "B W D"]) -> Float[Array, "B W H E"]:
        h = x if self.attention_norm is None else self.attention_norm(x)
        # Otherwise a TPU moves the reshape to the weight, which it then copies out of its stack.
        y = jax.lax.optimization_barrier(linear(h)) if self.depth > 1 else linear(h)
        return y.reshape(*x.shape[:2], -1, self.architecture.head_size)

    def _rotated(
        self, x: Float[Array, "B W H E"], norm: Norm | None, positions: Int[Array, "B W"]
    ) -> Float[Array, "B W H E"]:
        dtype = jnp.float32 if self.architecture.rope_in_float32 else x.dtype
        return rotate(x if norm is None else norm(x), positions, self.reach, dtype)


class HeadTransform(nnx.Module):
    """What a BERT-style head adds around the projection to the vocabulary."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        self.dense = Linear(architecture.width, architecture.width, rngs)
        self.norm = Norm(architecture)
        self.bias = nnx.Param(jnp.zeros(architecture.vocab_size))


class Transformer(nnx.Module):
    """A mask predictor. It computes in the dtype of its weights."""

    def __init__(
        self, architecture: Architecture, rngs: nnx.Rngs, hardware: Hardware | None = None
    ) -> None:
        hardware = hardware or Hardware()
        width, vocab_size = architecture.width, architecture.vocab_size
        normed = architecture.embedding_norm
        self.architecture = architecture
        self.embedding = nnx.Param(jax.random.normal(rngs.params(), (vocab_size, width)))
        self.embedding_norm = Norm(architecture) if normed else None
        layers = [
            Layer(architecture, reach, rngs, hardware, input_is_normed=normed and index == 0)
            for index, reach in enumerate(architecture.layers)
        ]
        alike = len({jax.tree.structure(layer) for layer in layers}) == 1
        if hardware.stacks_layers and alike and len(layers) > 1:
            layers = [jax.tree.map(lambda *weights: jnp.stack(weights), *layers)]
            layers[0].depth = len(architecture.layers)
        self.layers = nnx.List(layers)
        self.final_norm = Norm(architecture)
        self.transform = HeadTransform(architecture, rngs) if architecture.head_transform else None
        self.head = None if architecture.tied_head else Linear(width, vocab_size, rngs)

    def embed(self, tokens: Int[Array, "*rows"]) -> Float[Array, "*rows D"]:
        # A token past the vocabulary gives NaN, and not the last row.
        x = jnp.take(self.embedding[...], tokens, axis=0, mode="fill")
        return x if self.embedding_norm is None else self.embedding_norm(x)

    def features(
        self,
        tokens: Int[Array, "B W"],
        positions: Int[Array, "B W"],
        visible: Bool[Array, "B W"],
        wanted: Bool[Array, "B W"] | None = None,
    ) -> Float[Array, "B W D"]:
        """The last layer's output for the wanted rows. Every row attends to the visible rows."""

        def visit(layer: Layer, _: ArrayLike, x: Float[Array, "B W D"]) -> Float[Array, "B W D"]:
            seen = Keys(layer.keys(x, positions), layer.values(x), positions, visible)
            return layer(x, positions, seen, wanted if self.is_last(layer) else None)

        x = self.embed(tokens)
        for layer in self.layers:
            x = layer.each(visit, x)
        return x

    def is_last(self, layer: Layer) -> bool:
        """Whether no later layer reads its output. A stack's layers all run alike, so never."""
        return layer is self.layers[-1] and layer.depth == 1

    def logits(self, features: Float[Array, "*rows D"]) -> Float[Array, "*rows V"]:
        x = self.final_norm(features)
        weight = (self.embedding if self.head is None else self.head.weight)[...]
        if self.transform is None:
            return project(x, weight)
        x = ACTIVATIONS[self.architecture.activation](self.transform.dense(x))
        return project(self.transform.norm(x), weight) + self.transform.bias[...]

    def __call__(
        self,
        tokens: Int[Array, "B S"],
        positions: Int[Array, "B S"] | None = None,
        visible: Bool[Array, "B S"] | None = None,
    ) -> Float[Array, "B S V"]:
        """The logits, row for row: Dream's are not shifted. By default there is no padding."""
        if positions is None:
            positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        visible = jnp.ones(tokens.shape, bool) if visible is None else visible
        return self.logits(self.features(tokens, positions, visible))


def abstract_model(
    architecture: Architecture, dtype: DTypeLike = jnp.float32, hardware: Hardware | None = None
) -> Transformer:
    """A model of shapes alone, which takes no memory."""
    model = jax.eval_shape(lambda: Transformer(architecture, nnx.Rngs(0), hardware))
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype if a.dtype == jnp.int8 else dtype), model
    )
