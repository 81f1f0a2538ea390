"""Estimates an answer's time on a GPU that is not here, from the program that XLA compiles for it.

A pass takes the longer of its bytes and its padded arithmetic at the card's published rates, and
each wait on the host 20 µs more. Its floor is the same for the real tokens, with one read of the
weights and of the keys and values in view. No kernel reaches those rates, so this is an estimate of
what the engine wastes, and not of the seconds that a run will take.
"""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from jax_slowfast.benchmark import floor
from jax_slowfast.decoding.forward.passes import pass_shapes
from jax_slowfast.decoding.head.predict import head_tile
from jax_slowfast.engine.devices.memory import total_bytes
from jax_slowfast.models.kernels.cuda import Grid
from scripts.absent_devices.full_size import FullSize
from scripts.absent_devices.hlo import FREE
from scripts.absent_devices.real_schedule import steps_of

if TYPE_CHECKING:
    from collections.abc import Sequence

    from jax_slowfast.config.settings import Settings
    from jax_slowfast.models.architecture import Architecture
    from scripts.absent_devices.hlo import Computation, Instruction
    from scripts.absent_devices.real_schedule import Pass, Step
    from scripts.absent_devices.targets import Card, Target

WAIT_SECONDS = 20e-6


@dataclass(frozen=True)
class Cost:
    bytes: float = 0
    operations: float = 0
    waits: float = 0
    weight_bytes: float = 0
    """The part of `bytes` that is of the model's matrices."""
    cache_bytes: float = 0
    """And the part that is of the KV cache. The rest is activations."""

    def __add__(self, other: Cost) -> Cost:
        return Cost(*np.add(astuple(self), astuple(other)).tolist())

    def __mul__(self, times: float) -> Cost:
        return Cost(*(times * figure for figure in astuple(self)))

    def seconds(self, card: Card) -> float:
        rates = self.bytes / card.bytes_per_second, self.operations / card.operations_per_second
        return max(rates) + WAIT_SECONDS * self.waits


class Answer(NamedTuple):
    """For a whole batch."""

    steps: int
    seconds: float
    floor_seconds: float
    waits: float
    """The most in a step of up to 512 tokens."""


