"""Continuous batching: sequences join and leave a running batch between steps."""

from collections import Counter
from collections.abc import Hashable
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Self

from jax_slowfast.config.values import LONGEST
from jax_slowfast.decoding.grammar import WORD
from jax_slowfast.decoding.head.steering import with_room_to_steer
from jax_slowfast.decoding.recipe import Recipe, build_recipe
from jax_slowfast.decoding.resolve import Resolved
from jax_slowfast.engine.batch.chunks import Chunks
from jax_slowfast.engine.batch.program import BatchShape, signature
from jax_slowfast.engine.batch.queue import Queue, Ticket
from jax_slowfast.engine.batch.runner import Runner
from jax_slowfast.engine.devices.replicas import Replicas
from jax_slowfast.engine.sequence import Output, Sequence
from jax_slowfast.errors import InputError
from jax_slowfast.models.functions import hardware_of
from jax_slowfast.models.tiles import round_up
from jax_slowfast.models.transformer import Transformer

STOP_CHECK_STEPS = 2
"""Steps between calls of a sequence's `should_stop`. As many more are under way meanwhile."""
CONTEXT_WIDTHS = (64, 256, 512, 1024, 1536, 2048)


def context_width_for(length: int) -> int:
    """The length bucket for a prompt and suffix. Few mean more compilation cache hits."""
    return next((width for width in CONTEXT_WIDTHS if length <= width), round_up(length, 1024))


