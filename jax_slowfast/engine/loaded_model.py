"""A checkpoint on its devices: the weights, the tokenizer, and what the memory has room for."""

import copy
import gc
import time
import weakref
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jax_slowfast.checkpoint.own import OwnCheckpoint
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.config.plugins import described
from jax_slowfast.config.settings import Settings
from jax_slowfast.config.values import COUNT
from jax_slowfast.decoding.canvas import lay_out
from jax_slowfast.decoding.loop import sample
from jax_slowfast.decoding.recipe import build_recipe
from jax_slowfast.decoding.resolve import Resolved, resolve
from jax_slowfast.engine.batch.program import signature
from jax_slowfast.engine.batch.scheduler import context_width_for
from jax_slowfast.engine.constraints.constraint import Constraint
from jax_slowfast.engine.devices.memory import FunctionPlan, MemoryPlan
from jax_slowfast.engine.devices.program_cache import avoid_cached_programs_off_chip_0
from jax_slowfast.engine.devices.replicas import Replicas
from jax_slowfast.engine.likelihood.scorer import Scorer
from jax_slowfast.engine.text.detokenizer import Detokenizer
from jax_slowfast.engine.text.encoder import Encoder
from jax_slowfast.engine.usage import Usage, environment
from jax_slowfast.errors import InputError
from jax_slowfast.models.transformer import Transformer, abstract_model


class CompiledBatch(NamedTuple):
    slots: int
    program: jax.stages.Compiled