class Estimator:
    draws = False
    """Whether the head draws its tokens."""

    def __init__(self, target: Target, sizes: Architecture, loop: FullSize) -> None:
        assert target.card
        self.card, self.sizes, self.loop, plan = target.card, sizes, loop, loop.plan
        self._repeats, slots = len(sizes.layers) / len(plan.architecture.layers), loop.slots
        self.shapes = pass_shapes(plan.hardware, self.loop.recipe, slots, self.loop.positions)
        self._model = model = plan.models[0]
        self.weight_bytes = total_bytes(model.layers) * self._repeats + total_bytes(model.head)
        self._pass_costs: dict[int, Cost] = {}
        self._head_costs: dict[int, Cost] = {}
        cache = self.loop.program.cache
        kept = model, cache and [(layer.keys, layer.values) for layer in cache.layers]
        self._kept = [{a.shape for a in jax.tree.leaves(tree) if a.ndim == 2} for tree in kept]

    @classmethod
    def from_few_layers(
        cls, target: Target, sizes: Architecture, settings: Settings, slots: int, width: int
    ) -> Estimator:
        """The layers are alike, so two are compiled, and their kernels are counted for all."""
        plan = target.plan(replace(sizes, layers=sizes.layers[:2]))
        loop = FullSize(plan, settings, slots, width, kernel_file=target.kernel_file)
        return cls(target, sizes, loop)

    def answer(self, prompts: Sequence[int]) -> Answer:
        steps = list(steps_of(self.loop.recipe, self.shapes, self.loop.context_width, prompts))
        costs = [self.costs(step) for step in steps]
        narrow = (
            sum(cost.waits for cost in step_costs)
            for step, step_costs in zip(steps, costs, strict=True)
            if sum(pass_.tokens.sum() for pass_ in step.passes) <= 512
        )
        return Answer(
            steps=len(steps),
            seconds=sum(cost.seconds(self.card) for step_costs in costs for cost in step_costs),
            floor_seconds=sum(self.floor(step).seconds(self.card) for step in steps),
            waits=max(narrow, default=0),
        )

    def costs(self, step: Step) -> list[Cost]:
        """Of each pass. The last has the head, and the rest of the step."""
        *passes, last = [*map(self._pass, step.passes)] or [Cost()]
        tile = head_tile(self._model.hardware, self.loop.recipe, self.loop.slots)
        head_tiles = math.ceil(step.candidates / tile)
        if head_tiles not in self._head_costs:
            self._head_costs[head_tiles] = self._count(self._step, head_tiles, int(self.draws))
        # The loop over the passes and the one over the steps each read a last condition.
        return [*passes, last + self._head_costs[head_tiles] + Cost(waits=2)]

    def floor(self, step: Step) -> Cost:
        operations = floor.Pass(0, 0, step.candidates).operations(self.sizes)
        keys = 0
        for pass_ in step.passes:
            keys += pass_.keys.sum()
            for tokens, recomputed, seen in zip(*(a.tolist() for a in pass_[1:]), strict=True):
                work = floor.Pass(recomputed, seen, 0, tokens - recomputed)
                operations += work.operations(self.sizes)
        return Cost(self.weight_bytes + keys * self._bytes_a_key, operations)

    def grid(self, index: int) -> Grid:
        sizes, shape = self.sizes, self.shapes[index]
        tile = shape.query_tiles[0]
        return Grid.of(shape.recomputed, sizes.heads, sizes.kv_heads, tile, self.card.cores)

    @property
    def _bytes_a_key(self) -> int:
        return 2 * 2 * len(self.sizes.layers) * self.sizes.kv_heads * self.sizes.head_size

    @cached_property
    def _step(self) -> Computation:
        module = self.loop.module
        (steps,) = (loop for loop in _loops(module.computations["entry"]) if "(run)" in loop.scope)
        return module.body(steps)

    @cached_property
    def _passes(self) -> Instruction:
        """The loop over them."""
        return next(loop for loop in _loops(self._step) if "/head/" not in loop.scope)

    def _pass(self, pass_: Pass) -> Cost:
        if pass_.shape not in self._pass_costs:
            body = self.loop.module.body(self._passes)
            self._pass_costs[pass_.shape] = self._count(body, branch=pass_.shape) + Cost(waits=1)
        return self._pass_costs[pass_.shape] + self._beside_kernels(pass_)

    def _beside_kernels(self, pass_: Pass) -> Cost:
        """Attention's work follows the lengths, which the program's text does not have."""
        sizes, grid = self.sizes, self.grid(pass_.shape)
        rows = -(-pass_.recomputed // grid.tile) * grid.rows * sizes.kv_heads
        operations = 4 * len(sizes.layers) * sizes.head_size * float(rows @ pass_.keys)
        in_view = pass_.keys.sum() * self._bytes_a_key
        return Cost(in_view, operations, cache_bytes=in_view)

    def _count(self, computation: Computation, trips: int = 1, branch: int = 0) -> Cost:
        """With so many `trips` of its loops. Branch 0 of the head's is that of a greedy batch."""
        module, total = self.loop.module, Cost()
        for instruction in computation.values():
            if instruction.kind in FREE or instruction is self._passes:
                continue
            if instruction.kind == "while":
                cost = self._count(module.body(instruction), branch=branch)
                cost *= instruction.known_trips or trips
                cost += Cost(waits=0 if instruction.known_trips else trips + 1)
            elif instruction.kind == "conditional":
                cost = self._count(module.branches(instruction)[branch]) + Cost(waits=1)
            else:
                cost = self._kernel(computation, instruction)
            total += cost * (self._repeats if "/layer/" in instruction.scope else 1)
        return total

    def _kernel(self, computation: Computation, kernel: Instruction) -> Cost:
        module = self.loop.module
        arrays = list(module.traffic(computation, kernel))
        if "packed_attention" in kernel.scope:
            del arrays[1:3]  # The whole KV cache, of which `_pass` counts what is in view.
        weights, cache = (
            sum(array.bytes for array in arrays if array.shape in shapes) for shapes in self._kept
        )
        operations = module.operations(computation, kernel)
        return Cost(sum(array.bytes for array in arrays), operations, 0, weights, cache)


def _loops(computation: Computation) -> list[Instruction]:
    return [instruction for instruction in computation.values() if instruction.kind == "while"]