class Scheduler:
    """Runs sequences on a model's replicas, which take them from one queue.

    It compiles once, when it is made. `settings` fix the shapes and the code: the longest response,
    the sampler, the cache and so on. A sequence may differ from them in any traced number, and may
    have a shorter response. Any thread may add a sequence, or mark one as aborted, which takes
    effect once the queued calls have ended. `max_steps` bounds that wait. If it is `chunked`, a
    causal model computes long prompts over several calls, so that the other sequences go on.
    """

    def __init__(
        self,
        replicas: Replicas,
        settings: Resolved,
        *,
        context_width: int,
        slots: int,
        templates: bool = False,
        constraints: bool = False,
        steerable: bool = False,
        chunked: bool = False,
        most_replicas: int | None = None,
    ) -> None:
        self.context_width, self.gen_length = context_width, settings.gen_length
        self.templates = templates
        """Whether its sequences may have templates. Without, the loop does no work for them."""
        self.constraints = constraints or bool(settings.constraint)
        """The same, for a regex or a schema."""
        self.steerable = steerable
        """Whether its sequences may each have their own `ban`, `logit_bias` and `min_length`."""
        self._usage, self._hardware = replicas.usage, hardware_of(replicas[0].model)
        recipe = self._recipe(settings)
        self._signature = signature(recipe)
        self._waiting, self._admitted = Queue(), list[Ticket]()
        shape, model, chunks = BatchShape(slots, context_width, templates), replicas[0].model, None
        if chunked and isinstance(model, Transformer):
            chunks = Chunks.of(model.hardware, model.architecture.width, recipe.block_length)
        with self._usage.compiling():
            self.runners = [
                Runner(each, recipe, shape, chunks) for each in replicas[:most_replicas]
            ]
        self._unallocated = [*self.runners]
        new = {
            runner.replica: runner.program for runner in self.runners if not runner.program.compiled
        }
        title = f"the sampling loop for {slots} × {context_width + self.gen_length} positions"
        compiled = replicas.compile(
            title, {replica: program.trace for replica, program in new.items()}
        )
        for program, executable in zip(new.values(), compiled, strict=True):
            program.compiled = executable

    def add(self, sequence: Sequence, owner: Hashable = None) -> None:
        """Queues a sequence. Owners share the slots, and each one's sequences start in order."""
        sequence.check()
        if not self.has_room_for(sequence):
            raise InputError("this scheduler was not made for such a prompt, template or pattern")
        if (length := sequence.settings.gen_length) > self.gen_length:
            raise InputError(f"gen_length {length} is above this scheduler's {self.gen_length}")
        recipe = self._recipe(sequence.settings)
        if signature(recipe) != self._signature:
            raise InputError(
                "these settings need another program than this scheduler's: the sampler, cache, "
                "confidence, block_length, suffix_window, speculate, the use of guidance or "
                "steering, and static settings such as refresh_ratio must all be the same"
            )
        self._waiting.add(Ticket(sequence, recipe, owner))

    def accepts(self, settings: Resolved) -> bool:
        """Whether these settings run in this scheduler's program."""
        return signature(self._recipe(settings)) == self._signature

    def has_room_for(self, sequence: Sequence) -> bool:
        return (
            sequence.context_length <= self.context_width
            and (self.templates or not sequence.template)
            and (self.constraints or not sequence.constraint)
        )

    @property
    def waiting(self) -> int:
        """How many sequences have no slot yet."""
        return len(self._waiting)

    @property
    def running(self) -> int:
        return sum(bool(sequence) for runner in self.runners for sequence in runner.sequences)

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    def step(self, max_steps: int = LONGEST, takes_turns: bool = False) -> list[Output]:
        """Fills the free slots and runs every replica, until one of them has something to report.

        That is when a sequence ends, after each step while one streams, or after `max_steps`. The
        device is left with work to do while the caller handles the outputs. A batch that
        `takes_turns` with another keeps its chunks small.
        """
        while self._unallocated:  # Not sooner, since a GPU's autotuner needs the room to compile.
            with self._usage.compiling():
                self._unallocated[-1].allocate()
            self._unallocated.pop()
        for runner in self.runners:
            runner.takes_turns = takes_turns
            self._keep_busy(runner, max_steps)
            self._run_ahead(runner, max_steps)
        if not (busy := {runner.calls[0]: runner for runner in self.runners if runner.calls}):
            return []
        wait(busy, return_when=FIRST_COMPLETED)
        runner = next(runner for call, runner in busy.items() if call.done())
        # It goes last, or a replica whose calls end at once would starve the others.
        self.runners = [*(other for other in self.runners if other is not runner), runner]
        outputs = runner.collect(self._usage)
        self._keep_busy(runner, max_steps)
        return outputs

    def close(self) -> None:
        for runner in self.runners:
            runner.release()
        self.runners, self._unallocated = [], []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _recipe(self, settings: Resolved) -> Recipe:
        recipe = build_recipe(settings, self.gen_length)
        if self.constraints:
            assert settings.conventions.vocab_size
            recipe = recipe.replace(bitmask_words=-(-settings.conventions.vocab_size // WORD))
        return with_room_to_steer(recipe) if self.steerable else recipe

    def _keep_busy(self, runner: Runner, max_steps: int) -> None:
        """If it has no call queued, fills its free slots and gives it one."""
        runner.evict()
        if runner.calls:
            return
        while found := self._next_for(runner):
            ticket, displaced = found
            self._waiting.pop(ticket.owner)
            if displaced:
                runner.evict([displaced.sequence])
                self._admitted = [each for each in self._admitted if each is not displaced]
                self._waiting.add(displaced, first=True)
            runner.admit(ticket.sequence, ticket.recipe)
            self._admitted.append(ticket)
        if any(runner.sequences):
            runner.launch(min(max_steps, _steps_until_check(runner)))

    def _next_for(self, runner: Runner) -> tuple[Ticket, Ticket | None] | None:
        """The sequence that can start there now, if any, and the one whose slot it takes."""
        running = {sequence for each in self.runners for sequence in each.sequences}
        self._admitted = [ticket for ticket in self._admitted if ticket.sequence in running]
        slots = Counter(ticket.owner for ticket in self._admitted)
        if not (ticket := self._waiting.peek(slots)):
            return None
        if with_room := [each for each in self.runners if each.free]:
            if self._leaves_the_last_slot(ticket, slots[ticket.owner]):
                return None
            homes = [each for each in with_room if each.awaits(ticket.sequence)] or with_room
            return (ticket, None) if runner in homes else None
        # An owner with no slot takes the latest of one that has several. That sequence starts anew
        # later, which a stream cannot do: it has given out part of its answer.
        spare = [t for t in self._admitted if slots[t.owner] > 1 and not t.sequence.streams]
        if spare and not slots[ticket.owner]:
            displaced = max(reversed(spare), key=lambda each: slots[each.owner])
            return (ticket, displaced) if displaced.sequence in runner.sequences else None
        return None

    def _leaves_the_last_slot(self, ticket: Ticket, held: int) -> bool:
        """A stream's slot cannot be taken, so an owner with many more to come leaves one free."""
        is_last = sum(len(runner.free) for runner in self.runners) == 1
        has_others = ticket.owner is not None and held > 0 and self._waiting.count(ticket.owner) > 1
        return is_last and ticket.sequence.streams and has_others

    def _run_ahead(self, runner: Runner, max_steps: int) -> None:
        """Queues a short call before the last one is read, unless it would delay an arrival.

        Each sequence has its own clock, so a step too many changes no token.
        """
        steps = min(max_steps, _steps_until_check(runner))
        is_short = steps <= STOP_CHECK_STEPS and any(runner.sequences)
        is_due = len(runner.calls) == 1 and is_short and runner.may_run_ahead
        # A slot that comes free then idles for a call, which costs a CPU more than it gains.
        wastes_slots = self.waiting and not self._hardware.is_accelerator
        if is_due and not wastes_slots and not self._next_for(runner):
            runner.launch(steps)


def _steps_until_check(runner: Runner) -> int:
    sequences = [*filter(None, runner.sequences)]
    if any(sequence.streams or sequence.constraint for sequence in sequences):
        return 1
    return STOP_CHECK_STEPS if any(sequence.should_stop for sequence in sequences) else LONGEST
