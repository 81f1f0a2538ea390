"""The KV cache of a causal layer with a window, which keeps only its latest keys.

Key i lies at i modulo the ring's size. A pass reads the ring as two ranges, and its own tokens'
keys where it packed them. Only then does it write, since a long prompt goes round many times.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.models.transformer import Layer


class Range(NamedTuple):
    """For each sequence, where a run of its keys lies, and the index of the first."""

    starts: Int[Array, " N"]
    lengths: Int[Array, " N"]
    first: Int[Array, " N"]


def slot_size(layer: Layer, recipe: Recipe, length: int) -> int:
    """As many keys as a step sees. Those past the window let a prompt share a prefix."""
    if layer.spec.window is None or recipe.decoder.causality is None:
        return length
    return min(length, layer.spec.window + recipe.block_length)


def held(counts: Int[Array, " N"], size: int) -> list[Range]:
    """The last keys of those written so far: the earlier lap's, and the present one's."""
    starts, lap = jnp.arange(len(counts)) * size, counts % size
    earlier = jnp.where(counts < size, 0, size - lap)
    return [Range(starts + lap, earlier, counts - size), Range(starts, lap, counts - lap)]
