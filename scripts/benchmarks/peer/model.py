"""LLaDA and Dream in PyTorch, on the very buffers of a loaded model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:
    from jaxtyping import Float, Int

    from jax_slowfast.models.architecture import Architecture
    from jax_slowfast.models.modules import Linear
    from jax_slowfast.models.transformer import Layer, Transformer

    Rotation = tuple[Float[Tensor, "W E"], Float[Tensor, "W E"]]


def shared(parameter: Any) -> Tensor:
    return torch.from_dlpack(parameter[...])


class Dense:
    def __init__(self, linear: Linear) -> None:
        self.weight = shared(linear.weight)
        self.bias = None if linear.bias is None else shared(linear.bias)

    def __call__(self, x: Float[Tensor, "W I"]) -> Float[Tensor, "W O"]:
        return functional.linear(x, self.weight, self.bias)


class Block:
    def __init__(self, layer: Layer, sizes: Architecture) -> None:
        assert layer.attention_norm and layer.mlp_norm and layer.value
        self.sizes = sizes
        self.attention_norm = shared(layer.attention_norm.weight)
        self.mlp_norm = shared(layer.mlp_norm.weight)
        self.query, self.key, self.value = map(Dense, (layer.query, layer.key, layer.value))
        self.out, self.gate = Dense(layer.out), Dense(layer.gate)
        self.up, self.down = Dense(layer.up), Dense(layer.down)

    def normed(self, x: Float[Tensor, "W D"]) -> Float[Tensor, "W D"]:
        return rms_norm(x, self.attention_norm, self.sizes)

    def heads(
        self, dense: Dense, h: Float[Tensor, "W D"], rotation: Rotation | None = None
    ) -> Float[Tensor, "H W E"]:
        x = dense(h).view(len(h), -1, self.sizes.head_size).transpose(0, 1)
        if rotation is None:
            return x
        cos, sin = rotation
        wide = x.to(cos.dtype)
        return (wide * cos).addcmul_(wide.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)

    def delta(
        self,
        x: Float[Tensor, "W D"],
        queries: Float[Tensor, "H W E"],
        keys: Float[Tensor, "K S E"],
        values: Float[Tensor, "K S E"],
    ) -> Float[Tensor, "W D"]:
        """What attention and the MLP add to the rows."""
        mixed = functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], enable_gqa=len(keys) < len(queries)
        )
        attended = self.out(mixed[0].transpose(0, 1).reshape(x.shape))
        h = rms_norm(x + attended, self.mlp_norm, self.sizes)
        return attended.add_(self.down(functional.silu(self.gate(h), True).mul_(self.up(h))))


class Model:
    def __init__(self, model: Transformer, length: int) -> None:
        self.sizes = sizes = model.architecture
        other_heads = (
            sizes.qk_norm or sizes.query_width != sizes.width or sizes.layers[0].rope_scaling
        )
        if sizes.norm != "rms" or sizes.formats or other_heads:
            raise ValueError("the peer runs LLaDA and Dream, without quantization")
        self.embedding = shared(model.embedding)
        self.blocks = [Block(layer, sizes) for layer in model.layers]
        self.final_norm = shared(model.final_norm.weight)
        self.head = self.embedding if model.head is None else shared(model.head.weight)

        exponents = torch.arange(0, sizes.head_size, 2) / sizes.head_size
        angles = torch.outer(torch.arange(length), 1 / sizes.layers[0].rope_theta ** exponents)
        dtype = torch.float32 if sizes.rope_in_float32 else self.embedding.dtype
        self.cos = angles.cos().repeat(1, 2).to(self.embedding.device, dtype)
        self.sin = torch.cat([-angles.sin(), angles.sin()], 1).to(self.embedding.device, dtype)

    def rotation(self, positions: Int[Tensor, " W"]) -> Rotation:
        return self.cos[positions], self.sin[positions]

    def logits(self, x: Float[Tensor, "W D"]) -> Float[Tensor, "W V"]:
        return functional.linear(rms_norm(x, self.final_norm, self.sizes), self.head).float()


def rms_norm(
    x: Float[Tensor, "W D"], weight: Float[Tensor, " D"], sizes: Architecture
) -> Float[Tensor, "W D"]:
    return functional.rms_norm(x, [sizes.width], weight, sizes.norm_eps)
