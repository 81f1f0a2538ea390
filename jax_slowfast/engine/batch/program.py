"""The one compiled program of a batch: it starts the sequences that arrive, and steps them all.

A streamed step calls it once, so a call must cost the host little. Its arguments are flat lists,
since flattening a model takes milliseconds, and all that the host reads comes back in one array.
"""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from jax_slowfast.decoding import loop
from jax_slowfast.decoding.canvas import Canvas, lay_out
from jax_slowfast.decoding.commit import begin
from jax_slowfast.decoding.forward.kv_cache import KVCache, share_prefixes
from jax_slowfast.decoding.grammar import GrammarOutput, follow
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.decoding.state import State, Status, choose
from jax_slowfast.engine.batch.prefixes import Shared
from jax_slowfast.engine.devices.replicas import Replica
from jax_slowfast.io.process import maps_are_scarce
from jax_slowfast.models.interface import MaskPredictor
from jax_slowfast.models.narrow.formats import INT8
from jax_slowfast.models.sharding import mesh_of, shape_of, sharded
from jax_slowfast.models.transformer import Transformer

KEPT_PROGRAMS = 32
"""On a CPU each holds tens of megabytes, and hundreds of memory maps."""


class BatchShape(NamedTuple):
    slots: int
    context_width: int
    templates: bool = False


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


class Report(NamedTuple):
    """What comes back after every call."""

    state: State
    """Its canvas is only the response, and it lacks what only the loop reads."""
    steps: Int[Any, " B"]
    """Taken in this call."""
    padding: Int[Any, " B"]
    cached: Int[Any, " B"] | None
    """For a causal model, the response position before which the keys and values are final."""

    @classmethod
    def of(cls, before: State, after: State) -> Report:
        responses = jax.tree.map(lambda a: a[:, -after.canvas.gen_length :], after.canvas)
        unread = dict.fromkeys(["latest", "decoding", "grammar", "observed", "top"])
        state = after.replace(canvas=responses, memory=(), **unread)
        cached = getattr(after.decoding, "cached", None)
        return cls(state, after.steps - before.steps, after.padding - before.padding, cached)


def admit_and_run(
    model: MaskPredictor,
    batch: Batch,
    cache: KVCache | None,
    arrivals: Arrivals,
    grammar: GrammarOutput | None,
    occupied: Bool[Array, " B"],
    max_steps: Int[Array, ""],
) -> tuple[Batch, KVCache | None, Report]:
    """Starts the arriving sequences, and steps until any sequence ends, or `max_steps` times."""
    state = _begin_all(arrivals.recipe, arrivals.canvas, arrivals.keys)
    if arrivals.shared:
        assert cache and isinstance(model, Transformer)
        length, frontier = state.canvas.tokens.shape[1], state.decoding
        cache, lengths = share_prefixes(
            model, arrivals.recipe, cache, *arrivals.shared, arrivals.slots, length
        )
        state = state.replace(decoding=frontier._replace(cached=frontier.cached + lengths))
    recipe, before = choose(arrivals.slots, Batch(arrivals.recipe, state), batch)
    if grammar:
        before = recipe.vmap(follow)(before, grammar)
    before = before.replace(status=jnp.where(occupied, before.status, Status.IDLE.value))
    running = jnp.maximum(before.running.sum(), 1)
    state, cache = loop.run(model, recipe, before, cache, max_steps=max_steps, min_running=running)

    batch = Batch(recipe, state)
    if not (mesh := jax.typeof(state.steps).sharding.mesh).empty:
        # The batch is the next call's input, so it must stay whole on every device.
        whole = partial(
            jax.lax.with_sharding_constraint, shardings=jax.NamedSharding(mesh, jax.P())
        )
        batch = whole(batch)
        cache = cache and cache._replace(history=whole(cache.history), written=whole(cache.written))
    return batch, cache, Report.of(before, batch.state)


