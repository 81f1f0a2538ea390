"""Reads a compiled program's text: its loops, and each kernel's memory and arithmetic."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?")
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
"""Instructions that start no kernel."""
SLICES = {"dynamic-slice", "slice", "gather"}
UPDATES = {"dynamic-update-slice": 1, "scatter": 2}
"""Those that write in place, with the operand that holds what they write."""


class Array(NamedTuple):
    shape: tuple[int, ...]
    bytes: float
    """As many as are touched, which may be a part."""

    def part(self, share: float) -> Array:
        return self._replace(bytes=self.bytes * share)


class Instruction(NamedTuple):
    name: str
    type: str
    kind: str
    operands: list[str]
    attributes: str

    @property
    def arrays(self) -> tuple[Array, ...]:
        return _arrays_of(self.type)

    @property
    def size(self) -> int:
        return sum(math.prod(array.shape) for array in self.arrays)

    def callees(self, role: str) -> list[str]:
        found = re.search(rf"\b{role}=(%[^\s,]+|{{.*?}})", self.attributes)
        return re.findall(r"%([^\s,}]+)", found[1]) if found else []

    @property
    def scope(self) -> str:
        """The named scopes and the operation that it came from, with / between them."""
        found = re.search(r'op_name="([^"]*)"', self.attributes)
        return found[1] if found else ""

    @property
    def is_product(self) -> bool:
        return self.kind == "dot" or 'custom_call_target="__cublas' in self.attributes

    def is_kernel(self, *names: str) -> bool:
        """Whether it is one of our own, by their names in Pallas."""
        return self.kind == "custom-call" and any(name in self.attributes for name in names)

    @property
    def known_trips(self) -> int | None:
        """Of a loop. Without them, the host reads its condition back before each."""
        found = re.search(r'"known_trip_count":{"n":"(\d+)"', self.attributes)
        return int(found[1]) if found else None


Computation = dict[str, Instruction]


class Module:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        for entry, name, body in re.findall(r"(?ms)^(ENTRY )?%(\S+) [^\n]*{\n(.*?)^}", text):
            matches = filter(None, map(INSTRUCTION.fullmatch, body.splitlines()))
            self.computations["entry" if entry else name] = {
                m[1]: Instruction(m[1], m[2], m[3], re.findall(r"%([^\s,]+)", m[4]), m[5] or "")
                for m in matches
            }

    def body(self, loop: Instruction) -> Computation:
        return self.computations[loop.callees("body")[0]]

    def branches(self, switch: Instruction) -> list[Computation]:
        roles = "branch_computations", "false_computation", "true_computation"
        return [self.computations[name] for role in roles for name in switch.callees(role)]

    def unfused(self) -> list[Computation]:
        fused = {
            name
            for computation in self.computations.values()
            for instruction in computation.values()
            if instruction.kind == "fusion"
            for name in instruction.callees("calls")
        }
        return [body for name, body in self.computations.items() if name not in fused]

    def traffic(self, computation: Computation, kernel: Instruction) -> Iterator[Array]:
        """What one of the computation's kernels reads and writes."""
        if kernel.kind == "fusion":
            inner = self.computations[kernel.callees("calls")[0]]
            for name, share in _shares_read(inner).items():
                if inner[name].kind == "parameter":
                    yield from (array.part(share) for array in inner[name].arrays)
            yield from _written(inner, list(inner.values())[-1])
        else:
            yield from (array for name in kernel.operands for array in computation[name].arrays)
            yield from kernel.arrays[: 1 if kernel.is_product else None]  # Not cuBLAS's workspace.

    def operations(self, computation: Computation, kernel: Instruction) -> float:
        """Of its matrix products. Those of M × K and K × N have sizes that multiply to (MKN)²."""
        if kernel.kind == "fusion":
            inner = self.computations[kernel.callees("calls")[0]]
            return sum(self.operations(inner, part) for part in inner.values())
        if kernel.is_kernel("narrow_product"):
            return 2 * computation[kernel.operands[0]].size * kernel.arrays[0].shape[-1]
        if not kernel.is_product:
            return 0
        sizes = (computation[name].size for name in kernel.operands[:2])
        return 2 * math.sqrt(math.prod(sizes) * math.prod(kernel.arrays[0].shape))


def is_blank(computation: Computation, name: str) -> bool:
    """Whether an array is made from scalars alone, as one of zeros is."""
    maker = computation[name]
    reads_arrays = any(computation[operand].size > 1 for operand in maker.operands)
    return maker.kind in ("fusion", "broadcast") and not reads_arrays


@cache  # A program has many instructions, and few types.
def _arrays_of(type_: str) -> tuple[Array, ...]:
    found = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", type_)
    shapes = [tuple(int(size) for size in shape.split(",") if size) for _, shape in found]
    return tuple(
        Array(shape, int(bits or 8) // 8 * math.prod(shape))
        for (bits, _), shape in zip(found, shapes, strict=True)
    )


def _shares_read(fusion: Computation) -> dict[str, float]:
    """How much of each array the fusion needs, worked back from its result."""
    shares = dict.fromkeys(fusion, 0.0) | {list(fusion)[-1]: 1.0}
    for user in reversed(fusion.values()):
        for place, array in enumerate(map(fusion.__getitem__, user.operands)):
            if place == 0 and user.kind in {*SLICES, *UPDATES}:
                share = user.size / array.size if user.kind in SLICES else 0
            else:
                share = shares[user.name] if user.kind != "dot" and user.size == array.size else 1
            shares[array.name] = min(1, shares[array.name] + share)
    return shares


def _written(fusion: Computation, root: Instruction) -> Sequence[Array]:
    if root.kind in ("tuple", "bitcast"):
        return [array for name in root.operands for array in _written(fusion, fusion[name])]
    return (fusion[root.operands[UPDATES[root.kind]]] if root.kind in UPDATES else root).arrays
