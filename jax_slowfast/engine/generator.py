"""Answers a stream of requests with one checkpoint.

A `Request` is encoded as a `Sequence`, which the scheduler runs in a slot of the batch, and its
last state is decoded as a `Result`. The generator sizes that batch to the input and the memory.
"""

import copy
import gc
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import jax

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.config.settings import Settings, refuse_n
from jax_slowfast.config.values import COUNT
from jax_slowfast.decoding.model_settings import for_model
from jax_slowfast.decoding.recipe import build_recipe
from jax_slowfast.engine.constraints import Constraint
from jax_slowfast.engine.detokenizer import Detokenizer
from jax_slowfast.engine.encoder import Encoder
from jax_slowfast.engine.environment import environment
from jax_slowfast.engine.estimates import Estimate
from jax_slowfast.engine.memory import MemoryPlan
from jax_slowfast.engine.program_cache import avoid_cached_programs_off_chip_0
from jax_slowfast.engine.rehearsal import rehearse
from jax_slowfast.engine.replicas import Engine
from jax_slowfast.engine.request import (
    Continuation,
    Frame,
    Likelihood,
    Request,
    Result,
    settings_of,
)
from jax_slowfast.engine.scheduler import CONTEXT_WIDTHS, Scheduler, context_width_for
from jax_slowfast.engine.scorer import Scorer
from jax_slowfast.engine.sequence import Output, Own, Sequence, random_key
from jax_slowfast.engine.usage import Usage
from jax_slowfast.errors import InputError
from jax_slowfast.models.transformer import Transformer

READ_AHEAD = 256
"""Requests read at a time, for each slot. It bounds memory on an endless input."""


class CompiledBatch(NamedTuple):
    slots: int
    program: jax.stages.Compiled


class _Needs(NamedTuple):
    """What the sequences so far ask of a scheduler."""

    width: int
    templates: bool
    constraints: bool


