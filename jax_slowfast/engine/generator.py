"""Text in, text out."""

from __future__ import annotations

import time
from contextlib import ExitStack, suppress
from functools import cache, cached_property
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import jax

from jax_slowfast.config.settings import Settings
from jax_slowfast.config.values import COUNT
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.engine.answers import AnswerReader
from jax_slowfast.engine.memory import MemoryPlan
from jax_slowfast.engine.replicas import Engine, bytes_needed
from jax_slowfast.engine.request import Continuation, Frame, Likelihood, Request, Result
from jax_slowfast.engine.scheduler import CONTEXT_WIDTHS, Scheduler, context_width_for
from jax_slowfast.engine.scorer import Pair, Scorer
from jax_slowfast.engine.sequence import Output, Sequence, random_key
from jax_slowfast.engine.usage import Usage
from jax_slowfast.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from jax_slowfast.checkpoint.reader import Checkpoint
    from jax_slowfast.samplers.base import Sampler

READ_AHEAD = 256
"""Requests read at a time, for each slot. It bounds memory on an endless input."""
TOO_LONG = "the prompt is too long"


class Launch(NamedTuple):
    """A batch that was started."""

    slots: int
    program: jax.stages.Compiled

    @property
    def peak_bytes(self) -> int:
        return bytes_needed(self.program)