class Program:
    """`admit_and_run` for one replica and one shape of batch. It holds shapes, and no array."""

    def __init__(self, model: MaskPredictor, recipe: Recipe, shape: BatchShape) -> None:
        def placed(tree: Any) -> Any:
            if mesh := mesh_of(model):
                return sharded(tree, mesh)
            return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), tree)

        self._model, self._options = jax.tree.map(shape_of, model), compiler_options(model)
        arrivals = no_arrivals(recipe.replace(switches=IN_PLACE_SWITCH in self._options), shape)
        state = jax.eval_shape(_begin_all, arrivals.recipe, arrivals.canvas, arrivals.keys)
        self.arrivals: Arrivals = placed(arrivals)
        self.batch: Batch = placed(Batch(arrivals.recipe, state))
        self.cache: KVCache | None = placed(
            jax.eval_shape(loop.init_store, model, recipe, arrivals.canvas)
        )
        words = recipe.bitmask_words
        self.grammar: GrammarOutput | None = (
            placed(GrammarOutput.blank(shape.slots, words)) if words else None
        )
        self._parts, self._report = jax.tree.flatten(jax.eval_shape(Report.of, state, state))
        self.compiled: jax.stages.Compiled | None = None

    def trace(self) -> jax.stages.Traced:
        trees = self._model, self.batch, self.cache, self.arrivals, self.grammar
        leaves, structures = zip(*map(jax.tree.flatten, trees), strict=True)

        # A function of its own, so that JAX forgets the compiled program along with this object.
        def flat(*arguments: Any) -> tuple[list[Array], list[Array], Int[Array, "B n"]]:
            whole = *map(jax.tree.unflatten, structures, arguments), *arguments[len(structures) :]
            batch, cache, report = admit_and_run(*whole)
            words = [_as_words(part) for part in jax.tree.leaves(report)]
            return jax.tree.leaves(batch), jax.tree.leaves(cache), jnp.concatenate(words, 1)

        flat.__name__ = admit_and_run.__name__
        jitted = jax.jit(flat, donate_argnums=2, compiler_options=self._options)
        return jitted.trace(*leaves, np.zeros(self.arrivals.slots.shape, bool), 0)

    def read(self, words: Int[np.ndarray, "B n"]) -> Report:
        parts, start = [], 0
        for like in self._parts:
            is_narrow = like.dtype.itemsize < 4
            end = start + math.prod(like.shape[1:]) * (1 if is_narrow else like.dtype.itemsize // 4)
            part, start = words[:, start:end], end
            part = part.astype(like.dtype) if is_narrow else part.view(like.dtype)
            parts.append(part.reshape(like.shape))
        return jax.tree.unflatten(self._report, parts)


_programs: OrderedDict[Hashable, Program] = OrderedDict()
_programs_lock = threading.Lock()


def program_for(replica: Replica, recipe: Recipe, shape: BatchShape) -> Program:
    """Models that differ only in their weights share one. The least recently used are let go."""
    key = replica.signature, signature(recipe), shape
    with _programs_lock:
        if not (program := _programs.pop(key, None)):
            program = Program(replica.model, recipe, shape)
            kept = len(_programs) // 2 if maps_are_scarce() else KEPT_PROGRAMS - 1
            while len(_programs) > kept:
                _programs.popitem(last=False)
        _programs[key] = program
    return program


def signature(recipe: Recipe) -> Hashable:
    """What two recipes must share to run in one compiled program."""
    numbers, structure = jax.tree.flatten(recipe)
    return structure, tuple((like.shape, like.dtype) for like in map(jax.typeof, numbers))


IN_PLACE_SWITCH = "xla_gpu_copy_insertion_use_region_analysis"
"""With it, the branches of a switch update the KV cache in place. One switch makes the GPU wait for
the host once, where a loop for each size of pass would make it wait at each."""


def compiler_options(model: MaskPredictor) -> dict[str, Any]:
    if not (isinstance(model, Transformer) and model.hardware.platform == "gpu"):
        return {}
    graphs = ["FUSION", "CUBLAS", "CUBLASLT", "CUDNN", "CUSTOM_CALL"]
    graphs += ["WHILE", "CONDITIONAL"] if model.hardware.loops_in_graphs else []
    return {
        IN_PLACE_SWITCH: True,
        # Above 80% of a GPU's memory, XLA would rematerialise matmuls to save a few megabytes.
        "xla_disable_hlo_passes": "rematerialization",
        # XLA would tune dozens of kernels for each size of pass. Only int8 needs them, to widen
        # its weights inside the product.
        "xla_gpu_enable_triton_gemm": INT8 in dict(model.architecture.formats).values(),
        # To merge the products for queries, keys and values, it would copy their weights.
        "xla_gpu_dot_merger_threshold_mb": 0,
        "xla_gpu_enable_command_buffer": ",".join(graphs),
    }


def no_arrivals(recipe: Recipe, shape: BatchShape) -> Arrivals:
    """On the host, for a runner to fill in."""
    slots = shape.slots
    canvas = lay_out([[]] * slots, recipe.gen_length, 0, context_width=shape.context_width)
    return Arrivals(
        slots=np.zeros(slots, bool),
        recipe=stacked([recipe] * slots),
        canvas=canvas.replace(given=np.zeros_like(canvas.real) if shape.templates else None),
        keys=np.zeros((slots, 2), np.uint32),
        shared=Shared.nothing(slots) if recipe.decoder.causality else None,
    )


def stacked(recipes: list[Recipe]) -> Recipe:
    """One recipe with each sequence's own numbers, made on the host."""

    def stack(*numbers: Any) -> Any:
        like = jax.typeof(numbers[0])
        return jnp.stack(numbers) if is_key(like) else np.array(numbers, like.dtype)

    return jax.tree.map(stack, *recipes).replace(per_sequence=True)


def is_key(like: Any) -> bool:
    """A user's sampler may hold random keys, for which NumPy has no dtype."""
    return jnp.issubdtype(like.dtype, jax.dtypes.prng_key)


@jax.jit
def _begin_all(recipe: Recipe, canvas: Canvas, keys: UInt32[Array, "B 2"]) -> State:
    return recipe.vmap(begin)(canvas, keys)


def _as_words(array: Array) -> Int[Array, "B n"]:
    if array.dtype.itemsize < 4:
        return array.astype(jnp.int32).reshape(len(array), -1)
    return jax.lax.bitcast_convert_type(array, jnp.int32).reshape(len(array), -1)
