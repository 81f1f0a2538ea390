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
        return Cost(*(times * each for each in astuple(self)))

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
    def __init__(self, target: Target, sizes: Architecture, loop: FullSize) -> None:
        assert target.card
        self.card, self.sizes, self.loop, plan = target.card, sizes, loop, loop.plan
        self._repeats, slots = len(sizes.layers) / len(plan.architecture.layers), loop.slots
        self.shapes = pass_shapes(plan.hardware, self.loop.recipe, slots, self.loop.positions)
        self._model = model = plan.models[0]
        self.weight_bytes = total_bytes(model.layers) * self._repeats + total_bytes(model.head)
        self._costs: dict[int, Cost] = {}
        cache = self.loop.program.cache
        kept = model, cache and [(layer.keys, layer.values) for layer in cache.layers]
        self._kept = [{a.shape for a in jax.tree.leaves(each) if a.ndim == 2} for each in kept]

    @classmethod
    def from_few_layers(
        cls, target: Target, sizes: Architecture, settings: Settings, slots: int, width: int
    ) -> Estimator:
        """The layers are alike, so two are compiled, and their kernels are counted for all."""
        plan = target.plan(replace(sizes, layers=sizes.layers[:2]))
        return cls(target, sizes, FullSize(plan, settings, slots, width))

    def answer(self, prompts: Sequence[int]) -> Answer:
        steps = list(steps_of(self.loop.recipe, self.shapes, prompts))
        costs = [self.costs(step) for step in steps]
        narrow = (
            sum(each.waits for each in own)
            for step, own in zip(steps, costs, strict=True)
            if sum(each.tokens.sum() for each in step.passes) <= 512
        )
        return Answer(
            steps=len(steps),
            seconds=sum(each.seconds(self.card) for own in costs for each in own),
            floor_seconds=sum(self.floor(step).seconds(self.card) for step in steps),
            waits=max(narrow, default=0),
        )

    def costs(self, step: Step) -> list[Cost]:
        """Of each pass. The last has the head, and the rest of the step."""
        *passes, last = [*map(self._pass, step.passes)] or [Cost()]
        tile = head_tile(self._model.hardware, self.loop.recipe, self.loop.slots)
        head_tiles = math.ceil(step.candidates / tile)
        # The loop over the passes and the one over the steps each read a last condition.
        return [*passes, last + self._count(self._step, head_tiles) + Cost(waits=2)]

    def floor(self, step: Step) -> Cost:
        operations = floor.Pass(0, 0, step.candidates).operations(self.sizes)
        keys = 0
        for each in step.passes:
            keys += each.keys.sum()
            for tokens, recomputed, seen in zip(*(a.tolist() for a in each[1:]), strict=True):
                work = floor.Pass(recomputed, seen, 0, tokens - recomputed)
                operations += work.operations(self.sizes)
        return Cost(self.weight_bytes + keys * self._bytes_a_key, operations)

    def grid(self, shape: int) -> Grid:
        sizes, own = self.sizes, self.shapes[shape]
        tile = own.query_tiles[0]
        return Grid.of(own.recomputed, sizes.heads, sizes.kv_heads, tile, self.card.cores)

    @property
    def _bytes_a_key(self) -> int:
        return 2 * 2 * len(self.sizes.layers) * self.sizes.kv_heads * self.sizes.head_size

    @cached_property
    def _step(self) -> Computation:
        module = self.loop.module
        (steps,) = (each for each in module.computations["entry"].values() if each.kind == "while")
        return module.body(steps)

    @cached_property
    def _passes(self) -> Instruction:
        """The loop over them."""
        loops = (each for each in self._step.values() if each.kind == "while")
        return next(each for each in loops if "/head/" not in each.scope)

    def _pass(self, own: Pass) -> Cost:
        if own.shape not in self._costs:
            body = self.loop.module.body(self._passes)
            self._costs[own.shape] = self._count(body, branch=own.shape) + Cost(waits=1)
        # Attention's work follows the lengths, which the program's text does not have.
        sizes, grid = self.sizes, self.grid(own.shape)
        rows = -(-own.recomputed // grid.tile) * grid.rows * sizes.kv_heads
        operations = 4 * len(sizes.layers) * sizes.head_size * float(rows @ own.keys)
        in_view = own.keys.sum() * self._bytes_a_key
        return self._costs[own.shape] + Cost(in_view, operations, cache_bytes=in_view)

    def _count(self, computation: Computation, trips: int = 1, branch: int = 0) -> Cost:
        """With so many `trips` of its loops. Branch 0 of the head's is that of a greedy batch."""
        module, total = self.loop.module, Cost()
        for each in computation.values():
            if each.kind in FREE or each is self._passes:
                continue
            if each.kind == "while":
                cost = self._count(module.body(each)) * (each.known_trips or trips)
                cost += Cost(waits=0 if each.known_trips else trips + 1)
            elif each.kind == "conditional":
                cost = self._count(module.branches(each)[branch]) + Cost(waits=1)
            else:
                cost = self._kernel(computation, each)
            total += cost * (self._repeats if "/layer/" in each.scope else 1)
        return total

    def _kernel(self, computation: Computation, kernel: Instruction) -> Cost:
        module = self.loop.module
        arrays = list(module.traffic(computation, kernel))
        if "packed_attention" in kernel.scope:
            del arrays[1:3]  # The whole KV cache, of which `_pass` counts what is in view.
        weights, cache = (
            sum(each.bytes for each in arrays if each.shape in shapes) for shapes in self._kept
        )
        operations = module.operations(computation, kernel)
        return Cost(sum(each.bytes for each in arrays), operations, 0, weights, cache)
