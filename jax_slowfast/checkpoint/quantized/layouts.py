"""The tensors in which compressed-tensors and ModelOpt store a matrix, and how they become ours."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jax_slowfast.checkpoint.published import FLOATS, FP8, PublishedTensors
from jax_slowfast.checkpoint.source import Source
from jax_slowfast.checkpoint.tensors import Shape, narrow_shapes, whole_and_part
from jax_slowfast.errors import InputError
from jax_slowfast.models.families.base import Family
from jax_slowfast.models.narrow.formats import E4M3, Format

SCALE = "_scale"
"""A matrix is quantized if and only if there is a tensor of its name with this after it."""
SCALE_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float32", FP8: E4M3}


class Stored(NamedTuple):
    shape: Shape
    dtypes: tuple[str, ...]


@dataclass(frozen=True)
class Layout:
    """Its tensors are named as the float one would be, with a suffix."""

    format: Format
    block: tuple[int | None, int | None]
    """How many rows and columns share a stored scale. None means all."""
    codes: str = ""
    """The suffix of the codes."""
    second_scale: str | None = None
    """That of NVFP4's number for the whole matrix."""

    def fitted(self, columns: int) -> Format:
        """A short last block makes smaller groups. Zero points need a group, if only one a row."""
        format = replace(self.format, group=columns) if self.format.scale is None else self.format
        return replace(format, group=self.block[1] or format.group).fitted(columns)

    def tensors(self, shape: Shape) -> dict[str, Stored]:
        """By their suffixes. Any axis before the rows counts experts."""
        *stack, rows, columns = shape
        sizes = zip((rows, columns), self.block, strict=True)
        scales = [-(-size // (block or size)) for size, block in sizes]
        found = {SCALE: Stored(tuple(scales) if any(self.block) else (), self._scale_types)}
        if self._in_words:
            in_a_word = 32 // self.format.bits
            found[self.codes] = Stored((rows, -(-columns // in_a_word)), ("I32",))
            if self.format.zero_points:
                found["_zero_point"] = Stored((-(-rows // in_a_word), scales[1]), ("I32",))
        elif self.second_scale:
            found[self.codes] = Stored((rows, columns // 2), ("U8",))
            found[self.second_scale] = Stored((), FLOATS)
        else:
            found[self.codes] = Stored((rows, columns), (FP8,))
        return {k: stored._replace(shape=(*stack, *stored.shape)) for k, stored in found.items()}

    def unpack(self, part: str, shape: Shape, read: Callable[[str], np.ndarray]) -> np.ndarray:
        """One of the arrays of `Format.parts`, from the tensors that `read` gives by suffix."""
        *stack, rows, columns = shape
        format = self.fitted(columns)
        target, dtype = format.parts(shape)[part]
        if part == "weight":
            codes = read(self.codes).view(np.uint8)[..., : target[-1]]
            return (codes ^ 0x80).view(np.int8) if format.codes == "int8" else codes
        if part == "scale":
            scale = read(self.second_scale or SCALE).reshape(*stack, -1)
            return np.broadcast_to(scale, target).astype(dtype)
        if part == "zero_point":  # They are packed down the rows.
            shifts = np.arange(0, 32, format.bits)[:, None]
            fields = read("_zero_point")[..., None, :] >> shifts & 2**format.bits - 1
            points = fields.reshape(*stack, -1, fields.shape[-1])[..., :rows, :]
            return (points - 2 ** (format.bits - 1)).astype(dtype)
        assert format.group
        height, width = self.block[0] or rows, (self.block[1] or columns) // format.group
        scales = read(SCALE).astype(dtype, copy=False)
        if (height, width) == (1, 1):
            return scales
        return scales.repeat(height, -2).repeat(width, -1)[..., :rows, : target[-1]]

    @property
    def _in_words(self) -> bool:
        return self.format.codes in ("int4", "int8")

    @property
    def _scale_types(self) -> tuple[str, ...]:
        """Group scales keep their type in memory, so no other may be stored."""
        if not (self.format.scale is None or self.second_scale):
            return FLOATS
        return tuple(name for name, kind in SCALE_TYPES.items() if kind == self.format.group_type)


class UnpackedTensors:
    """A published checkpoint's tensors, with the matrices that have `layouts` as their parts."""

    def __init__(
        self,
        source: Source,
        shapes: Mapping[str, Shape],
        family: Family,
        layouts: Mapping[str, Layout],
    ) -> None:
        self._wholes, self._layouts = shapes, layouts
        self.shapes = narrow_shapes(shapes, formats_of(layouts, shapes))
        self._stored = stored = {
            name + suffix: tensor
            for name, layout in layouts.items()
            for suffix, tensor in layout.tensors(shapes[name]).items()
        }
        needed = {name: shape for name, shape in shapes.items() if name not in layouts}
        needed |= {name: tensor.shape for name, tensor in stored.items()}
        dtypes = {name: tensor.dtypes for name, tensor in stored.items()}
        self._source = PublishedTensors(source, needed, family, dtypes)

    def read(self, name: str) -> np.ndarray:
        whole, part = whole_and_part(name, self._layouts)
        if whole not in self._layouts:
            return self._source.read(name)
        return self._layouts[whole].unpack(part, self._wholes[whole], partial(self._read, whole))

    def fingerprint(self) -> str:
        return self._source.fingerprint()

    def _read(self, name: str, suffix: str) -> np.ndarray:
        tensor = self._source.read(name + suffix)
        # The kernels would take it for 480.
        if FP8 in self._stored[name + suffix].dtypes and (tensor & 0x7F).max() == 0x7F:
            raise InputError(f"the tensor {name + suffix} holds NaN")
        return tensor


def formats_of(layouts: Mapping[str, Layout], shapes: Mapping[str, Shape]) -> dict[str, Format]:
    return {name: layout.fitted(shapes[name][-1]) for name, layout in layouts.items()}
