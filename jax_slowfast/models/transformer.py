"""The one transformer, which every model family configures."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jax_slowfast.errors import InputError
from jax_slowfast.models.architecture import Architecture, LayerSpec
from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.kernels.padded import Keys, attend, attention_weights
from jax_slowfast.models.mixture import Mixture, NormedMixture
from jax_slowfast.models.modules import ACTIVATIONS, Linear, Mlp, Norm, cast, gated, linears
from jax_slowfast.models.products import precision_for, project
from jax_slowfast.models.rope import Rotation
from jax_slowfast.models.sharding import axes_of
from jax_slowfast.models.tiles import Tile, for_tiles, indices_of, round_up

Carry = TypeVar("Carry")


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
        architecture = architecture.of_layer(spec)
        width, mlp_width, bias = architecture.width, architecture.mlp_width, architecture.qkv_bias
        kv_width = architecture.kv_heads * architecture.head_size
        head_norm = partial(Norm, architecture, architecture.head_size)
        linear = partial(Linear, rngs=rngs)
        self.architecture = architecture
        self.spec = spec
        self.hardware = hardware
        self.depth = 1
        """Above 1, this is a stack of layers, and each weight has a leading axis for them."""
        self.attention_norm = None if input_is_normed else Norm(architecture)
        self.query = linear(width, architecture.query_width, bias=bias)
        self.key = linear(width, kv_width, bias=bias)
        self.value = None if spec.keys_as_values else linear(width, kv_width, bias=bias)
        self.query_norm = head_norm() if architecture.qk_norm else None
        self.key_norm = head_norm() if architecture.qk_norm else None
        self.value_norm = head_norm(bare=True) if architecture.value_norm else None
        self.out = linear(architecture.query_width, width)
        self.out_norm = Norm(architecture) if architecture.attention_out_norm else None
        norms_itself = spec.routed and architecture.experts and architecture.experts.normed
        self.mlp_norm = None if norms_itself else Norm(architecture)
        if architecture.self_conditioning:
            self.causal_scalar = nnx.Param(jnp.ones(1))
            self.denoising_scalar = nnx.Param(jnp.ones(1))
        if spec.routed:
            self.mixture = (NormedMixture if norms_itself else Mixture)(
                architecture, rngs, hardware
            )
        else:
            self.activation = architecture.activation
            self.gate = linear(width, mlp_width)
            self.up = linear(width, mlp_width)
            self.down = linear(mlp_width, width)

    @property
    def kv_width(self) -> int:
        """Of its keys or its values. Devices that outnumber the key heads each get a copy."""
        return max(self.architecture.kv_heads, self.hardware.shards) * self.architecture.head_size

    def scan(self, visit: Callable[[Layer, ArrayLike, Carry], Carry], carry: Carry) -> Carry:
        """Passes `carry` through each layer of the stack, with its index there."""
        if self.depth == 1:
            return visit(self, 0, carry)

        def scan_layer(carry: Carry, entry: tuple[Layer, Int[Array, ""]]) -> tuple[Carry, None]:
            return visit(*entry, carry), None

        return jax.lax.scan(scan_layer, carry, (self, jnp.arange(self.depth)))[0]

    def normed(self, x: Float[Array, "*T D"]) -> Float[Array, "*T D"]:
        """The input to `queries`, `keys` and `values`."""
        return _through(self.attention_norm, x)

    def rotation(self, positions: Int[Array, "*T"]) -> Rotation:
        return Rotation.at(positions, self.spec, self.architecture.head_size)

    def queries(self, h: Float[Array, "*T D"], rotation: Rotation) -> Float[Array, "*T H*E"]:
        queries = rotation.scale(self._rotated(self.query(h), self.query_norm, rotation))
        sizes = self.architecture  # The kernels always scale the scores.
        return queries if sizes.scaled_scores else queries * sizes.head_size**0.5

    def keys(self, h: Float[Array, "*T D"], rotation: Rotation) -> Float[Array, "*T K*E"]:
        return self._copied(self._rotated(self.key(h), self.key_norm, rotation))

    def values(self, h: Float[Array, "*T D"]) -> Float[Array, "*T K*E"]:
        values = (self.value or self.key)(h)
        if self.value_norm is not None:
            values = self.value_norm(self._split(values)).reshape(values.shape)
        return self._copied(values)

    @jax.named_scope("mlp")
    def finish(
        self,
        x: Float[Array, "*T D"],
        attended: Float[Array, "*T H*E"],
        real: Bool[Array, "*T"] | None = None,
        denoising: Bool[Array, "*T"] | None = None,
    ) -> Float[Array, "*T D"]:
        """The layer's output, from its input and what attention gave."""
        x += _through(self.out_norm, self.out(attended))
        h = _through(self.mlp_norm, x)
        x += self.mixture(h, real) if self.spec.routed else gated(self, h)
        if not self.architecture.self_conditioning:
            return x
        denoising = jnp.zeros(x.shape[:-1], bool) if denoising is None else denoising
        return x * jnp.where(denoising, self.denoising_scalar[0], self.causal_scalar[0])[..., None]

    @jax.jit  # So that Python traces one layer and not all of them.
    def __call__(
        self,
        x: Float[Array, "B S D"],
        positions: Int[Array, "B S"],
        visible: Bool[Array, "B S"],
        wanted: Bool[Array, "B S"] | None = None,
        limits: Int[Array, "B S"] | None = None,
    ) -> Float[Array, "B S D"]:
        """The output for a padded batch. Tokens that are not `wanted` may come back unchanged."""
        h = self.normed(x)
        seen = self._seen(h, positions, visible)

        def outputs(tokens: Any) -> Float[Array, "B W D"]:
            queries = self._split(self.queries(h[tokens], self.rotation(positions[tokens])))
            ends = None if limits is None else limits[tokens]
            attended = attend(
                queries, positions[tokens], seen, self.spec.window, self.hardware, ends
            )
            return self.finish(x[tokens], attended.reshape(*queries.shape[:2], -1))

        (batch, length, _), size = x.shape, self.hardware.token_tiles[-1]
        if wanted is None or length <= size:
            return outputs(...)
        columns = jax.vmap(partial(indices_of, size=round_up(length, size)), out_axes=1)(wanted)

        def update(tile: Tile, y: Float[Array, "B S D"]) -> Float[Array, "B S D"]:
            tokens = jnp.arange(batch)[:, None], tile.read(columns).T
            return y.at[tokens].set(outputs(tokens), mode="drop")

        return for_tiles(wanted.sum(1).max(), [size], update, x)

    def attention_weights(
        self,
        x: Float[Array, "B S D"],
        positions: Int[Array, "B S"],
        visible: Bool[Array, "B S"],
        limits: Int[Array, "B S"] | None,
    ) -> Float[Array, "B H S S"]:
        h = self.normed(x)
        queries = self._split(self.queries(h, self.rotation(positions)))
        seen = self._seen(h, positions, visible)
        return attention_weights(queries, positions, seen, self.spec.window, limits)

    def _seen(
        self, h: Float[Array, "B S D"], positions: Int[Array, "B S"], visible: Bool[Array, "B S"]
    ) -> Keys:
        pair = self.keys(h, self.rotation(positions)), self.values(h)
        keys, values = (self._split(heads).swapaxes(1, 2) for heads in pair)
        return Keys(keys, values, positions, visible)

    def _split(self, x: Float[Array, "*T H*E"]) -> Float[Array, "*T H E"]:
        # Otherwise a TPU moves the reshape to the weight, which it then copies out of its stack.
        x = jax.lax.optimization_barrier(x) if self.depth > 1 else x
        return x.reshape(*x.shape[:-1], -1, self.architecture.head_size)

    def _rotated(
        self, x: Float[Array, "*T H*E"], norm: Norm | None, rotation: Rotation
    ) -> Float[Array, "*T H*E"]:
        dtype = jnp.float32 if self.architecture.rope_in_float32 else x.dtype
        return rotation.rotate(_through(norm, self._split(x)), dtype).reshape(x.shape)

    def _copied(self, x: Float[Array, "*T K*E"]) -> Float[Array, "*T kv_width"]:
        if (copies := self.kv_width // x.shape[-1]) == 1:
            return x
        return self._split(x).repeat(copies, -2).reshape(*x.shape[:-1], -1)


def _through(norm: Norm | None, x: Float[Array, "*T D"]) -> Float[Array, "*T D"]:
    return x if norm is None else norm(x)


class SelfConditioning(nnx.Module):
    """Adds to each noisy token's embedding what the last step predicted for its position."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        self.norm, self.out_norm = Norm(architecture), Norm(architecture, bare=True)
        self.mlp = Mlp(architecture, architecture.mlp_width, rngs)

    def __call__(
        self, x: Float[Array, "*T D"], signal: Float[Array, "*T D"]
    ) -> Float[Array, "*T D"]:
        return self.out_norm(x + self.mlp(self.norm(signal)))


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
        for index, layer in enumerate(layers):
            self._narrow(layer, rngs, f"layers.{index}.")
        alike = len({jax.tree.structure(layer) for layer in layers}) == 1
        if hardware.stacks_layers and alike and len(layers) > 1:
            layers = [jax.tree.map(lambda *weights: jnp.stack(weights), *layers)]
            layers[0].depth = len(architecture.layers)
        self.final_norm = Norm(architecture)
        self.transform = HeadTransform(architecture, rngs) if architecture.head_transform else None
        self.head = None if architecture.tied_head else Linear(width, vocab_size, rngs)
        conditioned = architecture.self_conditioning
        self.conditioning = SelfConditioning(architecture, rngs) if conditioned else None
        self._narrow(self, rngs)
        self.layers = nnx.List(layers)

    def _narrow(self, module: nnx.Module, rngs: nnx.Rngs, prefix: str = "") -> None:
        for path, linear in linears(module).items() if self.architecture.formats else ():
            if format := self.architecture.format_of(prefix + path):
                linear.narrow(format, rngs, self.hardware, axes_of(f"{path}.weight"))

    def embed(self, tokens: Int[Array, "*T"]) -> Float[Array, "*T D"]:
        # A token past the vocabulary gives NaN, and not the last embedding.
        x = jnp.take(self.embedding[...], tokens, axis=0, mode="fill")
        return _through(self.embedding_norm, self._scaled(x))

    def mean_embedding(self, probabilities: Float[Array, "W V"]) -> Float[Array, "W D"]:
        """The signal for self-conditioning."""
        table = self.embedding[...]
        mean = jnp.matmul(
            probabilities.astype(table.dtype), table, precision=precision_for(table.dtype)
        )
        return self._scaled(mean)

    def _scaled(self, x: Float[Array, "*T D"]) -> Float[Array, "*T D"]:
        return x * self.architecture.width**0.5 if self.architecture.scaled_embedding else x

    def features(
        self,
        tokens: Int[Array, "B W"],
        positions: Int[Array, "B W"],
        visible: Bool[Array, "B W"],
        wanted: Bool[Array, "B W"] | None = None,
        *,
        limits: Int[Array, "B W"] | None = None,
        remat: bool = False,
    ) -> Float[Array, "B W D"]:
        """The last layer's output for the wanted tokens. It can be differentiated if all are.

        A token attends to the visible ones at positions below its limit, which by default is
        that of the architecture's mask.
        """
        limits = self.limits(positions) if limits is None else limits
        run = jax.checkpoint(Layer.__call__) if remat else Layer.__call__

        def visit(layer: Layer, _: ArrayLike, x: Float[Array, "B W D"]) -> Float[Array, "B W D"]:
            return run(
                layer, x, positions, visible, wanted if self.is_last(layer) else None, limits
            )

        x = self.embed(tokens)
        for layer in self.layers:
            x = layer.scan(visit, x)
        return x

    def limits(self, positions: Int[Array, "B W"]) -> Int[Array, "B W"] | None:
        """Those of the architecture's own mask, or None if it is bidirectional."""
        block = self.architecture.causal_block
        return round_up(positions + 1, block) if block else None

    def is_last(self, layer: Layer) -> bool:
        """Whether no later layer reads its output. A stack's layers all run alike, so never."""
        return layer is self.layers[-1] and layer.depth == 1

    def logits(self, features: Float[Array, "*T D"]) -> Float[Array, "*T V"]:
        x = self.final_norm(features)
        head = self.head or partial(project, weight=self.embedding[...])
        if cap := self.architecture.logit_cap:
            return cap * jnp.tanh(head(x).astype(jnp.float32) / cap)
        if self.transform is None:
            return head(x)
        x = ACTIVATIONS[self.architecture.activation](self.transform.dense(x))
        logits = head(self.transform.norm(x))
        return logits + jnp.broadcast_to(self.transform.bias[...], logits.shape)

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
    # Under a trace, each draw from an nnx.Rngs takes longer than the last: seconds in all.
    one_key: Any = SimpleNamespace(params=lambda: jax.random.key(0))
    model = jax.eval_shape(lambda: Transformer(architecture, one_key, hardware))
    return cast(model, dtype, lambda array, dtype: jax.ShapeDtypeStruct(array.shape, dtype))


def check_conventions(model: object, *, is_causal: bool, is_shifted: bool) -> None:
    """Refuses to run a network as a plainer kind than it is. A user's own model cannot tell."""
    if not isinstance(model, Transformer):
        return
    advice = "give its own conventions, model.conventions"
    if model.architecture.causal_block and not is_causal:
        raise InputError(f"this network is causal, and the conventions are not: {advice}")
    if model.architecture.shifted and not is_shifted:
        raise InputError(f"this network's logits are shifted, and the conventions' not: {advice}")
