"""One replica's batch: slots that each hold a sequence, and the one program that runs them."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_slowfast.decoding import loop
from jax_slowfast.decoding.canvas import Canvas, lay_out
from jax_slowfast.decoding.commit import begin, follow
from jax_slowfast.decoding.constraints import Verdict
from jax_slowfast.decoding.kv_cache import copy_prefixes
from jax_slowfast.decoding.state import State, Status, choose
from jax_slowfast.engine.constraints import Referee
from jax_slowfast.engine.prefixes import Prefixes, Shared
from jax_slowfast.engine.sequence import Output, Sequence, random_key
from jax_slowfast.models.sharding import mesh_of, sharded
from jax_slowfast.models.transformer import Transformer

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Int, UInt32

    from jax_slowfast.decoding.kv_cache import KVCache
    from jax_slowfast.decoding.recipe import Recipe
    from jax_slowfast.engine.replicas import Replica
    from jax_slowfast.engine.usage import Usage
    from jax_slowfast.models.interface import MaskPredictor


class Batch(NamedTuple):
    """What stays on the device between calls, beside the KV cache."""

    recipe: Recipe
    state: State


class Arrivals(NamedTuple):
    """The sequences that start in this call, each at its slot."""

    slots: Bool[Any, " B"]
    recipe: Recipe
    canvas: Canvas
    keys: UInt32[Any, "B 2"]
    shared: Shared | None
    """None for a bidirectional model, where no two prompts have the same keys and values."""


class Progress(NamedTuple):
    """What comes back after every call."""

    status: Int[Any, " B"]
    steps: Int[Any, " B"]
    """Taken in this call."""
    padding: Int[Any, ""]
    final: Int[Any, "B G"] | None
    """For the automata: the response's tokens that can no longer change, and -1 elsewhere."""


def admit_and_run(
    model: MaskPredictor,
    batch: Batch,
    cache: KVCache | None,
    arrivals: Arrivals,
    verdict: Verdict | None,
    occupied: Bool[Array, " B"],
    max_steps: Int[Array, ""],
) -> tuple[Batch, KVCache | None, Progress, Canvas]:
    """Starts the arriving sequences, and steps until any sequence ends, or `max_steps` times."""
    state = _begin_all(arrivals.recipe, arrivals.canvas, arrivals.keys)
    if arrivals.shared:
        assert state.frontier and cache and isinstance(model, Transformer)
        sources, lengths = arrivals.shared
        state = state.replace(
            frontier=state.frontier._replace(cached=state.frontier.cached + lengths)
        )
        copied = lengths * (sources != jnp.arange(len(sources)))
        cache = copy_prefixes(model, cache, sources, copied, state.canvas.tokens.shape[1])
    recipe, before = choose(arrivals.slots, Batch(arrivals.recipe, state), batch)
    if verdict:
        before = recipe.vmap(follow)(before, verdict)
    before = before.replace(status=jnp.where(occupied, before.status, Status.IDLE.value))
    running = before.running.sum()
    state, cache = loop.run(model, recipe, before, cache, max_steps=max_steps, min_running=running)

    batch = Batch(recipe, state)
    if not (mesh := jax.typeof(state.steps).sharding.mesh).empty:
        # The batch is the next call's input, so it must stay whole on every device.
        batch = jax.lax.with_sharding_constraint(batch, jax.NamedSharding(mesh, jax.P()))
    final = jnp.where(state.open, -1, state.response) if verdict else None
    padding = (state.padding - before.padding).sum()
    progress = Progress(state.status, state.steps - before.steps, padding, final)
    return batch, cache, progress, jax.tree.map(lambda a: a[:, -recipe.gen_length :], state.canvas)


_program = jax.jit(admit_and_run, donate_argnames="cache")
# Above 80% of a GPU's memory, XLA would rematerialise matmuls to save a few megabytes.
_program_on_a_gpu = jax.jit(
    admit_and_run,
    donate_argnames="cache",
    compiler_options={"xla_disable_hlo_passes": "rematerialization"},
)


