"""One replica's batch: slots that each hold a sequence, and the calls that step them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Container
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jax_slowfast.decoding.canvas import lay_out
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.decoding.state import State, Status
from jax_slowfast.engine.batch.chunks import Chunks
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
from jax_slowfast.models.transformer import Transformer

LOOKED_AT = 8
"""Waiting prompts that a call compares with every slot, unless more fit. That is slow for many."""


class Runner:
    """`launch` queues a call on the device, and `collect` reads the oldest.

    A slot changes hands only while no call is queued, so a report is always its sequence's own.
    """

    def __init__(
        self, replica: Replica, recipe: Recipe, shape: BatchShape, chunks: Chunks | None = None
    ) -> None:
        self.replica, self.program = replica, program_for(replica, recipe, shape)
        slots = shape.slots
        self.sequences = list[Sequence | None]([None] * slots)
        self.calls: deque[Future[tuple[Int[np.ndarray, "B n"], float]]] = deque()
        """Each gives its report, and its seconds on the device."""
        self._recipes = [recipe] * slots
        self._arrivals = no_arrivals(recipe, shape)
        self._unstarted: list[int] = []
        """The slots whose sequences have yet to start on their whole prompts, in turn."""
        self._chunks, self._chunked, self._unchunked = chunks, list[int](), set[int]()
        self.takes_turns = False
        """Whether another batch waits for the device between this one's calls."""
        self._prefill = np.zeros((slots, 2), int)
        """The passes and the positions that each slot's chunks have taken."""
        causality, words = recipe.decoder.causality, recipe.bitmask_words
        layers = replica.model.layers if isinstance(replica.model, Transformer) else ()
        window = min(filter(None, (layer.spec.window for layer in layers)), default=None)
        self._prefixes = causality and Prefixes(causality, recipe.block_length, slots, window)
        self._matcher = BatchMatcher(slots, words) if words else None
        self._seconds, self._last_ended = np.zeros(slots), 0.0
        self._batch: list[Array] = []
        self._cache: list[Array] = []

    @property
    def may_run_ahead(self) -> bool:
        """Whether the next call can be made without knowing what the last one did."""
        checked = any(sequence and sequence.constraint for sequence in self.sequences)
        return not (checked or self._unstarted)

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

    @property
    def free(self) -> list[int]:
        return [slot for slot, sequence in enumerate(self.sequences) if not sequence]

    def awaits(self, sequence: Sequence) -> bool:
        """Whether a free slot holds the earlier turns of this sequence's chat."""
        prefixes = self._prefixes
        return bool(prefixes and any(prefixes.continues(sequence.prompt, n) for n in self.free))

    def admit(self, sequence: Sequence, recipe: Recipe) -> None:
        """Gives the sequence a free slot. It starts in the next call."""
        free = self.free
        slot = self._prefixes.best_slot(sequence.prompt, free) if self._prefixes else free[0]
        self.sequences[slot], self._recipes[slot] = sequence, recipe
        self._arrivals.keys[slot] = random_key(sequence.settings.seed, sequence.id, sequence.sample)
        self._seconds[slot], self._prefill[slot] = 0, 0
        self._unstarted.append(slot)
        self._unchunked.discard(slot)
        if self._matcher:
            self._matcher.admit(slot, sequence.constraint, sequence.settings.gen_length)

    def evict(self, sequences: Container[Sequence] = ()) -> None:
        """Frees the slots of these, and of those that were aborted."""
        self.sequences = [
            None if each and (each.aborted or each in sequences) else each
            for each in self.sequences
        ]
        self._unstarted = [slot for slot in self._unstarted if self.sequences[slot]]

    def launch(self, max_steps: int) -> None:
        arrivals = self._starting() if self._unstarted else None
        stepping = self._started | (arrivals.slots if arrivals else False)
        self._queue(arrivals, stepping, 1 if self._unstarted else max_steps)

    def collect(self, usage: Usage) -> list[Output]:
        """Waits for the oldest call's outputs, and frees the slots of the sequences that ended."""
        self.evict()
        batch, steps, padding, _ = report = self._read()
        started = self._started
        self._note_keys(report, started)
        if self._matcher and self._matcher.read(batch, started):
            self._queue(None, started, 0)  # Without a step, so that no output has a refused token.
            batch = (report := self._read()).state
            self._note_keys(report, started)
        usage.calls += 1
        usage.slot_steps += int(steps.max()) * len(steps)
        usage.live_steps += int(steps.sum())
        usage.padding += int(padding.sum())

        due = started & ((steps > 0) | ~batch.running)
        outputs = [self._output(slot, batch) for slot in np.flatnonzero(due).tolist()]
        # Slots are freed last, so that a `should_stop` that raises loses no other output.
        self.evict({output.sequence for output in outputs if output and not output.state.running})
        return [*filter(None, outputs)]

    @property
    def _started(self) -> Bool[np.ndarray, " B"]:
        started = np.array([bool(sequence) for sequence in self.sequences])
        started[self._unstarted] = False
        return started

    def _output(self, slot: int, batch: State) -> Output | None:
        sequence = self.sequences[slot]
        assert sequence
        if batch.running[slot] and not (sequence.streams or sequence.should_stop):
            return None
        state = jax.tree.map(lambda array: array[slot], batch)
        if self._prefill[slot].any():  # The chunks count as part of the first step.
            passes, recomputed = np.outer(self._prefill[slot], np.arange(len(state.passes)) == 0)
            state = state.replace(
                passes=state.passes + passes, recomputed=state.recomputed + recomputed
            )
        if state.canvas.gen_length != sequence.settings.gen_length:
            state = state.cut(sequence.settings.gen_length)
        if state.running and sequence.should_stop and sequence.should_stop(state):
            state = state.replace(status=np.int32(Status.DONE))
        if state.running and not sequence.streams:
            return None
        if sequence.settings.top_logprobs and not state.running:
            # They are too many for every report. A call that is queued leaves them as they are.
            kept = jax.tree.unflatten(jax.tree.structure(self.program.batch), self._batch).state.top
            state = state.replace(top=jax.tree.map(lambda a: np.asarray(a)[slot], kept))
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

    def _note_keys(self, report: Report, started: Bool[np.ndarray, " B"]) -> None:
        """Keeps track of what each slot holds, and of what its chunks have cost."""
        if not self._prefixes:
            return
        state, cached = report.state, report.cached
        assert cached is not None
        for slot in np.flatnonzero(started).tolist():
            self._prefixes.follow(slot, np.asarray(state.response[slot]), cached[slot])
        while self._chunked:
            slot = self._chunked.pop()
            self._prefill[slot] += state.passes[slot, 0], state.recomputed[slot, 0]
        # One NaN spreads to the keys before it too, as 0 * NaN is NaN.
        for slot in np.flatnonzero(state.status == Status.NON_FINITE).tolist():
            self._prefixes.forget(slot)
            self._unchunked.add(slot)  # Or it would fail on the same chunk for ever.

    def _starting(self) -> Arrivals:
        """The sequences that start in this call, on their whole prompts or on a further chunk."""
        sequences = {n: each for n in self._unstarted if (each := self.sequences[n])}
        prompts = {slot: sequence.prompt for slot, sequence in sequences.items()}
        ends, shared = {slot: len(prompt) for slot, prompt in prompts.items()}, None
        if self._prefixes:
            dealt = self._allowances(prompts)
            allowances = {slot: n for slot, n in dealt.items() if slot not in self._unchunked}
            ends, shared = self._prefixes.start({n: prompts[n] for n in dealt}, allowances)
        for slot, end in ends.items():
            self._lay_out(slot, sequences[slot], end)
        self._chunked = [slot for slot, end in ends.items() if end < len(prompts[slot])]
        self._unstarted = [slot for slot in prompts if slot not in ends] + self._chunked
        slots = np.isin(range(len(self.sequences)), [*ends])
        return self._arrivals._replace(slots=slots, recipe=stacked(self._recipes), shared=shared)

    def _allowances(self, prompts: dict[int, list[int]]) -> dict[int, int]:
        """Deals the call's budget to these slots' prompts, in their order."""
        assert self._prefixes
        if not self._chunks:
            return {slot: len(prompt) for slot, prompt in prompts.items()}
        held, needs = {}, {}
        for slot, prompt in prompts.items():
            held[slot] = self._prefixes.held(prompt)
            needs[slot] = len(prompt) - held[slot]
            if len(needs) >= LOOKED_AT and sum(needs.values()) >= self._chunks.tokens:
                break
        others = int(self._started.sum()) * self._recipes[0].block_length
        beside = others if others or self.takes_turns else None
        dealt = {}
        left = budget = self._chunks.budget(max(held.values()), min(needs.values()), beside)
        for slot, needed in needs.items():
            if needed <= left or left > budget // 2:  # A small chunk is not worth its step.
                dealt[slot], left = left, left - min(needed, left)
        return dealt

    def _lay_out(self, slot: int, sequence: Sequence, end: int) -> None:
        arrivals = self._arrivals
        canvas: Any = lay_out(
            [sequence.prompt[:end]],
            sequence.settings.gen_length,
            self._recipes[slot].predictor.mask_id,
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
