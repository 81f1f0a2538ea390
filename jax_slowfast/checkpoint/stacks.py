"""Experts are published as a tensor each, and used as one stack for each of a layer's matrices.

A stack is named as its members are, with * for the expert's number.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from jax_slowfast.checkpoint.published import PublishedTensors
from jax_slowfast.checkpoint.tensors import Shape, check_shapes, fingerprint_of, sampled_rows


def is_stack(name: str) -> bool:
    return ".*." in name


def members(name: str, count: int) -> list[str]:
    return [name.replace("*", str(expert)) for expert in range(count)]


def published_shapes(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    found: dict[str, Shape] = {}
    for name, shape in shapes.items():
        found |= (
            dict.fromkeys(members(name, shape[0]), shape[1:]) if is_stack(name) else {name: shape}
        )
    return found


def unstacked(name: str, tensor: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    if is_stack(name):
        return zip(members(name, len(tensor)), tensor, strict=True)
    return iter([(name, tensor)])


class StackedTensors:
    """Published tensors, checked to make just these `shapes`."""

    def __init__(self, published: PublishedTensors, shapes: Mapping[str, Shape]) -> None:
        check_shapes(published.shapes, published_shapes(shapes))
        self._published, self.shapes = published, shapes

    def read(self, name: str) -> np.ndarray:
        if not is_stack(name):
            return self._published.read(name)
        return np.stack([*map(self._published.read, members(name, self.shapes[name][0]))])

    def fingerprint(self) -> str:
        return fingerprint_of(map(self._published.sample, self._sampled()))

    def _sampled(self) -> Iterator[str]:
        for name, shape in sorted(self.shapes.items()):
            names = members(name, shape[0]) if is_stack(name) else [name]
            yield from (names[n] for n in sampled_rows(len(names)))