class LoadedModel:
    """The weights load when they are first needed."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        dtype: str | None = None,
        mesh: str | None = None,
        batch_size: int | None = None,
        context_length: int | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        architecture = checkpoint.description.architecture
        if isinstance(checkpoint, OwnCheckpoint):
            if (context_length or 0) > checkpoint.description.context_length:
                raise InputError("context_length is above the one that text_model was given")
            mesh = mesh or checkpoint.mesh
            batch_size = checkpoint.batch_size if batch_size is None else batch_size
            plan: MemoryPlan = FunctionPlan.of(checkpoint.network, architecture, dtype, mesh)
        else:
            plan = MemoryPlan.choose(architecture, dtype=dtype, mesh=mesh)
        self.plan = plan.vetted()
        self.dtype = self.plan.dtype
        self.batch_size = None if batch_size is None else COUNT.check("batch_size", batch_size)
        self.most_slots = self.batch_size or (8 if self.plan.platform == "cpu" else 32)
        self.latest: CompiledBatch | None = None
        self.usage = Usage()
        if context_length is None:
            context_length = checkpoint.description.context_length
        else:
            context_length = COUNT.check("context_length", context_length)
        self.context_length: int = context_length
        self.encoder = Encoder(checkpoint, context_length)
        self._slots: dict[tuple[Any, ...], int] = {}
        self._weights: list[weakref.ref[Any]] = []
        """The arrays that `network` held when it was last looked at."""

    @property
    def replicas(self) -> Replicas:
        self.follow_network()
        return self._replicas

    @cached_property
    def _replicas(self) -> Replicas:
        began = time.perf_counter()
        avoid_cached_programs_off_chip_0(self.plan.replicas)
        with jax.core.eval_context():  # The first use may be inside a user's jit.
            models = self.checkpoint.load(self.plan.models)
        self.usage.load_seconds += time.perf_counter() - began
        return Replicas(*models, usage=self.usage)

    @cached_property
    def network(self) -> Transformer:
        """As users see it: the first replica's, or a second copy if that one is stacked."""
        if self.plan.hardware.stacks_layers:
            hardware = replace(self.plan.hardware, stacks_layers=False)
            with jax.core.eval_context():
                (network,) = self.checkpoint.load(replace(self.plan, hardware=hardware).models[:1])
        else:
            network = self.model
        self._weights = [*map(weakref.ref, _arrays_of(network))]
        return network

    @property
    def model(self) -> Any:
        """The `Transformer` that the first replica runs."""
        return self.replicas[0].model

    def with_network(self, network: Transformer) -> Self:
        """A model like this one, on other weights. It runs the same compiled programs."""
        other = copy.copy(self)
        other.usage, other.network = Usage(), network
        other._take_weights()
        return other

    def follow_network(self) -> None:
        """Takes up the changes that were made to `network` in place, as by `nnx.Optimizer`."""
        if "network" in vars(self):
            now = map(id, _arrays_of(self.network))
            if [*now] != [id(reference()) for reference in self._weights]:
                self._take_weights()

    def unload(self) -> None:
        """Frees the weights and the KV cache, so that another model has room."""
        for name in ("_replicas", "scorer", "network"):
            vars(self).pop(name, None)
        self.latest = None
        gc.collect()

    def _take_weights(self) -> None:
        self.checkpoint = self.checkpoint.with_network(self.network)
        self.encoder = Encoder(self.checkpoint, self.context_length)
        if isinstance(self.checkpoint, OwnCheckpoint) and isinstance(self.plan, FunctionPlan):
            self.plan = replace(self.plan, network=self.checkpoint.network)
        self._weights = [*map(weakref.ref, _arrays_of(self.network))]
        for name in ("_replicas", "scorer"):
            vars(self).pop(name, None)

    @cached_property
    def detokenizer(self) -> Detokenizer:
        return Detokenizer(self.checkpoint.tokenizer)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.replicas)

    @property
    def setup(self) -> str:
        """The devices and the batch size, in words, to tell whether two timings compare."""
        mesh, device = self.plan.mesh, self.plan.replicas[0].devices[0].device_kind
        devices = f"{mesh['data']} × {mesh['model']} {device}".removeprefix("1 × 1 ")
        return f"{devices}, batch up to {self.most_slots}"

    def record(self) -> dict[str, Any]:
        """The model, devices and versions, as stats and timings store them."""
        return {
            **environment(),
            "model": self.checkpoint.name,
            "adapter": self.checkpoint.adapter,
            "dtype": self.dtype,
            "quantize": self.checkpoint.quantize,
            "mesh": self.plan.mesh,
        }

    def resolve(self, settings: Settings) -> Resolved:
        """Also refuses settings under which no request could be answered."""
        resolved = resolve(settings, self.checkpoint.conventions)
        resolved.refuse_n()
        self.encoder.check_room(resolved.gen_length)
        self.encoder.variables(resolved)
        Constraint.of(resolved, self.checkpoint.tokenizer)
        self._rehearse(resolved)
        self.check_memory(resolved, longest=0)
        return resolved

    def slots_that_fit(self, batches: Sequence[Resolved], longest: int, reserved: int = 0) -> int:
        """The size, up to `most_slots`, of a batch for each of these settings on one replica.

        `longest` is the longest context, and `reserved` counts the bytes that others need.
        """
        width = context_width_for(longest)
        key = *(signature(build_recipe(settings)) for settings in batches), width, reserved
        if key not in self._slots:
            with self.usage.compiling():
                room = self.plan.capacity - self.plan.weight_bytes - reserved
                needed = partial(self.batch_bytes, batches, width)
                self._slots[key] = bisect_right(range(1, self.most_slots + 1), room, key=needed)
        return self._slots[key]

    def batch_bytes(self, batches: Sequence[Resolved], longest: int, slots: int) -> int:
        """Of a batch for each of these settings, beside the weights that they share."""
        plan, width, recipes = self.plan, context_width_for(longest), map(build_recipe, batches)
        return sum(
            plan.bytes_needed(recipe, width, slots) - plan.weight_bytes for recipe in recipes
        )

    def check_memory(self, settings: Resolved, longest: int, slots: int = 1) -> None:
        if self.slots_that_fit([settings], longest) < slots:
            raise self.plan.shortage(build_recipe(settings), context_width_for(longest), slots)

    def _rehearse(self, settings: Resolved) -> None:
        """Traces the user's registered rules on one layer, so that a mistake shows at once."""
        if not settings.plugins:
            return
        sizes = self.plan.architecture
        model = abstract_model(replace(sizes, layers=sizes.layers[:1]))
        canvas = lay_out([[0]], settings.gen_length, settings.conventions.mask_id)
        try:
            jax.eval_shape(sample, model, build_recipe(settings), canvas)
        except Exception as error:  # The user's code can raise anything.
            names = " with the ".join(settings.plugins)
            raise InputError(f"cannot run the {names}: {described(error)}") from error


def _arrays_of(network: Any) -> list[jax.Array | np.ndarray]:
    """A user's own parameters may hold plain numbers too."""
    return [leaf for leaf in jax.tree.leaves(network) if isinstance(leaf, jax.Array | np.ndarray)]