class Runner:
    """Keeps a replica's batch on the device. Until `start`, the model may be abstract shapes."""

    def __init__(
        self,
        model: MaskPredictor,
        recipe: Recipe,
        context_width: int,
        slots: int,
        templates: bool = False,
    ) -> None:
        self.model, self.sequences = model, list[Sequence | None]([None] * slots)
        self._mesh = mesh_of(model)
        canvas = lay_out([[]] * slots, recipe.gen_length, 0, context_width=context_width)
        canvas = canvas.replace(given=np.zeros_like(canvas.real) if templates else None)
        self._recipes = [recipe] * slots
        recipes = _stacked(self._recipes)
        keys = np.zeros((slots, 2), np.uint32)
        self._prefixes = recipe.causality and Prefixes(recipe.causality, recipe.block_length, slots)
        shared = Shared.nothing(slots) if self._prefixes else None
        self._arrivals = Arrivals(np.zeros(slots, bool), recipes, canvas, keys, shared)
        """Its `slots` are those whose sequences have yet to start."""
        self._seconds = np.zeros(slots)
        state = jax.eval_shape(_begin_all, recipes, canvas, keys)
        self._batch: Batch = self._placed(Batch(recipes, state))
        self._no_arrivals: Arrivals = self._placed(self._arrivals)
        self._referee = Referee(slots, recipe.constraint_words) if recipe.constraint_words else None
        self._no_verdict: Verdict | None = self._placed(self._referee and self._referee.blank())
        self.cache: KVCache | None = self._placed(
            jax.eval_shape(loop.init_store, model, recipe, canvas)
        )

    def trace(self) -> jax.stages.Traced:
        occupied = self._arrivals.slots
        arguments = self._batch, self.cache, self._no_arrivals, self._no_verdict, occupied, 0
        on_a_gpu = isinstance(self.model, Transformer) and self.model.hardware.platform == "gpu"
        return (_program_on_a_gpu if on_a_gpu else _program).trace(self.model, *arguments)

    def start(self, program: jax.stages.Compiled, replica: Replica) -> None:
        """Allocates the batch. It reuses the replica's spare KV cache, or frees that first."""

        def zeros(like: jax.ShapeDtypeStruct) -> Array:
            return jnp.zeros(like.shape, like.dtype, device=like.sharding)

        def from_host(like: jax.ShapeDtypeStruct) -> Array:
            """Unlike `zeros`, this compiles nothing."""
            if _is_key(like):
                return zeros(like)
            return jax.device_put(np.zeros(like.shape, like.dtype), like.sharding)

        fits = jax.tree.map(np.shape, replica.spare_cache) == jax.tree.map(np.shape, self.cache)
        spare, replica.spare_cache = replica.spare_cache if fits else None, None
        self.program, self.cache = program, spare or jax.tree.map(zeros, self.cache)
        kept = self._batch, self._no_arrivals, self._no_verdict
        self._batch, self._no_arrivals, self._no_verdict = jax.tree.map(from_host, kept)

    def admit(self, sequence: Sequence, recipe: Recipe) -> None:
        """Gives the sequence a free slot. It starts in the next call."""
        free, arrivals = [n for n, each in enumerate(self.sequences) if not each], self._arrivals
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
        if self._referee:
            self._referee.admit(slot, sequence.constraint, sequence.settings.gen_length)

    def drop_aborted(self) -> None:
        self.sequences = [None if each and each.aborted else each for each in self.sequences]

    def advance(self, max_steps: int) -> None:
        """Runs the program, and waits for it."""
        began, occupied = time.perf_counter(), np.array([bool(each) for each in self.sequences])
        arrivals, waiting = self._no_arrivals, self._arrivals.slots
        waiting &= occupied
        if waiting.any():
            arrivals = self._starting()
            waiting &= ~arrivals.slots
            occupied &= ~waiting
            max_steps = 1 if waiting.any() else max_steps
        self._progress = self._call(arrivals, occupied, max_steps)
        if self._referee and self._referee.read(self._progress.status, self._progress.final):
            # Without a step, so that `collect` never sees a token that was refused.
            status = self._call(self._no_arrivals, occupied, 0).status
            self._progress = self._progress._replace(status=status)
        self._seconds += time.perf_counter() - began

    def collect(self, usage: Usage) -> list[Output]:
        """The latest call's outputs. It frees the slots of the sequences that have ended."""
        status, steps, padding, _ = self._progress
        running = (status == Status.RUNNING) | self._arrivals.slots
        if self._prefixes:  # One NaN spreads to the keys before it too, as 0 * NaN is NaN.
            for slot in np.flatnonzero(status == Status.NON_FINITE).tolist():
                self._prefixes.forget(slot)
        usage.calls += 1
        usage.slot_steps += int(steps.max()) * len(steps)
        usage.live_steps += int(steps.sum())
        usage.padding += int(padding)

        self.drop_aborted()
        reported = {
            slot: each
            for slot, each in enumerate(self.sequences)
            if each and (not running[slot] or (steps[slot] and (each.streams or each.should_stop)))
        }
        if not reported:
            return []
        batch = self._batch.state.replace(canvas=self._responses, memory=(), latest=None, lead=None)
        streams = any(each.streams for each in reported.values())
        batch = jax.device_get(batch if streams else batch.replace(record=None))
        outputs = []
        for slot, sequence in reported.items():
            state = jax.tree.map(lambda array, slot=slot: array[slot].copy(), batch)
            state = state.cut(sequence.settings.gen_length)
            if state.running and sequence.should_stop and sequence.should_stop(state):
                state = state.replace(status=np.int32(Status.DONE))
            if sequence.streams or not state.running:
                outputs.append(Output(sequence, state, float(self._seconds[slot])))
                self._seconds[slot] = 0
        # Slots are freed last, so that a `should_stop` that raises loses no other output.
        ended = {output.sequence for output in outputs if not output.state.running}
        self.sequences = [None if each in ended else each for each in self.sequences]
        return outputs

    def _call(self, arrivals: Arrivals, occupied: Bool[np.ndarray, " B"], steps: int) -> Progress:
        verdict = self._referee.verdict() if self._referee else None
        cache, self.cache = self.cache, None  # It is donated, so a call that fails has used it up.
        self._batch, self.cache, progress, self._responses = self.program(
            self.model, self._batch, cache, arrivals, verdict or self._no_verdict, occupied, steps
        )
        return jax.device_get(progress)

    def _starting(self) -> Arrivals:
        arrivals = self._arrivals._replace(recipe=_stacked(self._recipes))
        if not self._prefixes:
            return arrivals._replace(slots=arrivals.slots.copy())
        prompts = {
            n: each.prompt for n, each in enumerate(self.sequences) if each and arrivals.slots[n]
        }
        slots, shared = self._prefixes.start(prompts)
        return arrivals._replace(slots=np.isin(range(len(self.sequences)), slots), shared=shared)

    def _placed(self, tree: Any) -> Any:
        """Its arrays' shapes, each with its place on the model's devices."""
        if self._mesh:
            return sharded(tree, self._mesh)
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), tree)


def _stacked(recipes: list[Recipe]) -> Recipe:
    """One recipe with each sequence's own numbers, made on the host."""

    def stack(*numbers: Any) -> Any:
        like = jax.typeof(numbers[0])
        return jnp.stack(numbers) if _is_key(like) else np.array(numbers, like.dtype)

    return jax.tree.map(stack, *recipes).replace(per_sequence=True)


def _is_key(like: Any) -> bool:
    """A user's sampler may hold random keys, for which NumPy has no dtype."""
    return jnp.issubdtype(like.dtype, jax.dtypes.prng_key)


@jax.jit
def _begin_all(recipe: Recipe, canvas: Canvas, keys: UInt32[Array, "B 2"]) -> State:
    return recipe.vmap(begin)(canvas, keys)
