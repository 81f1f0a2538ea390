"""Continuous batching: sequences join and leave a running batch between steps."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Self

import jax

from jax_slowfast.config.settings import Settings
from jax_slowfast.config.values import LONGEST
from jax_slowfast.decoding.constraints import WORD
from jax_slowfast.decoding.recipe import Recipe, build_recipe
from jax_slowfast.decoding.steering import with_room_to_steer
from jax_slowfast.engine.replicas import Engine, Replica
from jax_slowfast.engine.runner import Runner
from jax_slowfast.engine.sequence import Output, Own, Sequence
from jax_slowfast.errors import InputError
from jax_slowfast.models.interface import Conventions
from jax_slowfast.models.tiles import round_up

STOP_CHECK_STEPS = 4
"""Steps between calls of a sequence's `should_stop`."""
CONTEXT_WIDTHS = (64, 256, 512, 1024, 1536, 2048)


def context_width_for(length: int) -> int:
    """The length bucket for a prompt and suffix. Few mean more compilation cache hits."""
    return next((width for width in CONTEXT_WIDTHS if length <= width), round_up(length, 1024))


class Scheduler:
    """Runs sequences on an engine's replicas, which take them from one queue.

    It compiles once, when it is made. `settings` fix the shapes and the code: the longest response,
    the sampler, the cache and so on. A sequence may differ from them in any traced number, and may
    have a shorter response. `add` and `abort` may be called from any thread, and take effect in the
    next `step`. A caller that expects arrivals bounds their wait with `max_steps`.
    """

    def __init__(
        self,
        engine: Engine,
        conventions: Conventions,
        settings: Settings,
        *,
        context_width: int,
        slots: int,
        own: Own | None = None,
        templates: bool = False,
        constraints: bool = False,
        steerable: bool = False,
        replicas: int | None = None,
    ) -> None:
        self.context_width, self.gen_length = context_width, settings.gen_length
        self.templates = templates
        """Whether its sequences may have templates. Without, the loop does no work for them."""
        self.constraints = constraints or bool(settings.constraint)
        """The same, for a regex or a schema."""
        self.steerable = steerable
        """Whether its sequences may each have their own `ban`, `logit_bias` and `min_length`."""
        self._conventions, self._usage = conventions, engine.usage
        recipe = self._recipe(settings, own or {})
        self._signature = signature(recipe)
        self._waiting: deque[tuple[Sequence, Recipe]] = deque()
        self._calls: dict[Future[None], Replica] = {}
        with engine.usage.compiling():
            self.runners = {
                replica: Runner(replica.model, recipe, context_width, slots, templates)
                for replica in engine.replicas[:replicas]
            }
        title = f"the sampling loop for {slots} × {context_width + self.gen_length} positions"
        programs = engine.compile(title, {key: each.trace for key, each in self.runners.items()})
        with engine.usage.compiling():
            for (replica, runner), program in zip(self.runners.items(), programs, strict=True):
                runner.start(program, replica)

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence, which starts as soon as a slot is free."""
        sequence.check(self._conventions)
        if sequence.context_length > self.context_width:
            raise InputError(
                f"a prompt and suffix of {sequence.context_length} tokens do not fit "
                f"in this scheduler's {self.context_width}"
            )
        if (length := sequence.settings.gen_length) > self.gen_length:
            raise InputError(f"gen_length {length} is above this scheduler's {self.gen_length}")
        if sequence.template and not self.templates:
            raise InputError("this scheduler was not made for templates")
        if sequence.constraint and not self.constraints:
            raise InputError("this scheduler was not made for a regex or a schema")
        recipe = self._recipe(sequence.settings, sequence.own)
        if signature(recipe) != self._signature:
            raise InputError(
                "these settings need another program than this scheduler's: the sampler, cache, "
                "confidence, block_length, suffix_window, speculate, the use of guidance or "
                "steering, and static settings such as refresh_ratio must all be the same"
            )
        self._waiting.append((sequence, recipe))

    def accepts(self, settings: Settings) -> bool:
        """Whether these settings run in this scheduler's program."""
        return signature(self._recipe(settings, {})) == self._signature

    def abort(self, sequence: Sequence) -> None:
        """Gives the sequence no more outputs, and frees its slot for the next step."""
        sequence.aborted = True

    @property
    def waiting(self) -> int:
        """How many sequences have no slot yet."""
        return len(self._waiting)

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._calls) or any(
            any(runner.sequences) for runner in self.runners.values()
        )

    def step(self, max_steps: int = LONGEST) -> list[Output]:
        """Fills the free slots and runs every replica, until one of them has something to report.

        That is when a sequence ends, after each step while one streams, or after `max_steps`.
        """
        for replica, runner in self.runners.items():
            if replica not in self._calls.values():
                self._fill(runner)
                if any(runner.sequences):
                    steps = min(max_steps, self._steps_until_check(runner))
                    self._calls[replica.thread.submit(runner.advance, steps)] = replica
        if not self._calls:
            return []
        wait(self._calls, return_when=FIRST_COMPLETED)
        call = next(call for call in self._calls if call.done())
        runner = self.runners[self._calls.pop(call)]
        call.result()
        return runner.collect(self._usage)

    def feed(self, sequences: Iterable[Sequence]) -> Iterator[Output]:
        """Adds the sequences, and steps until each of them has had a slot."""
        for sequence in sequences:
            self.add(sequence)
        while self.waiting:
            yield from self.step()

    def drain(self) -> Iterator[Output]:
        """Steps until every sequence has ended."""
        while self.has_work:
            yield from self.step()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Hands each idle replica's KV cache to the next scheduler for reuse."""
        for replica, runner in self.runners.items():
            if replica not in self._calls.values() and not any(runner.sequences):
                replica.spare_cache = runner.cache
        self.runners = {}

    def _recipe(self, settings: Settings, own: Own) -> Recipe:
        recipe = build_recipe(settings, self._conventions, self.gen_length).replace(**own)
        if self.constraints:
            assert self._conventions.vocab_size
            recipe = recipe.replace(constraint_words=-(-self._conventions.vocab_size // WORD))
        return with_room_to_steer(recipe) if self.steerable else recipe

    def _fill(self, runner: Runner) -> None:
        runner.drop_aborted()
        while self._waiting and None in runner.sequences:
            sequence, recipe = self._waiting.popleft()
            if not sequence.aborted:
                runner.admit(sequence, recipe)

    def _steps_until_check(self, runner: Runner) -> int:
        sequences = [each for each in runner.sequences if each]
        if any(each.streams or each.constraint for each in sequences):
            return 1
        return STOP_CHECK_STEPS if any(each.should_stop for each in sequences) else self.gen_length


def signature(recipe: Recipe) -> Hashable:
    """What two recipes must share to run in one compiled program."""
    numbers, structure = jax.tree.flatten(recipe)
    return structure, tuple((each.shape, each.dtype) for each in map(jax.typeof, numbers))
