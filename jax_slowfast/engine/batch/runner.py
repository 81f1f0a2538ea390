"""One replica's batch: slots that each hold a sequence, and the calls that step them."""

from __future__ import annotations

import time
from collections import deque
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jax_slowfast.decoding.canvas import lay_out
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.decoding.state import State, Status
from jax_slowfast.engine.batch.prefixes import Prefixes
from jax_slowfast.engine.batch.program import (
    Arrivals,
    BatchShape,
    Report,
    is_key,
    no_arrivals,
    program_for,
    stacked,
)
from jax_slowfast.engine.constraints.matcher import BatchMatcher
from jax_slowfast.engine.devices.replicas import Replica
from jax_slowfast.engine.sequence import Output, Sequence, random_key
from jax_slowfast.engine.usage import Usage


class Runner:
    """`launch` queues a call on the device, and `collect` reads the oldest.

    A slot changes hands only while no call is queued, so a report is always its sequence's own.
    """

    def __init__(self, replica: Replica, recipe: Recipe, shape: BatchShape) -> None:
        self.replica, self.program = replica, program_for(replica, recipe, shape)
        slots = shape.slots
        self.sequences = list[Sequence | None]([None] * slots)
        self.calls: deque[Future[tuple[Int[np.ndarray, "B n"], float]]] = deque()
        """Each gives its report, and its seconds on the device."""
        self._recipes = [recipe] * slots
        self._arrivals = no_arrivals(recipe, shape)
        """Its `slots` are those whose sequences have yet to start."""
        causality, words = recipe.decoder.causality, recipe.bitmask_words
        self._prefixes = causality and Prefixes(causality, recipe.block_length, slots)
        self._matcher = BatchMatcher(slots, words) if words else None
        self._seconds, self._last_ended = np.zeros(slots), 0.0
        self._batch: list[Array] = []
        self._cache: list[Array] = []

    @property
    def may_run_ahead(self) -> bool:
        """Whether the next call can be made without knowing what the last one did."""
        checked = any(sequence and sequence.constraint for sequence in self.sequences)
        return not (checked or self._arrivals.slots.any())

    def allocate(self) -> None:
        """Puts the batch on the device, before its first call. It reuses the spare KV cache."""

        def zeros(like: jax.ShapeDtypeStruct) -> Array:
            return jnp.zeros(like.shape, like.dtype, device=like.sharding)

        def from_host(like: jax.ShapeDtypeStruct) -> Array:
            """Unlike `zeros`, this compiles nothing."""
            if is_key(like):
                return zeros(like)
            return jax.device_put(np.zeros(like.shape, like.dtype), like.sharding)

        program, shapes = self.program, jax.tree.leaves(self.program.cache)
        self._cache = self.replica.take_spare_cache(shapes) or [*map(zeros, shapes)]
        self._batch, self._no_arrivals, self._no_grammar = (
            [*map(from_host, jax.tree.leaves(tree))]
            for tree in (program.batch, program.arrivals, program.grammar)
        )

    def release(self) -> None:
        """Leaves the KV cache to the replica's next batch, once the queued calls have ended."""

        def hand_over(_: object = None) -> None:
            self.replica.spare_cache, self._cache = self._cache or self.replica.spare_cache, []

        if self.calls:
            self.calls[-1].add_done_callback(hand_over)
        else:
            hand_over()

    def admit(self, sequence: Sequence, recipe: Recipe) -> None:
        """Gives the sequence a free slot. It starts in the next call."""
        free = [slot for slot, occupant in enumerate(self.sequences) if not occupant]
        arrivals = self._arrivals
        slot = self._prefixes.best_slot(sequence.prompt, free) if self._prefixes else free[0]
        canvas: Any = lay_out(
            [sequence.prompt],
            sequence.settings.gen_length,
            recipe.predictor.mask_id,
            suffixes=[sequence.suffix],
            context_width=arrivals.canvas.context_width,
        )
        if arrivals.canvas.given is not None:
            canvas = canvas.replace(given=np.zeros_like(canvas.real))
        if template := sequence.template:
            start = canvas.context_width
            canvas.tokens[0, start:], canvas.given[0, start:] = template.tokens, template.given
        for array, new in zip(*map(jax.tree.leaves, (arrivals.canvas, canvas)), strict=True):
            array[slot] = np.pad(new[0], (0, array.shape[1] - new.shape[1]))
        arrivals.keys[slot] = random_key(sequence.settings.seed, sequence.id, sequence.sample)
        arrivals.slots[slot], self.sequences[slot], self._recipes[slot] = True, sequence, recipe
        self._seconds[slot] = 0
        if self._matcher:
            self._matcher.admit(slot, sequence.constraint, sequence.settings.gen_length)

    def drop_aborted(self) -> None:
        self.sequences = [
            None if sequence and sequence.aborted else sequence for sequence in self.sequences
        ]

    def launch(self, max_steps: int) -> None:
        arrivals, occupied, waiting = None, self._occupied, self._arrivals.slots
        waiting &= occupied
        if waiting.any():
            arrivals = self._starting()
            waiting &= ~arrivals.slots
        self._queue(arrivals, occupied & ~waiting, 1 if waiting.any() else max_steps)

    def collect(self, usage: Usage) -> list[Output]:
        """Waits for the oldest call's outputs, and frees the slots of the sequences that ended."""
        self.drop_aborted()
        batch, steps, padding = self._read()
        started = self._occupied & ~self._arrivals.slots
        if self._matcher and self._matcher.read(batch, started):
            self._queue(None, started, 0)  # Without a step, so that no output has a refused token.
            batch = self._read().state
        if self._prefixes:  # One NaN spreads to the keys before it too, as 0 * NaN is NaN.
            for slot in np.flatnonzero(batch.status == Status.NON_FINITE).tolist():
                self._prefixes.forget(slot)
        usage.calls += 1
        usage.slot_steps += int(steps.max()) * len(steps)
        usage.live_steps += int(steps.sum())
        usage.padding += int(padding.sum())

        due = started & ((steps > 0) | ~batch.running)
        outputs = [self._output(slot, batch) for slot in np.flatnonzero(due).tolist()]
        # Slots are freed last, so that a `should_stop` that raises loses no other output.
        ended = {output.sequence for output in outputs if output and not output.state.running}
        self.sequences = [None if sequence in ended else sequence for sequence in self.sequences]
        return [*filter(None, outputs)]

    @property
    def _occupied(self) -> Bool[np.ndarray, " B"]:
        return np.array([bool(sequence) for sequence in self.sequences])

    def _output(self, slot: int, batch: State) -> Output | None:
        sequence = self.sequences[slot]
        assert sequence
        if batch.running[slot] and not (sequence.streams or sequence.should_stop):
            return None
        state = jax.tree.map(lambda array: array[slot], batch)
        if state.canvas.gen_length != sequence.settings.gen_length:
            state = state.cut(sequence.settings.gen_length)
        if state.running and sequence.should_stop and sequence.should_stop(state):
            state = state.replace(status=np.int32(Status.DONE))
        if state.running and not sequence.streams:
            return None
        seconds, self._seconds[slot] = float(self._seconds[slot]), 0
        return Output(sequence, state, seconds)

    def _queue(self, arrivals: Arrivals | None, occupied: Bool[Any, " B"], steps: int) -> None:
        starting = jax.tree.leaves(arrivals) or self._no_arrivals
        grammar = jax.tree.leaves(self._matcher and self._matcher.output()) or self._no_grammar
        queued = time.perf_counter()

        def call() -> Int[Array, "B n"]:
            assert self.program.compiled
            cache, self._cache = self._cache, []  # It is donated, so a call that fails uses it up.
            self._batch, self._cache, report = self.program.compiled(
                self.replica.weights, self._batch, cache, starting, grammar, occupied, steps
            )
            return report

        def fetch(called: Future[Array]) -> tuple[Int[np.ndarray, "B n"], float]:
            report, began = np.asarray(called.result()), max(queued, self._last_ended)
            self._last_ended = time.perf_counter()
            return report, self._last_ended - began

        self.calls.append(self.replica.fetcher.submit(fetch, self.replica.thread.submit(call)))

    def _read(self) -> Report:
        words, seconds = self.calls[0].result()
        self.calls.popleft()
        self._seconds += seconds
        return self.program.read(words)

    def _starting(self) -> Arrivals:
        arrivals = self._arrivals._replace(recipe=stacked(self._recipes))
        if not self._prefixes:
            return arrivals._replace(slots=arrivals.slots.copy())
        prompts = {
            n: sequence.prompt
            for n, sequence in enumerate(self.sequences)
            if sequence and arrivals.slots[n]
        }
        slots, shared = self._prefixes.start(prompts)
        return arrivals._replace(slots=np.isin(range(len(self.sequences)), slots), shared=shared)