class Generator:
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
        self.plan = MemoryPlan.choose(checkpoint.description.architecture, dtype=dtype, mesh=mesh)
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
        self._largest_batches: dict[tuple[Settings, int], int] = {}
        self._weights: list[weakref.ref[Any]] = []
        """The arrays that `network` held when it was last looked at."""

    @property
    def engine(self) -> Engine:
        self.follow_network()
        return self._engine

    @cached_property
    def _engine(self) -> Engine:
        began = time.perf_counter()
        avoid_cached_programs_off_chip_0(self.plan.replicas)
        with jax.core.eval_context():  # The first use may be inside a user's jit.
            models = self.checkpoint.load(self.plan.models)
        self.usage.load_seconds += time.perf_counter() - began
        return Engine(*models, usage=self.usage)

    @cached_property
    def network(self) -> Transformer:
        """As users see it: the first replica's, or a second copy if that one is stacked."""
        if self.plan.hardware.stacks_layers:
            hardware = replace(self.plan.hardware, stacks_layers=False)
            with jax.core.eval_context():
                (network,) = self.checkpoint.load(replace(self.plan, hardware=hardware).models[:1])
        else:
            network = self.model
        self._weights = [*map(weakref.ref, jax.tree.leaves(network))]
        return network

    @property
    def model(self) -> Any:
        """The `Transformer` that the first replica runs."""
        return self.engine.replicas[0].model

    def with_network(self, network: Transformer) -> "Generator":
        """A generator like this one, on other weights. It runs the same compiled programs."""
        other = copy.copy(self)
        other.usage, other.network = Usage(), network
        other._take_weights()
        return other

    def follow_network(self) -> None:
        """Takes up the changes that were made to `network` in place, as by `nnx.Optimizer`."""
        if "network" in vars(self):
            now = map(id, jax.tree.leaves(self.network))
            if [*now] != [id(each()) for each in self._weights]:
                self._take_weights()

    def unload(self) -> None:
        """Frees the weights and the KV cache, so that another model has room."""
        for name in ("_engine", "scorer", "network"):
            vars(self).pop(name, None)
        self.latest = None
        gc.collect()

    def _take_weights(self) -> None:
        self.checkpoint = self.checkpoint.with_network(self.network)
        self.encoder = Encoder(self.checkpoint, self.context_length)
        self._weights = [*map(weakref.ref, jax.tree.leaves(self.network))]
        for name in ("_engine", "scorer"):
            vars(self).pop(name, None)

    @cached_property
    def detokenizer(self) -> Detokenizer:
        return Detokenizer(self.checkpoint.tokenizer)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.engine)

    @property
    def read_ahead(self) -> int:
        return READ_AHEAD * self.most_slots * len(self.plan.replicas)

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

    def check(self, settings: Settings) -> None:
        """Refuses settings under which no request could be answered."""
        refuse_n(settings)
        for_model(settings, self.checkpoint.conventions)
        self.encoder.check_room(settings.gen_length)
        Constraint.of(settings, self.checkpoint.tokenizer)
        rehearse(settings, self.checkpoint.conventions, self.plan.architecture)
        if not self._largest_batch(settings, CONTEXT_WIDTHS[0]):
            raise self._shortage(settings, CONTEXT_WIDTHS[0], slots=1)

    def generate_many(
        self,
        requests: Iterable[Request | InputError],
        settings: Settings,
        *,
        raw: bool = False,
        own: Own | None = None,
        longest: int = 0,
    ) -> Iterator[Result]:
        """Yields each result as it is ready, which is not the input's order: see `Result.index`.

        A request that cannot be answered, or an error in its place, gives a result with an `error`,
        and the others go on. One program serves them all, unless a prompt far down the input is
        longer than all before it. To rule that out, give the `longest` context.
        """
        prepared = self._prepare(requests, settings, raw, own)
        for each in self._run(prepared, settings, own, longest):
            yield each if isinstance(each, Result) else self.detokenizer.result(each)

    def stream(
        self, request: Request, settings: Settings, *, raw: bool, own: Own | None = None
    ) -> Iterator[Frame | Result]:
        """A frame after each step or, for a request that cannot start, a result with the error."""
        prepared = self._prepare([request], settings, raw, own, streams=True)
        for each in self._run(prepared, settings, own):
            yield from [each] if isinstance(each, Result) else self.detokenizer.frames(each)

    def score_many(
        self, requests: Iterable[Continuation], settings: Settings
    ) -> Iterator[Likelihood]:
        """As `generate_many`, for likelihoods. Of the settings, only the seed, guidance and a
        block-causal model's `block_length` matter.
        """
        self.follow_network()
        failed, conventions = [], self.checkpoint.conventions
        block_length = for_model(settings, conventions).block_length

        def estimates() -> Iterator[Estimate]:
            for index, request in enumerate(requests):
                try:
                    parts = self.encoder.continuation(request)
                except InputError as error:
                    failed.append(Likelihood.failure(index, request.id_or(index), error))
                    continue
                key = random_key(settings.seed, request.id_or(index))
                yield Estimate(
                    index,
                    request.id_or(index),
                    parts,
                    conventions,
                    request.draws,
                    key,
                    block_length,
                )

        yield from self.scorer.run(estimates(), settings.cfg_scale or None)
        yield from failed

    def longest_context(self, requests: Iterable[Request], settings: Settings, *, raw: bool) -> int:
        """The most tokens in a prompt and suffix, among the requests that can be answered."""
        prepared = self._prepare(requests, settings, raw)
        return max((s.context_length for s in prepared if isinstance(s, Sequence)), default=0)

    def _prepare(
        self,
        requests: Iterable[Request | InputError],
        settings: Settings,
        raw: bool,
        own: Own | None = None,
        streams: bool = False,
    ) -> Iterator[Sequence | Result]:
        """Each request as a sequence, or as a result that says why it cannot run."""
        for index, request in enumerate(requests):
            if isinstance(request, InputError):
                yield Result.failure(index, index, request)
                continue
            try:
                if (asked := settings_of(request, settings)) is not settings:
                    for_model(asked, self.checkpoint.conventions)
                sequence = self.encoder.sequence(request, index, asked, raw=raw)
                if not self._largest_batch(
                    settings, width := context_width_for(sequence.context_length)
                ):
                    raise self._shortage(settings, width, slots=1)
            except InputError as error:
                yield Result.failure(index, request.id_or(index), error, request.sample)
                continue
            sequence.own, sequence.streams = own or {}, streams
            if sequence.ends_at_a_stop:
                sequence.should_stop = partial(self.detokenizer.has_stopped, sequence)
            yield sequence

    def _run(
        self,
        prepared: Iterator[Sequence | Result],
        settings: Settings,
        own: Own | None,
        longest: int = 0,
    ) -> Iterator[Output | Result]:
        """Feeds the sequences to a scheduler, which is replaced when one needs more of it."""
        self.check(settings)
        scheduler, slots, needs = None, 0, _Needs(0, False, False)
        with ExitStack() as stack:
            while window := list(islice(prepared, self.read_ahead)):
                sequences = [each for each in window if isinstance(each, Sequence)]
                longest = max([longest, *(each.context_length for each in sequences)])
                width = context_width_for(longest)
                slots = slots or self._slots(settings, width, len(window))
                yield from (each for each in window if isinstance(each, Result))
                made_for = needs
                needs = _Needs(
                    width,
                    needs.templates or any(each.template for each in sequences),
                    needs.constraints or any(each.constraint for each in sequences),
                )
                if sequences and not (scheduler and made_for == needs):
                    yield from scheduler.drain() if scheduler else ()
                    stack.close()
                    scheduler = self._scheduler(settings, own, needs, slots, len(window))
                    stack.enter_context(scheduler)
                yield from scheduler.feed(sequences) if scheduler else ()
            yield from scheduler.drain() if scheduler else ()

    def _slots(self, settings: Settings, width: int, requests: int) -> int:
        """Fewer for a short input. Powers of two make hits in the compilation cache likely."""
        slots = min(self.most_slots, 1 << ((requests - 1) // len(self.plan.replicas)).bit_length())
        if self.batch_size and self._largest_batch(settings, width) < slots:
            raise self._shortage(settings, width, slots)
        return slots

    def _scheduler(
        self, settings: Settings, own: Own | None, needs: _Needs, slots: int, requests: int
    ) -> Scheduler:
        slots = min(slots, self._largest_batch(settings, needs.width))
        scheduler = Scheduler(
            self.engine,
            self.checkpoint.conventions,
            settings,
            context_width=needs.width,
            slots=slots,
            own=own,
            templates=needs.templates,
            constraints=needs.constraints,
            replicas=-(-requests // slots),
        )
        self.latest = CompiledBatch(slots, next(iter(scheduler.runners.values())).program)
        return scheduler

    def _largest_batch(self, settings: Settings, width: int) -> int:
        """How many sequences a replica has memory for, with contexts of this width."""
        if (key := (settings, width)) not in self._largest_batches:
            recipe = build_recipe(settings, self.checkpoint.conventions)
            with self.usage.compiling():
                self._largest_batches[key] = self.plan.largest_batch(recipe, width)
        return self._largest_batches[key]

    def _shortage(self, settings: Settings, width: int, slots: int) -> InputError:
        return self.plan.shortage(build_recipe(settings, self.checkpoint.conventions), width, slots)
