"""Rounds float weights to int8 or int4 as they are read."""

from __future__ import annotations

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt8

from jax_slowfast.checkpoint.tensors import Tensors, narrow_shapes, part_name, whole_and_part
from jax_slowfast.models.narrow.formats import Format

Parts = dict[str, np.ndarray]

CHUNK = 2**16
"""So many weights are rounded at a time, which a core's cache holds."""
TINY = np.finfo(np.float32).tiny
STEPS = np.arange(0x7F, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)
"""The value of each group scale, by its byte."""
WIDEST_STEP = STEPS[-2]
"""That of a row's widest group, which leaves a larger one to try."""


def quantize(weight: Float[np.ndarray, "*X O I"], format: Format) -> Parts:
    rows, size = weight.reshape(-1, weight.shape[-1]), max(1, CHUNK // weight.shape[-1])
    rounding = partial(_int4, group=format.group) if format.group else _int8
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        chunks = [*pool.map(rounding, np.split(rows, range(size, len(rows), size)))]
    return {
        name: np.concatenate([chunk[name] for chunk in chunks]).reshape(part.shape)
        for name, part in format.parts(weight.shape).items()
    }


def _int8(weight: Float[np.ndarray, "O I"]) -> Parts:
    """The scales are bfloat16 numbers, as in the checkpoints that earlier releases converted."""
    weight = weight.astype(np.float32)
    scale = np.maximum(abs(weight).max(1) / 127, TINY).astype(jnp.bfloat16)
    weight /= scale.astype(np.float32)[:, None]
    return {"weight": weight.round().clip(-127, 127).astype(np.int8), "scale": scale}


def _int4(weight: Float[np.ndarray, "O I"], group: int) -> Parts:
    """Each group has a scale of 8 bits and a zero point, so that a weight takes 4.5 bits in all.

    Of three scales around the one that spans the group, that with the least squared error wins.
    """
    # With a group along the first axis, NumPy's sums over it are vectorised.
    groups = np.moveaxis(weight.reshape(len(weight), -1, group), 2, 0).astype(np.float32, order="C")
    low, high = np.minimum(groups.min(0), 0), np.maximum(groups.max(0), 0)
    scale = np.maximum((high - low).max(1, keepdims=True) / (15 * WIDEST_STEP), TINY)
    groups /= scale
    spanning = ((high - low) / (15 * scale)).astype(jnp.float8_e4m3fn).view(np.uint8)

    def rounded(step: UInt8[np.ndarray, "O G"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The codes, the zero points and the errors."""
        size = STEPS[step]
        zero = (-(high + low) / (2 * scale * size) - 0.5).round().clip(-8, 7)
        exact = groups / size + zero
        codes = exact.round().clip(-8, 7)
        exact -= codes
        return codes, zero, np.einsum("gon,gon->on", exact, exact) * size**2

    tried = [(spanning.astype(int) + offset).clip(1, len(STEPS) - 1) for offset in (-1, 0, 1)]
    step = np.choose(np.argmin([rounded(step)[2] for step in tried], 0), tried).astype(np.uint8)
    codes, zero, _ = rounded(step)
    halves = (codes + 8).astype(np.uint8)
    packed = np.moveaxis(halves[::2] | halves[1::2] << 4, 0, 2)
    return {"weight": packed, "scale": scale, "group_scale": step, "zero_point": zero.astype("i1")}


class RoundedTensors:
    """Float tensors as a converted checkpoint would hold them, with some in these `formats`."""

    def __init__(self, source: Tensors, formats: Mapping[str, Format]) -> None:
        self._source, self._formats = source, formats
        self._unread: Parts = {}
        self.shapes = narrow_shapes(source.shapes, formats)

    def read(self, name: str) -> np.ndarray:
        whole, part = whole_and_part(name, self._formats)
        if whole not in self._formats:
            return self._source.read(name)
        if name in self._unread:
            return self._unread.pop(name)
        parts = quantize(self._source.read(whole), self._formats[whole])
        self._unread |= {part_name(whole, k): v for k, v in parts.items() if k != "weight"}
        return self._unread.pop(name, parts[part])

    def fingerprint(self) -> str:
        return self._source.fingerprint()
