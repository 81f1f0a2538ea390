"""The dense layer, the norm and the gated MLP, which the transformer is made of."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.products import project

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


class Linear(nnx.Module):
    """A dense layer whose weight is [out, in] as published, so that loading transposes nothing.

    With `experts`, it holds that many layers along a leading axis, and is not called.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        rngs: nnx.Rngs,
        *,
        bias: bool = False,
        int8: bool = False,
        experts: int | None = None,
    ) -> None:
        rows = (outputs,) if experts is None else (experts, outputs)
        weight = jax.random.normal(rngs.params(), (*rows, inputs))
        self.weight = nnx.Param((weight * 32).astype(jnp.int8) if int8 else weight / inputs**0.5)
        self.scale = nnx.Param(jnp.full(rows, inputs**-0.5 / 32)) if int8 else None
        self.bias = nnx.Param(jnp.zeros(rows)) if bias else None

    def __call__(self, x: Float[Array, "*T I"]) -> Float[Array, "*T O"]:
        y = project(x, self.weight[...])
        y = y if self.scale is None else y * _for_each_token(self.scale, y)
        return y if self.bias is None else y + _for_each_token(self.bias, y)


class Norm(nnx.Module):
    """RMS or layer norm in float32, cast back before the weight, as the original models do."""

    def __init__(
        self, architecture: Architecture, size: int | None = None, *, bare: bool = False
    ) -> None:
        self.weight = None if bare else nnx.Param(jnp.ones(size or architecture.width))
        self.eps = architecture.norm_eps
        self.centred = architecture.norm == "layer"

    def __call__(self, x: Float[Array, "*T D"]) -> Float[Array, "*T D"]:
        y = x.astype(jnp.float32)
        if self.centred:
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.eps)
        y = y.astype(x.dtype)
        return y if self.weight is None else y * _for_each_token(self.weight, y)


class Mlp(nnx.Module):
    def __init__(
        self, architecture: Architecture, units: int, rngs: nnx.Rngs, experts: int | None = None
    ) -> None:
        linear = partial(Linear, rngs=rngs, int8=architecture.int8, experts=experts)
        self.activation = architecture.activation
        self.gate = linear(architecture.width, units)
        self.up = linear(architecture.width, units)
        self.down = linear(units, architecture.width)

    def __call__(self, h: Float[Array, "*T D"]) -> Float[Array, "*T D"]:
        return gated(self, h)


def gated(
    mlp: Any, h: Float[Array, "*T D"], product: Callable[[Linear, Array], Array] = operator.call
) -> Float[Array, "*T D"]:
    """down(activation(gate(h)) · up(h)). A kernel for experts brings its own `product`."""
    units = ACTIVATIONS[mlp.activation](product(mlp.gate, h)) * product(mlp.up, h)
    return product(mlp.down, units)


def _for_each_token(vector: nnx.Param, like: Float[Array, "*T D"]) -> Float[Array, "*T D"]:
    return jnp.broadcast_to(vector[...], like.shape)
