"""The one bidirectional transformer, which every model family configures."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.kernels.padded import Keys, attend
from jax_slowfast.models.products import project
from jax_slowfast.models.tiles import Tile, for_tiles, indices_of, round_up

if TYPE_CHECKING:
    from collections.abc import Callable

    from jax.typing import ArrayLike, DTypeLike
    from jaxtyping import Array, Bool, Float, Int

    from jax_slowfast.models.architecture import Architecture, LayerSpec

Carry = TypeVar("Carry")

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
}


def rotation(positions: Int[Array, "*T"], spec: LayerSpec, size: int) -> Float[Array, "*T E"]:
    """RoPE's cosines and then sines, of position · theta^(-2j/E). All heads share them."""
    frequencies = 1 / spec.rope_theta ** (np.arange(0, size, 2, dtype=np.float32) / size)
    if scaling := spec.rope_scaling:
        rotations = frequencies * scaling.original_context / (2 * np.pi)
        ramp = (scaling.low_freq_factor, scaling.high_freq_factor), (1 / scaling.factor, 1)
        frequencies *= np.interp(rotations, *ramp)
    angles = positions.astype(jnp.float32)[..., None] * frequencies
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)


def rotate(
    x: Float[Array, "*T H E"], rotation: Float[Array, "*T E"], dtype: DTypeLike
) -> Float[Array, "*T H E"]:
    """Rotates channels j and j + E/2, working in `dtype`."""
    cos, sin = jnp.split(rotation[..., None, :].astype(dtype), 2, axis=-1)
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

    def __call__(self, x: Float[Array, "*T I"]) -> Float[Array, "*T O"]:
        y = project(x, self.weight[...])
        y = y if self.scale is None else y * self.scale[...]
        return y if self.bias is None else y + self.bias[...]


class Norm(nnx.Module):
    """RMS or layer norm in float32, cast back before the weight, as the original models do."""

    def __init__(self, architecture: Architecture, size: int | None = None) -> None:
        self.weight = nnx.Param(jnp.ones(size or architecture.width))
        self.eps = architecture.norm_eps
        self.centred = architecture.norm == "layer"

    def __call__(self, x: Float[Array, "*T D"]) -> Float[Array, "*T D"]:
        y = x.astype(jnp.float32)
        if self.centred:
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.eps)
        return y.astype(x.dtype) * self.weight[...]


