"""One replica's batch: slots that each hold a row, and the program that runs them."""

from __future__ import annotations

import time
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_slowfast.decoding import loop
from jax_slowfast.decoding.canvas import Canvas, lay_out
from jax_slowfast.decoding.state import State, Status, choose_rows
from jax_slowfast.devices.sharding import mesh_of, sharded

if TYPE_CHECKING:
    from collections import deque
    from collections.abc import Callable, Sequence

    from jaxtyping import Array, Bool, Int, UInt32

    from jax_slowfast.caches.store import Store
    from jax_slowfast.decoding.recipe import Recipe
    from jax_slowfast.models.interface import MaskPredictor

WATCH_STEPS = 4
"""Steps between the host's looks at a row that it watches."""


@dataclass(frozen=True)
class Job:
    index: int
    prompt: Sequence[int]
    suffix: Sequence[int] = ()
    key: tuple[int, int] = (0, 0)
    watch: Callable[[State], bool] | None = None
    """Sees the row every few steps, and ends it by returning True."""


class Arrivals(NamedTuple):
    """The rows that start in this call, each at its slot."""

    slots: Bool[Array | np.ndarray, " B"]
    canvas: Canvas
    keys: UInt32[Any, "B 2"]


@partial(jax.jit, donate_argnames="store")
def admit_and_run(
    model: MaskPredictor,
    recipe: Recipe,
    state: State,
    store: Store | None,
    arrivals: Arrivals,
    max_steps: Int[Array, ""],
) -> tuple[State, Store | None]:
    """The engine's one program: starts the arriving rows, and runs until any row ends."""
    started = loop.start_rows(recipe, arrivals.canvas, arrivals.keys)
    state = choose_rows(jnp.asarray(arrivals.slots), started, state)
    running = state.running.sum()
    return loop.run(model, recipe, state, store, max_steps=max_steps, min_running=running)


class Slots:
    """A batch of one shape. Making it touches no device, so its model may be shapes alone."""

    def __init__(self, model: MaskPredictor, recipe: Recipe, width: int, count: int) -> None:
        self.model, self.recipe = model, recipe
        self.width, self.count = width, count
        self.seated: dict[int, Job] = {}
        self._arrivals = self._lay_out({})
        like = jax.eval_shape(loop.start_rows, recipe, self._arrivals.canvas, self._arrivals.keys)
        self._state = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), like)
        store = jax.eval_shape(loop.init_store, model, recipe, like.canvas)
        self.store: Store | None = sharded(store, mesh) if (mesh := mesh_of(model)) else store

    def trace(self) -> jax.stages.Traced:
        arguments = self.model, self.recipe, self._state, self.store, self._arrivals, 0
        return admit_and_run.trace(*arguments)

    def compile(self) -> jax.stages.Compiled:
        self._program = self.trace().lower().compile()
        return self._program

    def allocate(self, spare: list[Store | None]) -> None:
        """Takes the store out of `spare` if it fits, or else makes one once that is freed."""
        if spare and jax.tree.map(np.shape, spare[0]) == jax.tree.map(np.shape, self.store):
            self.store = spare.pop()
            return
        spare.clear()
        self.store = jax.tree.map(
            lambda a: jnp.zeros(a.shape, a.dtype, device=a.sharding), self.store
        )

    def seat(self, queue: deque[Job]) -> None:
        free = [slot for slot in range(self.count) if slot not in self.seated]
        new = {slot: queue.popleft() for slot in free[: len(queue)]}
        self.seated |= new
        self._arrivals = self._lay_out(new)

    def advance(self) -> tuple[Int[np.ndarray, " B"], float]:
        """Runs until the host has something to do. Gives each slot's steps, and the seconds."""
        watched = any(job.watch for job in self.seated.values())
        max_steps = 1 if self.recipe.records else WATCH_STEPS if watched else self.recipe.gen_length
        steps_before = np.where(self._arrivals.slots, 0, self._state.steps)
        began = time.perf_counter()
        state, self.store = self._program(
            self.model, self.recipe, self._state, self.store, self._arrivals, max_steps
        )
        self._state = jax.tree.map(np.array, jax.device_get(state))
        return self._state.steps - steps_before, time.perf_counter() - began

    def release(self) -> list[tuple[Job, State]]:
        """Frees the slots whose rows have ended, and gives each one's job and row.

        Under a recipe that records, the rows that still run are given too.
        """
        given = []
        for slot, job in list(self.seated.items()):
            row = jax.tree.map(lambda array, slot=slot: array[slot].copy(), self._state)
            if row.running and job.watch and job.watch(row):
                row = row.replace(status=np.int32(Status.DONE))
            if not row.running:
                self._state.status[slot] = Status.IDLE
                del self.seated[slot]
            if self.recipe.records or not row.running:
                given.append((job, row))
        return given

    def _lay_out(self, new: dict[int, Job]) -> Arrivals:
        jobs = [new.get(slot, Job(-1, ())) for slot in range(self.count)]
        canvas = lay_out(
            [job.prompt for job in jobs],
            self.recipe.gen_length,
            self.recipe.predictor.mask_id,
            suffixes=[job.suffix for job in jobs],
            context_width=self.width,
        )
        keys = np.array([job.key for job in jobs], np.uint32)
        return Arrivals(np.array([slot in new for slot in range(self.count)]), canvas, keys)
