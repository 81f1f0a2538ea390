"""Rounds float weights to int8 or int4 as they are read.

The scales are bfloat16 numbers, so that a model has the same weights in either dtype.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jax_slowfast.checkpoint.tensors import Tensors, narrow_shapes, part_name, whole_and_part
from jax_slowfast.models.narrow.formats import Format

Parts = dict[str, np.ndarray]

CHUNK = 2**16
"""So many weights are rounded at a time, which a core's cache holds."""
TINY = np.finfo(np.float32).tiny
REACHES = (8, 7, 7.5, 8.5)
"""How many steps from zero int4 tries to put a group's largest weight."""


def quantize(weight: Float[np.ndarray, "*X O I"], format: Format) -> Parts:
    rows, size = weight.reshape(-1, weight.shape[-1]), max(1, CHUNK // weight.shape[-1])
    rounding = partial(_int4, group=format.group) if format.bits == 4 else _int8
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        chunks = [*pool.map(rounding, np.split(rows, range(size, len(rows), size)))]
    return {
        name: np.concatenate([chunk[name] for chunk in chunks]).reshape(part.shape)
        for name, part in format.parts(weight.shape).items()
    }


def _int8(weight: Float[np.ndarray, "O I"]) -> Parts:
    weight = weight.astype(np.float32)
    scale = np.maximum(abs(weight).max(1) / 127, TINY).astype(jnp.bfloat16)
    weight /= scale.astype(np.float32)[:, None]
    return {"weight": weight.round().clip(-127, 127).astype(np.int8), "scale": scale}


def _int4(weight: Float[np.ndarray, "O I"], group: int) -> Parts:
    """Of a few scales, each group takes the one with the least squared error.

    A scale has a sign, so that the largest weight falls on the side that reaches -8.
    """
    # With a group in each column, NumPy's sums over it are vectorised.
    groups = weight.reshape(-1, group).T.astype(np.float32, order="C")
    low, high = groups.min(0), groups.max(0)
    largest = np.where(high > -low, high, low)
    largest[abs(largest) < 16 * TINY] = 16 * TINY
    groups /= largest

    fits, steps = [], []
    for reach in REACHES:
        codes = (groups * -reach).round().clip(-8, 7)
        overlap = np.einsum("gn,gn->n", groups, codes)
        steps.append(overlap / np.maximum(np.einsum("gn,gn->n", codes, codes), 1))
        fits.append(overlap * steps[-1])
    step = np.choose(np.argmax(fits, 0), steps)
    scale = (np.where(step == 0, 1, step) * largest).astype(jnp.bfloat16)

    codes = (groups * (largest / scale.astype(np.float32))).round().clip(-8, 7)
    halves = (codes + 8).astype(np.uint8)
    return {"weight": (halves[::2] | halves[1::2] << 4).T, "group_scale": scale}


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
