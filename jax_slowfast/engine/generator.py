"""Answers a stream of requests with one checkpoint, by feeding them to an engine."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from jax_slowfast.config.settings import Settings
from jax_slowfast.decoding.resolve import resolve
from jax_slowfast.engine.engine import Engine
from jax_slowfast.engine.likelihood.estimate import Estimate
from jax_slowfast.engine.loaded_model import LoadedModel
from jax_slowfast.engine.request import Continuation, Frame, Likelihood, Request, Result
from jax_slowfast.engine.sequence import random_key
from jax_slowfast.errors import InputError, Unsupported

READ_AHEAD = 256
"""Requests read at a time, for each slot. It bounds memory on an endless input."""


class Generator(LoadedModel):
    """A loaded model that answers requests, with a new `Engine` for each call."""

    @property
    def read_ahead(self) -> int:
        return READ_AHEAD * self.most_slots * len(self.plan.replicas)

    def generate_many(
        self,
        requests: Iterable[Request | InputError],
        settings: Settings,
        *,
        raw: bool = False,
        longest: int = 0,
    ) -> Iterator[Result]:
        """Yields each result as it is ready, which is not the input's order: see `Result.index`.

        A request that cannot be answered, or an error in its place, gives a result with an `error`,
        and the others go on. One program serves them all, unless a prompt far down the input is
        longer than all before it. To rule that out, give the `longest` context.
        """
        numbered = enumerate(requests)
        with Engine(self, settings, longest=longest) as engine:
            while window := list(islice(numbered, self.read_ahead)):
                for index, request in window:
                    if failure := _add_or_failure(engine, request, index, raw):
                        yield failure
                while engine.waiting:
                    yield from map(self.detokenizer.result, engine.step())
            while engine.has_work:
                yield from map(self.detokenizer.result, engine.step())

    def stream(
        self, request: Request, settings: Settings, *, raw: bool
    ) -> Iterator[Frame | Result]:
        """A frame after each step or, for a request that cannot start, a result with the error."""
        with Engine(self, settings) as engine:
            if failure := _add_or_failure(engine, request, 0, raw, streams=True):
                yield failure
            while engine.has_work:
                for output in engine.step():
                    yield from self.detokenizer.frames(output)

    def score_many(
        self, requests: Iterable[Continuation], settings: Settings
    ) -> Iterator[Likelihood]:
        """As `generate_many`, for likelihoods. Of the settings, only the seed, guidance and a
        block-causal model's `block_length` matter.
        """
        self.follow_network()
        failed, conventions = [], self.checkpoint.conventions
        if conventions.diffuses and not conventions.has_mask:
            raise Unsupported(
                "likelihoods are refused: they are estimated by masking, and this model has no mask"
            )
        block_length = resolve(settings, conventions).block_length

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
                    self.checkpoint.family.scoring,
                    request.draws,
                    key,
                    block_length,
                )

        yield from self.scorer.run(estimates(), settings.cfg_scale or None)
        yield from failed

    def longest_context(self, requests: Iterable[Request], settings: Settings, *, raw: bool) -> int:
        """The most tokens in a prompt and suffix, among the requests that can be answered."""
        engine, longest = Engine(self, settings), 0
        for request in requests:
            with suppress(InputError):
                longest = max(longest, engine.encode(request, raw=raw).context_length)
        return longest


def _add_or_failure(
    engine: Engine, request: Request | InputError, index: int, raw: bool, streams: bool = False
) -> Result | None:
    """Queues the request, or else gives a result that says why it cannot run."""
    if isinstance(request, InputError):
        return Result.failure(index, index, request)
    try:
        engine.add_request(request, index, raw=raw, streams=streams)
    except InputError as error:
        return Result.failure(index, request.id_or(index), error, request.sample)
    return None
