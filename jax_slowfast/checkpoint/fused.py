"""Experts as DiffusionGemma publishes them in floats: whole stacks, with two matrices in one."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jax_slowfast.checkpoint.tensors import Shape, is_stack, unstacked
from jax_slowfast.models.families.base import Family


class Part(NamedTuple):
    """Where one of our stacks lies in a fused tensor."""

    tensor: str
    rows: range
    """Of each expert."""
    shape: Shape
    """Of the fused tensor."""


def fused_parts(shapes: Mapping[str, Shape], family: Family) -> dict[str, Part]:
    """By the names of the stacks that this family fuses."""
    parts = {}
    for name in filter(is_stack, shapes):
        experts, matrix = name.removesuffix(".weight").split(".*.")
        for fused, matrices in family.fused_experts.items():
            if matrix in matrices:
                count, rows, columns = shapes[name]
                first, shape = rows * matrices.index(matrix), (count, rows * len(matrices), columns)
                parts[name] = Part(f"{experts}.{fused}", range(first, first + rows), shape)
    return parts


def as_published(
    names: Collection[str], read: Callable[[str], np.ndarray], parts: Mapping[str, Part]
) -> Iterator[tuple[str, np.ndarray]]:
    for name in names:
        if name not in parts:
            yield from unstacked(name, read(name))
        elif not (part := parts[name]).rows.start:
            stacks = [stack for stack, other in parts.items() if other.tensor == part.tensor]
            yield part.tensor, np.concatenate([*map(read, stacks)], 1)
