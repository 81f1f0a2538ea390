"""Scores continuations: gathers the masked copies of many requests into batches of few shapes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import jax
import numpy as np

from jax_slowfast.engine.devices.replicas import Replica, Replicas
from jax_slowfast.engine.likelihood.estimate import Estimate, Mask
from jax_slowfast.engine.likelihood.masking import LogProbs, log_probs
from jax_slowfast.engine.request import Likelihood

BATCH_TOKENS = 2048
"""About how many positions one pass holds."""
ROUND_TOKENS = 2**17
"""About how many a replica works through before the results are handed on."""


class Scorer:
    """Runs the passes that estimates need on a model's replicas."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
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
            if tokens >= ROUND_TOKENS * len(self._replicas):
                yield some
                some, tokens = [], 0
        yield some

    def _score(self, pending: list[tuple[Estimate, Mask]], cfg_scale: float | None) -> None:
        by_shape = defaultdict(list)
        for estimate, mask in pending:
            by_shape[estimate.shape].append((estimate, mask))
        calls, replicas = [], cycle(self._replicas)
        for shape, copies in by_shape.items():
            size = max(1, BATCH_TOKENS // shape[0])
            for start in range(0, len(copies), size):
                some, replica = copies[start : start + size], next(replicas)
                filled = [estimate.masked(mask) for estimate, mask in some]
                filled += filled[:1] * (size - len(some))
                batch = jax.tree.map(lambda *parts: np.array(parts, np.int32), *filled)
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
            (self._programs[replica, shapes],) = self._replicas.compile(
                "the likelihood pass", traces
            )
        return self._programs[replica, shapes]


def _wait_for(program: jax.stages.Compiled, arguments: Any) -> LogProbs:
    return jax.device_get(program(*arguments))
