"""The batch engine: keeps a batch of slots busy with jobs of like length."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jax_slowfast import loop
from jax_slowfast.canvas import Canvas, lay_out
from jax_slowfast.loop import State, Status

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from jaxtyping import Array, Bool, Int, UInt32

    from jax_slowfast.caches.store import Store
    from jax_slowfast.models.interface import MaskPredictor
    from jax_slowfast.recipe import Recipe

BUCKETS = (64, 256, 512, 1024, 1536, 2048)
"""Widths for a prompt and its suffix, each a compiled program. Then come multiples of 1024."""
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


@dataclass
class Usage:
    """What an engine has done so far."""

    compile_seconds: float = 0
    calls: int = 0
    """Times that the loop came back to the host."""
    slot_steps: int = 0
    """The loop's steps times the slots in its batch."""
    live_steps: int = 0
    """The part of `slot_steps` in which the slot held a running row."""


def bucket_for(length: int) -> int:
    """Depends on the row alone, so that its neighbours cannot change its arithmetic."""
    return next((width for width in BUCKETS if length <= width), length + -length % 1024)


@partial(jax.jit, donate_argnames="store")
def admit_and_run(
    model: MaskPredictor,
    recipe: Recipe,
    state: State,
    store: Store | None,
    arrivals: tuple[Bool[Array, " B"], Canvas, UInt32[Array, "B 2"]],
    max_steps: Int[Array, ""],
) -> tuple[State, Store | None]:
    """The engine's one program: starts the arriving rows, and runs until any row ends."""
    arriving, canvas, keys = arrivals
    state = loop.choose_rows(arriving, loop.init(recipe, canvas, keys), state)
    return loop.run(
        model, recipe, state, store, max_steps=max_steps, min_running=state.running.sum()
    )


class Engine:
    """Runs jobs on one model. It keeps its store from call to call, while the shape is the same."""

    def __init__(self, model: MaskPredictor) -> None:
        self.model = model
        self.usage = Usage()
        self._spare_store: Store | None = None

    def run(
        self, jobs: Sequence[Job], recipe: Recipe, gen_length: int, slots: int
    ) -> Iterator[tuple[Job, State]]:
        """Yields each job with its row, on the host, as soon as it ends."""
        queues: dict[int, deque[Job]] = defaultdict(deque)
        for job in jobs:
            queues[bucket_for(len(job.prompt) + len(job.suffix))].append(job)
        for width, queue in queues.items():
            yield from self._drain(queue, recipe, width, gen_length, slots)

    def _drain(
        self, queue: deque[Job], recipe: Recipe, width: int, gen_length: int, slots: int
    ) -> Iterator[tuple[Job, State]]:
        def arrivals(new: dict[int, Job]) -> tuple[Any, Canvas, Any]:
            jobs = [new.get(slot, Job(-1, ())) for slot in range(slots)]
            canvas = lay_out(
                [job.prompt for job in jobs],
                gen_length,
                recipe.predictor.mask_id,
                suffixes=[job.suffix for job in jobs],
                context_width=width,
            )
            keys = np.array([job.key for job in jobs], np.uint32)
            return np.array([slot in new for slot in range(slots)]), canvas, keys

        nobody = arrivals({})
        like = jax.eval_shape(loop.init, recipe, *nobody[1:])
        state = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), like)
        store = self._take_store(recipe, state.canvas)
        began = time.perf_counter()
        program = admit_and_run.lower(
            self.model, recipe, state, store, nobody, gen_length
        ).compile()
        self.usage.compile_seconds += time.perf_counter() - began

        seated: dict[int, Job] = {}
        while queue or seated:
            free = [slot for slot in range(slots) if slot not in seated][: len(queue)]
            new = {slot: queue.popleft() for slot in free}
            seated |= new
            watched = any(job.watch for job in seated.values())
            steps_before = np.where(np.isin(range(slots), free), 0, state.steps)
            state, store = program(
                self.model,
                recipe,
                state,
                store,
                arrivals(new),
                WATCH_STEPS if watched else gen_length,
            )
            state = jax.tree.map(np.array, jax.device_get(state))
            self._count(state.steps - steps_before)
            for slot, job in list(seated.items()):
                row = jax.tree.map(lambda array, slot=slot: array[slot].copy(), state)
                if not row.running or (job.watch and job.watch(row)):
                    state.status[slot] = Status.IDLE
                    yield seated.pop(slot), row
        self._spare_store = store

    def _take_store(self, recipe: Recipe, canvas: Canvas) -> Store | None:
        """The last store if it fits, or else a new one, made once the old one is freed."""
        spare, self._spare_store = self._spare_store, None
        wanted = jax.eval_shape(loop.init_store, self.model, recipe, canvas)
        if jax.tree.map(np.shape, spare) == jax.tree.map(np.shape, wanted):
            return spare
        del spare
        return loop.init_store(self.model, recipe, canvas)

    def _count(self, steps: Int[np.ndarray, " B"]) -> None:
        self.usage.calls += 1
        self.usage.slot_steps += int(steps.max()) * len(steps)
        self.usage.live_steps += int(steps.sum())
