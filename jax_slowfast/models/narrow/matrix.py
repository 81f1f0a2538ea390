"""The one representation of a weight, which the products and the kernels take."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int8, PRNGKeyArray, Real, UInt8

from jax_slowfast.models.narrow.formats import E4M3, Format


@struct.dataclass
class Matrix:
    """It has O rows and I columns, in G groups. With no format, it is its `weight`."""

    weight: Real[Array, "*X O _"]
    scale: Float[Array, "*X O"] | None = None
    group_scale: Real[Array, "*X O G"] | None = None
    zero_point: Int8[Array, "*X O G"] | None = None
    format: Format | None = struct.field(pytree_node=False, default=None)

    @classmethod
    @partial(jax.jit, static_argnums=(0, 2, 3))  # So that a model's like matrices are traced once.
    def random(cls, key: PRNGKeyArray, shape: tuple[int, ...], format: Format) -> Matrix:
        """Every code occurs, the scales differ, and outputs are about as large as inputs."""
        parts = format.parts(shape)
        keys = dict(zip(parts, jax.random.split(key, len(parts)), strict=True))
        size = {"int8": 74, E4M3: 100, "int4": 5, "e2m1": 3}[format.codes] * shape[-1] ** 0.5

        def draw(name: str) -> Array:
            key, (shape, dtype) = keys[name], parts[name]
            if name == "weight":
                codes = jax.random.bits(key, shape, jnp.uint8)
                is_nan = (codes & 0x7F == 0x7F) & (format.codes == E4M3)
                return jnp.where(is_nan, 0, codes).view(dtype)
            if name == "zero_point":
                return jax.random.randint(key, shape, -3, 4, dtype)
            factors = jax.random.uniform(key, shape, minval=0.5, maxval=1.5)
            if name == "scale":
                return factors * (size if format.scale == "over" else 1 / size)
            if format.group_type == E4M3:
                return factors.astype(jnp.float8_e4m3fn).view(dtype)
            return (factors if format.scale else factors / size).astype(dtype)

        return cls(**{name: draw(name) for name in parts}, format=format)

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, stored = self.weight.shape
        return *rows, stored * 8 // self.format.bits if self.format else stored

    def widened(self, dtype: DTypeLike) -> Float[Array, "*X O I"]:
        """The whole of W, with the publishers' own order of operations."""
        if self.format is None:
            return self.weight.astype(dtype)
        values, factors = self._in_groups(jnp.float32)
        if self.scale is not None:
            factors = self._by_scale(factors, self.scale[..., None, None])
        return (values * factors).reshape(self.shape).astype(dtype)

    def unscaled(self, dtype: DTypeLike) -> Float[Array, "*X O I"]:
        """W without the rows' scales, which a product leaves to `scaled`."""
        if self.format is None or self.group_scale is None:
            return self._values(dtype)
        values, factors = self._in_groups(jnp.float32)
        return (values * factors).astype(dtype).reshape(self.shape)

    def scaled(self, y: Float[Array, "*T O"]) -> Float[Array, "*T O"]:
        if self.scale is None:
            return y
        return self._by_scale(y.astype(jnp.float32), self.scale).astype(y.dtype)

    def _by_scale(self, numbers: Any, scale: Array) -> Array:
        numbers, scale = jnp.broadcast_arrays(numbers, scale)
        return numbers / scale if self.format and self.format.scale == "over" else numbers * scale

    def _in_groups(self, dtype: DTypeLike) -> tuple[Float[Array, "*X O G _"], Any]:
        """The values less their zero points, and the groups' scales."""
        if self.group_scale is None:
            return self._values(dtype)[..., None, :], 1.0
        values, scales = self._values(dtype).reshape(*self.group_scale.shape, -1), self.group_scale
        if self.zero_point is not None:
            values -= self.zero_point.astype(dtype)[..., None]
        return values, (_e4m3(scales) if scales.dtype == jnp.uint8 else scales).astype(dtype)[
            ..., None
        ]

    def _values(self, dtype: DTypeLike) -> Float[Array, "*X O I"]:
        if self.format is None or self.format.codes == "int8":
            return self.weight.astype(dtype)
        if self.format.codes == E4M3:
            return _e4m3(self.weight).astype(dtype)
        halves = jnp.stack([self.weight & 15, self.weight >> 4], -1).reshape(self.shape)
        return halves.astype(dtype) - 8 if self.format.codes == "int4" else _e2m1(halves, dtype)


def _e4m3(codes: UInt8[Array, "*N"]) -> Float[Array, "*N"]:
    return jax.lax.bitcast_convert_type(codes, jnp.float8_e4m3fn)


def _e2m1(codes: UInt8[Array, "*N"], dtype: DTypeLike) -> Float[Array, "*N"]:
    """A sign, and an index into 0, 0.5, 1, 1.5, 2, 3, 4, 6."""
    index = (codes & 7).astype(dtype)
    size = jnp.maximum(jnp.maximum(index / 2, index - 2), 2 * index - 8)
    return jnp.where(codes < 8, size, -size)
