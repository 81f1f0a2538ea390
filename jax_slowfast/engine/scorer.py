"""Scores continuations: gathers the masked copies of many requests into batches of few shapes."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jax_slowfast.decoding.likelihood import (
    LogProbs,
    MaskedBatch,
    draw_counts,
    draw_rates,
    log_probs,
)
from jax_slowfast.engine.detokenizer import NON_FINITE
from jax_slowfast.engine.request import Likelihood
from jax_slowfast.engine.scheduler import context_width_for

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

    from jaxtyping import Bool

    from jax_slowfast.engine.replicas import Engine, Replica
    from jax_slowfast.models.interface import Conventions

    Mask = Bool[np.ndarray, " L"]

BATCH_TOKENS = 2048
"""About how many positions one pass holds."""
ROUND_TOKENS = 2**17
"""About how many a replica works through before the results are handed on."""


class Estimate:
    """One continuation's likelihood in progress: its masks, and the passes done for them."""

    def __init__(
        self,
        index: int,
        id: str | int,
        parts: Sequence[Sequence[int]],
        conventions: Conventions,
        draws: int,
        key: Sequence[int],
    ) -> None:
        self.index, self.id, self.conventions = index, id, conventions
        self.tokens = np.array([token for part in parts for token in part], np.int32)
        self.start, self.length = len(parts[0]), len(parts[1])
        self.like_dream = conventions.rules == "dream"
        self.scored: dict[bytes, LogProbs] = {}
        """By mask, so that one which is drawn twice costs one pass."""
        self.draws: list[tuple[Mask, float]] = []
        if self.length:
            draw = draw_rates if self.like_dream else draw_counts
            self.draws = list(
                zip(*draw(np.random.default_rng(key), self.length, draws), strict=True)
            )

    @property
    def shape(self) -> tuple[int, int]:
        """The compiled widths of the whole sequence and of the continuation."""
        width = context_width_for(len(self.tokens))
        return width, min(width, next(8**n for n in range(1, 9) if self.length <= 8**n))

    def pending(self) -> list[Mask]:
        """The masks whose passes are still needed, as far as can be told yet."""
        masks = [mask for mask, _ in self.draws] + [self._check_greedy()[1]]
        distinct = {mask.tobytes(): mask for mask in masks if mask.any()}
        return [mask for name, mask in distinct.items() if name not in self.scored]

    def masked(self, mask: Mask) -> MaskedBatch:
        (width, window), mask_id = self.shape, self.conventions.mask_id
        columns = self.start + np.minimum(np.arange(window), self.length - 1)
        tokens = np.pad(self.tokens, (0, width - len(self.tokens)))
        tokens[self.start + np.flatnonzero(mask)] = mask_id
        unconditional = np.where(np.arange(width) < self.start, mask_id, tokens)
        outputs = columns - self.conventions.shifted
        return MaskedBatch(tokens, len(self.tokens), unconditional, outputs, self.tokens[columns])

    def result(self, guided: bool) -> Likelihood:
        total = sum(
            float(self.scored[mask.tobytes()].target[mask].sum()) / float(rate)
            for mask, rate in self.draws
            if mask.any()
        )
        if not np.isfinite(total):
            return Likelihood.failure(self.index, self.id, NON_FINITE)
        return Likelihood(
            index=self.index,
            id=self.id,
            finish_reason="length",
            tokens=self.length,
            passes=len(self.scored),
            rows_computed=(1 + guided) * len(self.scored) * len(self.tokens),
            log_likelihood=total / max(1, len(self.draws)),
            is_greedy=self._check_greedy()[0],
        )

    def _check_greedy(self) -> tuple[bool, Mask]:
        """Whether greedy unmasking gives the continuation, and the next mask that needs a pass.

        Dream's own code says that no continuation is greedy.
        """
        mask, nothing = np.ones(self.length, bool), np.zeros(self.length, bool)
        if self.like_dream:
            return False, nothing
        while mask.any() and (scored := self.scored.get(mask.tobytes())):
            best = np.where(mask, scored.best, -np.inf).argmax()
            if scored.target[best] != scored.best[best]:
                return False, nothing
            mask[best] = False
        return True, mask


class Scorer:
    """Runs the passes that estimates need on an engine's replicas."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._programs: dict[Any, jax.stages.Compiled] = {}

    def run(self, estimates: Iterable[Estimate], cfg_scale: float | None) -> Iterator[Likelihood]:
        for some in self._rounds(estimates):
            while pending := [(estimate, mask) for estimate in some for mask in estimate.pending()]:
                self._score(pending, cfg_scale)
            yield from (estimate.result(guided=cfg_scale is not None) for estimate in some)

    def _rounds(self, estimates: Iterable[Estimate]) -> Iterator[list[Estimate]]:
        some, tokens = [], 0
        for estimate in estimates:
            some.append(estimate)
            tokens += estimate.shape[0] * max(1, len(estimate.pending()))
            if tokens >= ROUND_TOKENS * len(self.engine.replicas):
                yield some
                some, tokens = [], 0
        yield some

    def _score(self, pending: list[tuple[Estimate, Mask]], cfg_scale: float | None) -> None:
        by_shape = defaultdict(list)
        for estimate, mask in pending:
            by_shape[estimate.shape].append((estimate, mask))
        calls, replicas = [], cycle(self.engine.replicas)
        for shape, copies in by_shape.items():
            size = max(1, BATCH_TOKENS // shape[0])
            for start in range(0, len(copies), size):
                some, replica = copies[start : start + size], next(replicas)
                filled = [estimate.masked(mask) for estimate, mask in some]
                filled += filled[:1] * (size - len(some))
                batch = MaskedBatch(
                    *(np.array(part, np.int32) for part in zip(*filled, strict=True))
                )
                arguments = replica.model, batch, cfg_scale
                program = self._program(replica, (shape, cfg_scale is None), arguments)
                calls.append((some, replica.thread.submit(_wait_for, program, arguments)))
        for some, call in calls:
            for (estimate, mask), *parts in zip(some, *call.result(), strict=False):
                estimate.scored[mask.tobytes()] = LogProbs(
                    *(part[: estimate.length] for part in parts)
                )

    def _program(self, replica: Replica, shapes: Any, arguments: Any) -> jax.stages.Compiled:
        if (replica, shapes) not in self._programs:
            traces = {replica: partial(log_probs.trace, *arguments)}
            (self._programs[replica, shapes],) = self.engine.compile("the likelihood pass", traces)
        return self._programs[replica, shapes]


def _wait_for(program: jax.stages.Compiled, arguments: Any) -> LogProbs:
    return jax.device_get(program(*arguments))
