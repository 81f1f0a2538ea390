"""The dense layer, the norm and the gated MLP, which the transformer is made of."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.narrow.formats import PARTS, Format
from jax_slowfast.models.narrow.matrix import Matrix
from jax_slowfast.models.narrow.products import Axes, fitted_axes, multiply
from jax_slowfast.models.products import project

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


class Exact(nnx.Param):
    """A part of a narrow matrix, which has its own dtype in a model of any."""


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
        experts: int | None = None,
    ) -> None:
        rows = (outputs,) if experts is None else (experts, outputs)
        self.weight = nnx.Param(jax.random.normal(rngs.params(), (*rows, inputs)) / inputs**0.5)
        self.bias = nnx.Param(jnp.zeros(rows)) if bias else None
        self.format: Format | None = None

    def narrow(self, format: Format, rngs: nnx.Rngs, hardware: Hardware, axes: Axes = ()) -> None:
        """Puts a random narrow matrix in the weight's place, to lie on the mesh as `axes` say."""
        shape = self.weight.shape
        self.format = format = format.fitted(shape[-1])
        matrix = Matrix.random(rngs.params(), shape, format)
        for part in format.parts(shape):
            setattr(self, part, Exact(getattr(matrix, part)))
        self.axes = fitted_axes(axes, matrix, hardware.shards)
        # Each expert lies whole on one device.
        self.hardware = replace(hardware, mesh=None) if len(shape) > 2 else hardware

    @property
    def matrix(self) -> Matrix:
        parts = {part: getattr(self, part).get_value() for part in PARTS if hasattr(self, part)}
        return Matrix(**parts, format=self.format)

    def __call__(self, x: Float[Array, "*T I"]) -> Float[Array, "*T O"]:
        if self.format is None:
            y = project(x, self.weight[...])
        else:
            y = multiply(self.hardware, self.axes[-2:], self.matrix, x)
        return y if self.bias is None else y + _for_each_token(self.bias, y)


def is_narrow(node: Any) -> bool:
    return isinstance(node, Linear) and node.format is not None


def linears(module: nnx.Module) -> dict[str, Linear]:
    """By their paths, such as `layers.0.query`."""
    nodes = nnx.iter_graph(module)
    return {".".join(map(str, path)): node for path, node in nodes if isinstance(node, Linear)}


def cast(tree: Any, dtype: DTypeLike, convert: Callable[[Any, DTypeLike], Any]) -> Any:
    """Converts a model's arrays to its dtype, but for those that keep their own."""

    def visit(path: Any, leaf: Any) -> Any:
        keeps = isinstance(leaf, Exact) or "router_bias" in jax.tree_util.keystr(path)
        return leaf if keeps else convert(leaf, dtype)

    return jax.tree.map_with_path(visit, tree, is_leaf=lambda node: isinstance(node, Exact))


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
        linear = partial(Linear, rngs=rngs, experts=experts)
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
