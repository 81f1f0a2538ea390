"""Text in, text out."""

from __future__ import annotations

import hashlib
import json
import struct
import time
from functools import cache, cached_property
from itertools import islice
from typing import TYPE_CHECKING

import jax

from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.devices.plan import Plan
from jax_slowfast.engine.answers import AnswerReader
from jax_slowfast.engine.request import Continuation, Frame, Likelihood, Request, Result
from jax_slowfast.engine.scheduler import BUCKETS, Engine, Usage, width_for
from jax_slowfast.engine.scorer import Pair, Scorer
from jax_slowfast.engine.slots import Job
from jax_slowfast.errors import InputError
from jax_slowfast.settings import LONGEST, Settings, Values

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from jax_slowfast.checkpoint.reader import Checkpoint
    from jax_slowfast.decoding.state import State
    from jax_slowfast.samplers.base import Sampler

READ_AHEAD = 256
"""Requests sorted into buckets at a time, for each slot. It bounds memory on an endless input."""
TOO_LONG = "the prompt is too long"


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
        count = Values(int, 1, LONGEST)
        self.checkpoint = checkpoint
        self.plan = Plan.choose(checkpoint.description.architecture, dtype=dtype, mesh=mesh)
        self.dtype = self.plan.dtype
        self.batch_size = None if batch_size is None else count.check("batch_size", batch_size)
        self.most_slots = self.batch_size or (8 if self.plan.platform == "cpu" else 32)
        self.slots_used: set[int] = set()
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
    ) -> Iterator[Result]:
        """Yields each result as it is ready, which is not the input's order: see `Result.index`.

        A request that cannot be answered gives a result with an `error`, and the others go on.
        """
        for reader, row in self._rows(prompts, settings or Settings(), raw, sampler):
            yield reader.failure(str(row)) if isinstance(row, InputError) else reader.result(row)

    def stream(
        self,
        prompt: str | Request,
        settings: Settings,
        *,
        raw: bool = False,
        sampler: Sampler | None = None,
    ) -> Iterator[Frame | Result]:
        """A frame after each step or, for a request that cannot start, a result with the error."""
        spent = self.usage.loop_seconds
        for reader, row in self._rows([prompt], settings, raw, sampler, records=True):
            seconds, spent = self.usage.loop_seconds - spent, self.usage.loop_seconds
            if isinstance(row, InputError):
                yield reader.failure(str(row))
            else:
                yield from reader.frames(row, seconds)

    def _rows(
        self,
        prompts: Iterable[str | Request],
        settings: Settings,
        raw: bool,
        sampler: Sampler | None,
        records: bool = False,
    ) -> Iterator[tuple[AnswerReader, State | InputError]]:
        self.check(settings)
        recipe = Recipe.build(settings, self.checkpoint.conventions)
        recipe = recipe.replace(sampler=sampler or recipe.sampler, records=records)
        numbered = enumerate(Request(each) if isinstance(each, str) else each for each in prompts)
        replicas, most = len(self.plan.replicas), 0

        @cache
        def room(width: int) -> int:
            with self.usage.compiling():
                return self.plan.largest_batch(recipe, width)

        while window := list(islice(numbered, READ_AHEAD * self.most_slots * replicas)):
            # A short input gets fewer slots, in few sizes, so that its program is likely on disk.
            most = most or min(self.most_slots, 1 << ((len(window) - 1) // replicas).bit_length())
            jobs, readers, failed = [], {}, []
            for index, request in window:
                reader = readers[index] = self._reader(index, request, settings)
                try:
                    job = self._job(request, reader, settings, raw)
                    if not room(width := width_for(job)):
                        raise self.plan.shortage(recipe, width, 1)
                    jobs.append(job)
                except InputError as error:
                    failed.append((reader, error))
            slots = {width: min(most, room(width)) for width in map(width_for, jobs)}
            # Once rows have run, a smaller batch for the long ones is better than giving up.
            first = window[0][0] == 0
            if first and self.batch_size and min(slots.values(), default=most) < most:
                raise self.plan.shortage(recipe, max(slots), most)
            self.slots_used.update(slots.values())
            yield from failed
            for job, row in self.engine.run(jobs, recipe, slots) if jobs else ():
                yield readers[job.index], row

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
                key = row_key(settings.seed, row_id)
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
        smallest = (Recipe.build(settings, self.checkpoint.conventions), BUCKETS[0])
        with self.usage.compiling():
            fits = self.plan.largest_batch(*smallest)
        if not fits:
            raise self.plan.shortage(*smallest, slots=1)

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

    def _job(self, request: Request, reader: AnswerReader, settings: Settings, raw: bool) -> Job:
        tokenizer = self.checkpoint.tokenizer
        prompt = self.encode(request, raw=raw)
        suffix = [*tokenizer.encode(request.suffix), *tokenizer.closing_ids]
        self._check_tokens(prompt + suffix, settings.gen_length)
        if not prompt and self.checkpoint.family.shifted:
            raise InputError("the prompt is empty, and this model predicts from the token before")
        watch = reader.has_stopped if reader.stops and settings.early_stop else None
        return Job(reader.index, prompt, suffix, row_key(settings.seed, reader.id), watch)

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


def row_key(seed: int, row_id: str | int) -> tuple[int, int]:
    """A row's random key, which depends on the seed and its id alone."""
    digest = hashlib.sha256(json.dumps([seed, row_id]).encode()).digest()
    return struct.unpack_from("<2I", digest)
