"""int8 weights: each row of a layer's matrices is whole numbers times one scale."""

from __future__ import annotations

from collections.abc import Collection

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int8

from jax_slowfast.checkpoint.tensors import SCALE, Shape, Tensors


def quantize(
    weight: Float[np.ndarray, "*X O I"],
) -> tuple[Int8[np.ndarray, "*X O I"], Float[np.ndarray, "*X O"]]:
    """The scales are bfloat16 numbers, so that a model has the same weights in either dtype."""
    if weight.ndim > 2:  # An expert at a time, so that the stack is never held in float32.
        numbers, scales = zip(*map(quantize, weight), strict=True)
        return np.stack(numbers), np.stack(scales)
    weight = weight.astype(np.float32)
    largest = np.maximum(weight.max(1), -weight.min(1))
    scale = np.maximum(largest / 127, np.finfo(np.float32).tiny).astype(jnp.bfloat16)
    weight /= scale.astype(np.float32)[:, None]
    return weight.round(out=weight).clip(-127, 127, out=weight).astype(np.int8), scale


class QuantizedTensors:
    """Float tensors as an int8 checkpoint holds them: those with a scale in `names` are rounded."""

    def __init__(self, source: Tensors, names: Collection[str]) -> None:
        self._source = source
        self._scales: dict[str, np.ndarray] = {}
        self.shapes: dict[str, Shape] = dict(source.shapes)
        for name, shape in source.shapes.items():
            if name + SCALE in names:
                self.shapes[name + SCALE] = shape[:-1]

    def read(self, name: str) -> np.ndarray:
        if name + SCALE in self.shapes:
            weight, self._scales[name + SCALE] = quantize(self._source.read(name))
            return weight
        if name in self._source.shapes:
            return self._source.read(name)
        if name not in self._scales:
            self.read(name.removesuffix(SCALE))
        return self._scales[name]

    def fingerprint(self) -> str:
        return self._source.fingerprint()
