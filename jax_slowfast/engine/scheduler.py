"""The batch engine: keeps every replica's slots busy with jobs of like length."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jax_slowfast.engine.slots import Job, Slots

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Mapping

    import jax

    from jax_slowfast.caches.store import Store
    from jax_slowfast.decoding.recipe import Recipe
    from jax_slowfast.decoding.state import State
    from jax_slowfast.models.interface import MaskPredictor

BUCKETS = (64, 256, 512, 1024, 1536, 2048)
"""Widths for a prompt and its suffix, each a compiled program. Then come multiples of 1024."""


def bucket_for(length: int) -> int:
    """Depends on the row alone, so that its neighbours cannot change its arithmetic."""
    return next((width for width in BUCKETS if length <= width), length + -length % 1024)


def width_for(job: Job) -> int:
    return bucket_for(len(job.prompt) + len(job.suffix))


def bytes_needed(program: jax.stages.Compiled) -> int:
    """On one device, with the weights and the store."""
    memory: Any = program.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes


@dataclass
class Usage:
    """What an engine has done so far."""

    load_seconds: float = 0
    compile_seconds: float = 0
    loop_seconds: float = 0
    calls: int = 0
    """Times that the loop came back to the host."""
    slot_steps: int = 0
    """The loop's steps times the slots in its batch."""
    live_steps: int = 0
    """The part of `slot_steps` in which the slot held a running row."""

    def clock(self) -> float:
        """Seconds on a clock that stands still while loading and compiling."""
        return time.perf_counter() - self.load_seconds - self.compile_seconds

    @contextmanager
    def compiling(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - began


@dataclass
class Replica:
    model: MaskPredictor
    spare_store: list[Store | None] = field(default_factory=list)
    """The last batch's store, if no batch has it now."""
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    """Waits for the device, so that other replicas and the host's own work go on meanwhile."""


class Engine:
    """Runs jobs on the replicas of one model, which take them from one queue."""

    def __init__(self, *models: MaskPredictor, usage: Usage | None = None) -> None:
        self.replicas = [Replica(model) for model in models]
        self.usage = usage or Usage()
        self.programs: dict[int, jax.stages.Compiled] = {}
        """The latest for each bucket."""

    def run(
        self, jobs: Iterable[Job], recipe: Recipe, slots: int | Mapping[int, int]
    ) -> Iterator[tuple[Job, State]]:
        """Yields each job with its row as soon as it ends. `slots` may differ by bucket."""
        queues: dict[int, deque[Job]] = defaultdict(deque)
        for job in jobs:
            queues[width_for(job)].append(job)
        for width, queue in queues.items():
            count = slots if isinstance(slots, int) else slots[width]
            replicas = self.replicas[: -(-len(queue) // count)]
            with self.usage.compiling():
                batches = [Slots(each.model, recipe, width, count) for each in replicas]
                self._prepare(replicas, batches)
            yield from self._drain(queue, replicas, batches)

    def _prepare(self, replicas: list[Replica], batches: list[Slots]) -> None:
        pairs = list(zip(replicas, batches, strict=True))
        compiling = [replica.thread.submit(batch.compile) for replica, batch in pairs]
        for (replica, batch), program in zip(pairs, compiling, strict=True):
            self.programs[batch.width] = program.result()
            batch.allocate(replica.spare_store)

    def _drain(
        self, queue: deque[Job], replicas: list[Replica], batches: list[Slots]
    ) -> Iterator[tuple[Job, State]]:
        running: dict[Future[Any], tuple[Replica, Slots]] = {}

        def keep_busy(replica: Replica, batch: Slots) -> None:
            batch.seat(queue)
            if batch.seated:
                running[replica.thread.submit(batch.advance)] = replica, batch
            else:
                replica.spare_store, batch.store = [batch.store], None

        for pair in zip(replicas, batches, strict=True):
            keep_busy(*pair)
        while running:
            for call in wait(running, return_when=FIRST_COMPLETED).done:
                replica, batch = running.pop(call)
                steps, seconds = call.result()
                self.usage.loop_seconds += seconds
                self.usage.calls += 1
                self.usage.slot_steps += int(steps.max()) * len(steps)
                self.usage.live_steps += int(steps.sum())
                ended = batch.release()
                keep_busy(replica, batch)
                yield from ended
