"""The engine, through which the library, files, the server and the chat all answer requests."""

from collections.abc import Hashable
from functools import partial
from typing import Self

from jax_slowfast.config.settings import Settings
from jax_slowfast.config.values import LONGEST
from jax_slowfast.decoding.resolve import Resolved
from jax_slowfast.engine.batch.scheduler import Scheduler, context_width_for
from jax_slowfast.engine.loaded_model import CompiledBatch, LoadedModel
from jax_slowfast.engine.request import Customised, Request
from jax_slowfast.engine.sequence import Output, Sequence


class Engine:
    """Encodes requests, sizes and compiles a batch for them, and ends each at its stop strings.

    `settings` choose the program, and a request may differ from them as far as `Scheduler` allows.
    The batch is sized by the requests that are there at the first `step`, and made anew if a later
    one needs more. A caller that must not compile later uses `reserve`.
    """

    def __init__(self, model: LoadedModel, settings: Settings, *, longest: int = 0) -> None:
        """`longest` is the longest context to come, if that is known."""
        self.model, self.settings = model, model.resolve(settings)
        self._longest, self._requests, self._slots = longest, 0, 0
        self._needs = {"templates": False, "constraints": False, "steerable": False}
        self._scheduler: Scheduler | None = None
        self._is_reserved, self._known_to_fit = False, 0
        self._unplaced: list[Sequence] = []
        """Those that the batch was not made for. They wait until it is empty."""

    def reserve(self, longest: int, slots: int, requests: int = LONGEST, **needs: bool) -> None:
        """Compiles now, for at most `requests` at a time. `needs` are those of `Scheduler`."""
        self._longest, self._slots, self._requests = longest, slots, requests
        self._needs, self._is_reserved = self._needs | needs, True
        self._make_batch()

    def add_request(
        self, request: Request, index: int = 0, *, raw: bool = False, streams: bool = False
    ) -> Sequence:
        """Queues a request, or raises `InputError`. Its outputs name the sequence."""
        self._requests += 1
        sequence = self.encode(request, index, raw=raw, streams=streams)
        self.add(sequence)
        return sequence

    def encode(
        self,
        request: Request,
        index: int = 0,
        settings: Resolved | None = None,
        *,
        raw: bool = False,
        streams: bool = False,
    ) -> Sequence:
        """Tokenises a request without queueing it, for a caller that must add several or none."""
        model, settings = self.model, settings or self.settings
        if isinstance(request, Customised):
            settings = settings.override(request.changes)
        sequence = model.encoder.sequence(request, index, settings, raw=raw)
        if sequence.context_length > self._known_to_fit:
            model.check_memory(self.settings, sequence.context_length)
            self._known_to_fit = context_width_for(sequence.context_length)
        sequence.streams = streams
        if sequence.ends_at_a_stop:
            sequence.should_stop = partial(model.detokenizer.has_stopped, sequence)
        return sequence

    def add(self, sequence: Sequence, owner: Hashable = None) -> None:
        """Queues an encoded sequence. After `reserve` any thread may, and owners share slots."""
        if self._scheduler and (self._is_reserved or self._scheduler.has_room_for(sequence)):
            self._scheduler.add(sequence, owner)
        else:
            self._unplaced.append(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Gives the sequence no more outputs, and frees its slot. Any thread may call it."""
        sequence.aborted = True

    def step(self, max_steps: int = LONGEST, *, takes_turns: bool = False) -> list[Output]:
        """Runs until a sequence ends, for one step while any streams, or for `max_steps`."""
        if self._unplaced and not (self._scheduler and self._scheduler.has_work):
            self._grow()
        return self._scheduler.step(max_steps, takes_turns) if self._scheduler else []

    def accepts(self, settings: Resolved) -> bool:
        """Whether a request with these settings would run in the reserved program."""
        assert self._scheduler
        return self._scheduler.accepts(settings)

    def restart(self) -> None:
        """Drops every sequence, for after a step that failed. Nothing is compiled anew."""
        self._make_batch()

    @property
    def waiting(self) -> int:
        return len(self._unplaced) + (self._scheduler.waiting if self._scheduler else 0)

    @property
    def running(self) -> int:
        return self._scheduler.running if self._scheduler else 0

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Leaves the KV cache and the compiled program for the model's next engine."""
        if self._scheduler:
            self._scheduler.close()

    def _grow(self) -> None:
        model, sequences = self.model, self._unplaced
        self._longest = max(self._longest, *(sequence.context_length for sequence in sequences))
        self._needs["templates"] |= any(sequence.template for sequence in sequences)
        self._needs["constraints"] |= any(sequence.constraint for sequence in sequences)
        self._requests = max(self._requests, len(sequences))
        # Fewer for a short input. Powers of two make hits in the compilation cache likely.
        share = (self._requests - 1) // len(model.plan.replicas)
        slots = min(model.most_slots, 1 << share.bit_length())
        if model.batch_size and not self._scheduler:
            model.check_memory(self.settings, self._longest, slots)
        self._slots = min(slots, model.slots_that_fit([self.settings], self._longest))
        scheduler, self._unplaced = self._make_batch(), []
        for sequence in sequences:
            scheduler.add(sequence)

    def _make_batch(self) -> Scheduler:
        if self._scheduler:
            self._scheduler.close()
        self._scheduler = Scheduler(
            self.model.replicas,
            self.settings,
            context_width=context_width_for(self._longest),
            slots=self._slots,
            most_replicas=-(-self._requests // self._slots),
            **self._needs,
        )
        compiled = self._scheduler.runners[0].program.compiled
        assert compiled
        self.model.latest = CompiledBatch(self._slots, compiled)
        return self._scheduler
