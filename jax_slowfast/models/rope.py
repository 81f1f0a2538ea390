"""Rotary position embeddings (RoPE), and the ways of scaling them for a longer context."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jax_slowfast.models.architecture import LayerSpec, Proportional, RopeScaling, Yarn


class Rotation(NamedTuple):
    """What a token's position does to each of its heads. R counts the channels that rotate."""

    sines: Float[Array, "*T R"]
    """The cosines and then the sines."""
    query_scale: Float[Array, "*T"] | None = None

    @classmethod
    def at(cls, positions: Int[Array, "*T"], spec: LayerSpec, head_size: int) -> Rotation:
        frequencies = _frequencies(spec, spec.rotary_size or head_size)
        angles = positions.astype(jnp.float32)[..., None] * frequencies[(None,) * positions.ndim]
        sines = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
        if isinstance(yarn := spec.rope_scaling, Yarn) and yarn.query_beta:
            contexts = (positions // yarn.original_context).astype(jnp.float32)
            return cls(sines, 1 + yarn.query_beta * jnp.log1p(contexts))
        return cls(sines)

    def rotate(self, x: Float[Array, "*T H E"], dtype: DTypeLike) -> Float[Array, "*T H E"]:
        """Rotates channels j and j + R/2, working in `dtype`."""
        cos, sin = jnp.split(self.sines[..., None, :].astype(dtype), 2, axis=-1)
        half = cos.shape[-1]
        u, v, rest = jnp.split(x.astype(dtype), [half, 2 * half], axis=-1)
        return jnp.concatenate([u * cos - v * sin, v * cos + u * sin, rest], -1).astype(x.dtype)

    def scale(self, queries: Float[Array, "*T H*E"]) -> Float[Array, "*T H*E"]:
        if self.query_scale is None:
            return queries
        return queries * self.query_scale[..., None].astype(queries.dtype)


def _frequencies(spec: LayerSpec, size: int) -> Float[np.ndarray, " R/2"]:
    """theta^(-2j/R), with the slow ones slowed further."""
    frequencies = 1 / spec.rope_theta ** (np.arange(0, size, 2, dtype=np.float32) / size)
    match spec.rope_scaling:
        case RopeScaling(factor, context, low, high):
            rotations = frequencies * context / (2 * np.pi)
            frequencies *= np.interp(rotations, (low, high), (1 / factor, 1))
        case Yarn(factor, context, beta_fast, beta_slow):
            fast, slow = (
                size * math.log(context / (2 * math.pi * beta), spec.rope_theta) / 2
                for beta in (beta_fast, beta_slow)
            )
            ramp = max(math.floor(fast), 0), min(math.ceil(slow), size - 1)
            frequencies *= np.interp(np.arange(size // 2), np.add(ramp, (0, 1e-9)), (1, 1 / factor))
        case Proportional(share):
            frequencies[int(share * size / 2) :] = 0
    return frequencies