class Layer(nnx.Module):
    """Attention and a gated MLP, in stages, so that the loop can put the KV cache between them."""

    def __init__(
        self,
        architecture: Architecture,
        spec: LayerSpec,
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
        self.spec = spec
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

        def scan_layer(carry: Carry, entry: tuple[Layer, Int[Array, ""]]) -> tuple[Carry, None]:
            return visit(*entry, carry), None

        return jax.lax.scan(scan_layer, carry, (self, jnp.arange(self.depth)))[0]

    def normed(self, x: Float[Array, "*T D"]) -> Float[Array, "*T D"]:
        """The input to `queries`, `keys` and `values`."""
        return x if self.attention_norm is None else self.attention_norm(x)

    def rotation(self, positions: Int[Array, "*T"]) -> Float[Array, "*T E"]:
        return rotation(positions, self.spec, self.architecture.head_size)

    def queries(
        self, h: Float[Array, "*T D"], rotation: Float[Array, "*T E"]
    ) -> Float[Array, "*T H*E"]:
        return self._rotated(self.query(h), self.query_norm, rotation)

    def keys(
        self, h: Float[Array, "*T D"], rotation: Float[Array, "*T E"]
    ) -> Float[Array, "*T K*E"]:
        return self._rotated(self.key(h), self.key_norm, rotation)

    def values(self, h: Float[Array, "*T D"]) -> Float[Array, "*T K*E"]:
        return self.value(h)

    @jax.named_scope("mlp")
    def finish(
        self, x: Float[Array, "*T D"], attended: Float[Array, "*T H*E"]
    ) -> Float[Array, "*T D"]:
        """The layer's output, from its input and what attention gave."""
        x += self.out(attended)
        h, activation = self.mlp_norm(x), ACTIVATIONS[self.architecture.activation]
        return x + self.down(activation(self.gate(h)) * self.up(h))

    @jax.jit  # So that Python traces one layer and not all of them.
    def __call__(
        self,
        x: Float[Array, "B S D"],
        positions: Int[Array, "B S"],
        visible: Bool[Array, "B S"],
        wanted: Bool[Array, "B S"] | None = None,
    ) -> Float[Array, "B S D"]:
        """The output for a padded batch. Tokens that are not `wanted` may come back unchanged."""
        h = self.normed(x)
        keys, values = (
            self._split(a).swapaxes(1, 2)
            for a in (self.keys(h, self.rotation(positions)), self.values(h))
        )
        seen = Keys(keys, values, positions, visible)

        def outputs(
            x: Float[Array, "B W D"], h: Float[Array, "B W D"], positions: Int[Array, "B W"]
        ) -> Float[Array, "B W D"]:
            queries = self._split(self.queries(h, self.rotation(positions)))
            attended = attend(queries, positions, seen, self.spec.window, self.hardware)
            return self.finish(x, attended.reshape(*x.shape[:2], -1))

        (batch, length, _), size = x.shape, self.hardware.token_tiles[-1]
        if wanted is None or length <= size:
            return outputs(x, h, positions)
        columns = jax.vmap(partial(indices_of, size=round_up(length, size)), out_axes=1)(wanted)

        def update(tile: Tile, x: Float[Array, "B S D"]) -> Float[Array, "B S D"]:
            tokens = jnp.arange(batch)[:, None], tile.read(columns).T
            return x.at[tokens].set(outputs(x[tokens], h[tokens], positions[tokens]), mode="drop")

        return for_tiles(wanted.sum(1).max(), [size], update, x)

    def _split(self, x: Float[Array, "*T H*E"]) -> Float[Array, "*T H E"]:
        # Otherwise a TPU moves the reshape to the weight, which it then copies out of its stack.
        x = jax.lax.optimization_barrier(x) if self.depth > 1 else x
        return x.reshape(*x.shape[:-1], -1, self.architecture.head_size)

    def _rotated(
        self, x: Float[Array, "*T H*E"], norm: Norm | None, rotation: Float[Array, "*T E"]
    ) -> Float[Array, "*T H*E"]:
        dtype = jnp.float32 if self.architecture.rope_in_float32 else x.dtype
        heads = self._split(x) if norm is None else norm(self._split(x))
        return rotate(heads, rotation, dtype).reshape(x.shape)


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
        self.hardware = hardware
        self.embedding = nnx.Param(jax.random.normal(rngs.params(), (vocab_size, width)))
        self.embedding_norm = Norm(architecture) if normed else None
        layers = [
            Layer(architecture, spec, rngs, hardware, input_is_normed=normed and index == 0)
            for index, spec in enumerate(architecture.layers)
        ]
        alike = len({jax.tree.structure(layer) for layer in layers}) == 1
        if hardware.stacks_layers and alike and len(layers) > 1:
            layers = [jax.tree.map(lambda *weights: jnp.stack(weights), *layers)]
            layers[0].depth = len(architecture.layers)
        self.layers = nnx.List(layers)
        self.final_norm = Norm(architecture)
        self.transform = HeadTransform(architecture, rngs) if architecture.head_transform else None
        self.head = None if architecture.tied_head else Linear(width, vocab_size, rngs)

    def embed(self, tokens: Int[Array, "*T"]) -> Float[Array, "*T D"]:
        # A token past the vocabulary gives NaN, and not the last embedding.
        x = jnp.take(self.embedding[...], tokens, axis=0, mode="fill")
        return x if self.embedding_norm is None else self.embedding_norm(x)

    def features(
        self,
        tokens: Int[Array, "B W"],
        positions: Int[Array, "B W"],
        visible: Bool[Array, "B W"],
        wanted: Bool[Array, "B W"] | None = None,
        *,
        remat: bool = False,
    ) -> Float[Array, "B W D"]:
        """The last layer's output for the wanted tokens. All attend to the visible ones.

        It can be differentiated only if all are wanted.
        """
        run = jax.checkpoint(Layer.__call__) if remat else Layer.__call__

        def visit(layer: Layer, _: ArrayLike, x: Float[Array, "B W D"]) -> Float[Array, "B W D"]:
            return run(layer, x, positions, visible, wanted if self.is_last(layer) else None)

        x = self.embed(tokens)
        for layer in self.layers:
            x = layer.each(visit, x)
        return x

    def is_last(self, layer: Layer) -> bool:
        """Whether no later layer reads its output. A stack's layers all run alike, so never."""
        return layer is self.layers[-1] and layer.depth == 1

    def logits(self, features: Float[Array, "*T D"]) -> Float[Array, "*T V"]:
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
        """The logits at each position: Dream's are not shifted. By default there is no padding."""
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
