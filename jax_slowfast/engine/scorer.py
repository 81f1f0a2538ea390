"""Scores continuations: gathers the masked copies of many requests into batches of few shapes."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jax_slowfast.decoding.likelihood import Judged, Masked, draw_counts, draw_rates, judge
from jax_slowfast.engine.answers import NON_FINITE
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


class Pair:
    """A prompt, its continuation and any closing tokens, and what is known of them so far."""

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
        self.judged: dict[bytes, Judged] = {}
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

    def wanted(self) -> list[Mask]:
        """The masks whose passes are still needed, as far as can be told yet."""
        masks = [mask for mask, _ in self.draws] + [self._greedy_walk()[1]]
        distinct = {mask.tobytes(): mask for mask in masks if mask.any()}
        return [mask for name, mask in distinct.items() if name not in self.judged]

    def masked(self, mask: Mask) -> Masked:
        (width, window), mask_id = self.shape, self.conventions.mask_id
        columns = self.start + np.minimum(np.arange(window), self.length - 1)
        tokens = np.pad(self.tokens, (0, width - len(self.tokens)))
        tokens[self.start + np.flatnonzero(mask)] = mask_id
        blind = np.where(np.arange(width) < self.start, mask_id, tokens)
        outputs = columns - self.conventions.shifted
        return Masked(tokens, len(self.tokens), blind, outputs, self.tokens[columns])

    def result(self, lanes: int) -> Likelihood:
        total = sum(
            float(self.judged[mask.tobytes()].target[mask].sum()) / float(rate)
            for mask, rate in self.draws
            if mask.any()
        )
        if not np.isfinite(total):
            return Likelihood(index=self.index, id=self.id, finish_reason="error", error=NON_FINITE)
        return Likelihood(
            index=self.index,
            id=self.id,
            finish_reason="length",
            tokens=self.length,
            passes=len(self.judged),
            rows_computed=lanes * len(self.judged) * len(self.tokens),
            log_likelihood=total / max(1, len(self.draws)),
            is_greedy=self._greedy_walk()[0],
        )

    def _greedy_walk(self) -> tuple[bool, Mask]:
        """Whether unmasking the surest position gives the continuation, and a mask still to judge.

        Dream's own code says that no continuation is greedy.
        """
        mask, nothing = np.ones(self.length, bool), np.zeros(self.length, bool)
        if self.like_dream:
            return False, nothing
        while mask.any() and (judged := self.judged.get(mask.tobytes())):
            surest = np.where(mask, judged.best, -np.inf).argmax()
            if judged.target[surest] != judged.best[surest]:
                return False, nothing
            mask[surest] = False
        return True, mask


class Scorer:
    """Runs the passes that pairs want on an engine's replicas."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._programs: dict[Any, jax.stages.Compiled] = {}

    def run(self, pairs: Iterable[Pair], cfg_scale: float | None) -> Iterator[Likelihood]:
        for some in self._rounds(pairs):
            while wanted := [(pair, mask) for pair in some for mask in pair.wanted()]:
                self._judge(wanted, cfg_scale)
            yield from (pair.result(lanes=1 if cfg_scale is None else 2) for pair in some)

    def _rounds(self, pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
        some, tokens = [], 0
        for pair in pairs:
            some.append(pair)
            tokens += pair.shape[0] * max(1, len(pair.wanted()))
            if tokens >= ROUND_TOKENS * len(self.engine.replicas):
                yield some
                some, tokens = [], 0
        yield some

    def _judge(self, wanted: list[tuple[Pair, Mask]], cfg_scale: float | None) -> None:
        by_shape = defaultdict(list)
        for pair, mask in wanted:
            by_shape[pair.shape].append((pair, mask))
        calls, replicas = [], cycle(self.engine.replicas)
        for shape, rows in by_shape.items():
            size = max(1, BATCH_TOKENS // shape[0])
            for start in range(0, len(rows), size):
                some, replica = rows[start : start + size], next(replicas)
                filled = [pair.masked(mask) for pair, mask in some]
                filled += filled[:1] * (size - len(some))
                batch = Masked(*(np.array(part, np.int32) for part in zip(*filled, strict=True)))
                arguments = replica.model, batch, cfg_scale
                program = self._program(replica, (shape, cfg_scale is None), arguments)
                calls.append((some, replica.thread.submit(_wait_for, program, arguments)))
        for some, call in calls:
            for (pair, mask), *row in zip(some, *call.result(), strict=False):
                pair.judged[mask.tobytes()] = Judged(*(part[: pair.length] for part in row))

    def _program(self, replica: Replica, shapes: Any, arguments: Any) -> jax.stages.Compiled:
        if (replica, shapes) not in self._programs:
            traces = {replica: partial(judge.trace, *arguments)}
            (self._programs[replica, shapes],) = self.engine.compile("the likelihood pass", traces)
        return self._programs[replica, shapes]


def _wait_for(program: jax.stages.Compiled, arguments: Any) -> Judged:
    return jax.device_get(program(*arguments))