class Generator:
    """A checkpoint, ready to answer. The weights load when they are first needed."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        dtype: str | None = None,
        mesh: str | None = None,
        batch_size: int | None = None,
        context_length: int | None = None,
    ) -> None:
        count = COUNT
        self.checkpoint = checkpoint
        self.plan = MemoryPlan.choose(checkpoint.description.architecture, dtype=dtype, mesh=mesh)
        self.dtype = self.plan.dtype
        self.batch_size = None if batch_size is None else count.check("batch_size", batch_size)
        self.most_slots = self.batch_size or (8 if self.plan.platform == "cpu" else 32)
        self.latest: Launch | None = None
        self.usage = Usage()
        self.context_length = (
            checkpoint.description.context_length
            if context_length is None
            else count.check("context_length", context_length)
        )

    @cached_property
    def engine(self) -> Engine:
        began = time.perf_counter()
        with jax.core.eval_context():  # The first use may be inside a user's jit.
            models = self.checkpoint.load(self.plan)
        self.usage.load_seconds += time.perf_counter() - began
        return Engine(*models, usage=self.usage)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.engine)

    @property
    def read_ahead(self) -> int:
        return READ_AHEAD * self.most_slots * len(self.plan.replicas)

    @property
    def setup(self) -> str:
        """What a time depends on, in words."""
        mesh, device = self.plan.mesh, self.plan.replicas[0].devices[0].device_kind
        devices = f"{mesh['data']} × {mesh['model']} {device}".removeprefix("1 × 1 ")
        return f"{devices}, batch up to {self.most_slots}"

    def generate_many(
        self,
        prompts: Iterable[str | Request],
        settings: Settings | None = None,
        *,
        raw: bool = False,
        sampler: Sampler | None = None,
        longest: int = 0,
    ) -> Iterator[Result]:
        """Yields each result as it is ready, which is not the input's order: see `Result.index`.

        A request that cannot be answered gives a result with an `error`, and the others go on. One
        program serves them all, unless a prompt far down the input is longer than all before it.
        To rule that out, give the `longest` context.
        """
        for reader, output in self._outputs(prompts, settings or Settings(), raw, sampler, longest):
            yield reader.failure(output) if isinstance(output, str) else reader.result(output.state)

    def stream(
        self,
        prompt: str | Request,
        settings: Settings,
        *,
        raw: bool = False,
        sampler: Sampler | None = None,
    ) -> Iterator[Frame | Result]:
        """A frame after each step or, for a request that cannot start, a result with the error."""
        for reader, output in self._outputs([prompt], settings, raw, sampler, streams=True):
            if isinstance(output, str):
                yield reader.failure(output)
            else:
                yield from reader.frames(output.state, output.seconds)

    def longest_context(self, requests: Iterable[Request], settings: Settings, *, raw: bool) -> int:
        """The most tokens in a prompt and suffix, among the requests that can be answered."""
        room, longest = self._room(Recipe.build(settings, self.checkpoint.conventions)), 0
        for request in requests:
            with suppress(InputError):
                sequence, _ = self.prepare(request, 0, settings, raw=raw)
                if room(context_width_for(sequence.context_length)):
                    longest = max(longest, sequence.context_length)
        return longest

    def prepare(
        self, request: Request, index: int, settings: Settings, *, raw: bool = False
    ) -> tuple[Sequence, AnswerReader]:
        """The request as a scheduler takes it, and what turns its outputs into text."""
        tokenizer, reader = self.checkpoint.tokenizer, self._reader(index, request, settings)
        prompt = self.encode(request, raw=raw)
        suffix = [*tokenizer.encode(request.suffix), *tokenizer.closing_ids]
        self._check_tokens(prompt + suffix, settings.gen_length)
        should_stop = reader.has_stopped if reader.stops and settings.early_stop else None
        sequence = Sequence(reader.id, prompt, settings, suffix, should_stop=should_stop)
        sequence.check(self.checkpoint.conventions)
        return sequence, reader

    def _outputs(
        self,
        prompts: Iterable[str | Request],
        settings: Settings,
        raw: bool,
        sampler: Sampler | None,
        longest: int = 0,
        streams: bool = False,
    ) -> Iterator[tuple[AnswerReader, Output | str]]:
        """Each request's outputs, or why it cannot be answered."""
        self.check(settings)
        recipe = Recipe.build(settings, self.checkpoint.conventions)
        room = self._room(recipe)
        numbered = enumerate(Request(each) if isinstance(each, str) else each for each in prompts)
        readers: dict[Sequence, AnswerReader] = {}
        scheduler, replicas, slots = None, len(self.plan.replicas), 0

        def run(*, to_the_end: bool) -> Iterator[tuple[AnswerReader, Output]]:
            while scheduler and (scheduler.has_work if to_the_end else scheduler.waiting):
                for output in scheduler.step():
                    sequence = output.sequence
                    yield (
                        readers[sequence] if output.state.running else readers.pop(sequence),
                        output,
                    )

        with ExitStack() as stack:
            while window := list(islice(numbered, self.read_ahead)):
                sequences, failures = [], []
                for index, request in window:
                    try:
                        sequence, reader = self.prepare(request, index, settings, raw=raw)
                        if not room(width := context_width_for(sequence.context_length)):
                            raise self.plan.shortage(recipe, width, 1)
                    except InputError as error:
                        failures.append((self._reader(index, request, settings), str(error)))
                        continue
                    sequence.sampler, sequence.streams, readers[sequence] = sampler, streams, reader
                    sequences.append(sequence)
                longest = max([longest, *(each.context_length for each in sequences)])
                width, first = context_width_for(longest), not slots
                # A short input gets fewer slots, in few sizes, so its program is likely on disk.
                slots = slots or min(
                    self.most_slots, 1 << ((len(window) - 1) // replicas).bit_length()
                )
                # Once some have run, a smaller batch for long prompts is better than giving up.
                if first and self.batch_size and room(width) < slots:
                    raise self.plan.shortage(recipe, width, slots)
                yield from failures
                if sequences and (scheduler is None or scheduler.context_width < width):
                    yield from run(to_the_end=True)
                    stack.close()
                    size = min(slots, room(width))
                    scheduler = stack.enter_context(
                        self._scheduler(settings, sampler, width, size, -(-len(window) // size))
                    )
                for sequence in sequences:
                    assert scheduler
                    scheduler.add(sequence)
                yield from run(to_the_end=False)
            yield from run(to_the_end=True)

    def _scheduler(
        self, settings: Settings, sampler: Sampler | None, width: int, slots: int, replicas: int
    ) -> Scheduler:
        scheduler = Scheduler(
            self.engine,
            self.checkpoint.conventions,
            settings,
            context_width=width,
            slots=slots,
            sampler=sampler,
            replicas=replicas,
        )
        self.latest = Launch(slots, next(iter(scheduler.runners.values())).program)
        return scheduler

    def _room(self, recipe: Recipe) -> Callable[[int], int]:
        """How many sequences a replica has memory for, by the width of their contexts."""

        @cache
        def room(width: int) -> int:
            with self.usage.compiling():
                return self.plan.largest_batch(recipe, width)

        return room

    def score_many(
        self, requests: Iterable[Continuation], settings: Settings
    ) -> Iterator[Likelihood]:
        """The same for likelihoods. Of the settings, only the seed and guidance matter."""
        failed = []

        def pairs() -> Iterator[Pair]:
            for index, request in enumerate(requests):
                row_id = index if request.id is None else request.id
                try:
                    parts = self._parts(request)
                except InputError as error:
                    failed.append(
                        Likelihood(index=index, id=row_id, finish_reason="error", error=str(error))
                    )
                    continue
                key = random_key(settings.seed, row_id)
                yield Pair(index, row_id, parts, self.checkpoint.conventions, request.draws, key)

        yield from self.scorer.run(pairs(), settings.cfg_scale or None)
        yield from failed

    def check(self, settings: Settings) -> None:
        """Refuses settings under which no request could be answered."""
        description = self.checkpoint.description
        shortest = max(1, len(description.opening_ids)) + len(description.closing_ids)
        if shortest + settings.gen_length > self.context_length:
            raise InputError(
                f"gen_length {settings.gen_length} leaves no room for a prompt in the model's "
                f"context of {self.context_length} tokens"
            )
        recipe = Recipe.build(settings, self.checkpoint.conventions)
        if not self._room(recipe)(CONTEXT_WIDTHS[0]):
            raise self.plan.shortage(recipe, CONTEXT_WIDTHS[0], slots=1)

    def encode(self, request: Request, *, raw: bool = False) -> list[int]:
        """The prompt's tokens. Text goes through the chat template, if any, unless `raw`."""
        tokenizer = self.checkpoint.tokenizer
        if request.prompt_ids is not None:
            return list(request.prompt_ids)
        if request.prompt is not None and (raw or not tokenizer.chats):
            return tokenizer.encode_prompt(request.prompt)
        if raw:
            raise InputError("messages need the chat template, which raw turns off")
        messages = request.messages or [{"role": "user", "content": request.prompt}]
        return tokenizer.encode_prompt(tokenizer.render_chat(messages))

    def _reader(self, index: int, request: Request, settings: Settings) -> AnswerReader:
        tokenizer = self.checkpoint.tokenizer
        return AnswerReader(
            index=index,
            id=index if request.id is None else request.id,
            stops=request.stops + tokenizer.end_texts,
            end_ids=tokenizer.end_ids,
            early_stop=settings.early_stop,
            decode=tokenizer.decode,
        )

    def _parts(self, request: Continuation) -> list[list[int]]:
        """The prompt, continuation and closing tokens, split as the models' own code does."""
        tokenizer, prompt = self.checkpoint.tokenizer, request.prompt or ""
        closing = list(tokenizer.closing_ids)
        if self.checkpoint.family.shifted:
            prompt, closing = tokenizer.with_bos(prompt), [tokenizer.end_ids[0]]
        whole = tokenizer.encode_prompt(prompt + request.text)
        split = len(tokenizer.encode_prompt(prompt.rstrip())) if request.text else len(whole)
        self._check_tokens(whole + closing)
        return [whole[:split], whole[split:], closing]

    def _check_tokens(self, given: list[int], gen_length: int = 0) -> None:
        if len(given) + gen_length > self.context_length:
            response = f" and gen_length {gen_length}" if gen_length else ""
            raise InputError(
                f"{TOO_LONG}: its {len(given)} tokens{response} "
                f"exceed the model's context of {self.context_length}"
            )
        vocab_size = self.checkpoint.description.architecture.vocab_size
        for token in given:
            if not 0 <= token < vocab_size:
                raise InputError(f"token {token} is outside the model's vocabulary of {vocab_size}")
