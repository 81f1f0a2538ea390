"""Reads a row's answer off its canvas: where it ends, why, and after how many steps."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING

import jax
import numpy as np

from jax_slowfast.decoding.state import Status
from jax_slowfast.engine.request import FinishReason, Frame, Result

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from jax_slowfast.decoding.state import State

NON_FINITE = "the model's logits were not finite: check its weights, or try float32"


@dataclass(frozen=True)
class AnswerReader:
    """Reads one request's row, once it is on the host."""

    index: int
    id: str | int
    stops: Sequence[str]
    end_ids: Sequence[int]
    early_stop: bool
    decode: Callable[[Sequence[int]], str]

    def has_stopped(self, row: State) -> bool:
        return self._holds_stop(self._settled(row, int(row.steps)))

    def result(self, row: State) -> Result:
        steps = int(row.steps)
        ids = self._settled(row, steps)
        reason: FinishReason
        if self._holds_stop(ids):
            reason = "stop"
            length = bisect_left(range(len(ids)), True, key=lambda n: self._holds_stop(ids[:n]))
            if self.early_stop:
                # The host looks only now and then, so go back to the step that settled the string.
                steps = int(row.unmask_step[:length].max()) + 1
                ids = self._settled(row, steps)
        elif len(ids) < len(row.unmask_step):
            reason, length = "eos", len(ids) + 1
        else:
            reason, length = "length", len(ids)
        if row.status == Status.NON_FINITE and steps == row.steps:
            return self.failure(NON_FINITE)

        shown = slice(length if self.early_stop else None)
        return Result(
            index=self.index,
            id=self.id,
            text=self._text(ids),
            finish_reason=reason,
            token_ids=row.canvas.response[shown].tolist(),
            unmask_step=row.unmask_step[shown].tolist(),
            confidence=row.confidence[shown].tolist(),
            tokens=length,
            steps=steps,
            passes=steps - int(row.drafted[:steps].sum()),
            rows_computed=int(row.fresh_rows[:steps].sum()),
        )

    def failure(self, error: str) -> Result:
        return Result(index=self.index, id=self.id, finish_reason="error", error=error)

    def frames(self, row: State, seconds: float) -> Iterator[Frame]:
        """One for each step of the latest pass. The first bears its cost."""
        result = None if row.running else self.result(row)
        first = np.flatnonzero(~row.drafted[: row.steps])[-1]
        steps = range(first, (result and result.steps) or row.steps)
        for step in steps:
            cost = seconds if step == first else 0.0
            yield self._frame(row, step, cost, result if step == steps[-1] else None)

    def _frame(self, row: State, step: int, seconds: float, result: Result | None) -> Frame:
        guess, phase = jax.tree.map(lambda ring: ring[step % len(ring)], row.record)
        pairs = zip(row.response.tolist(), row.unmask_step.tolist(), strict=True)
        return Frame(
            step=step,
            text=result.text if result else self._growing_text(self._settled(row, step + 1)),
            token_ids=[token if 0 <= written <= step else None for token, written in pairs],
            committed=np.flatnonzero(row.unmask_step == step).tolist(),
            predictions={
                place: (int(guess.tokens[place]), float(guess.confidence[place]))
                for place in np.flatnonzero(guess.scores > -np.inf).tolist()
            },
            fast=bool(phase.fast),
            span=(int(phase.start), int(phase.end)),
            horizon=int(phase.horizon) or None,
            view=int(row.views[step]),
            rows_computed=int(row.fresh_rows[step]),
            seconds=seconds,
            result=result,
        )

    def _text(self, ids: Sequence[int]) -> str:
        text = self.decode(ids)
        return text[: min((text.index(stop) for stop in self.stops if stop in text), default=None)]

    def _growing_text(self, ids: Sequence[int]) -> str:
        """Holds back what may yet turn into a stop string, or into a whole character."""
        text = self._text(ids).rstrip("\ufffd")
        begun = (n for stop in self.stops for n in range(len(stop)) if text.endswith(stop[:n]))
        return text[: len(text) - max(begun, default=0)]

    def _settled(self, row: State, steps: int) -> list[int]:
        """The tokens before the first mask or end token, as they stood after `steps` steps."""
        pairs = zip(row.canvas.response.tolist(), row.unmask_step.tolist(), strict=True)
        kept = takewhile(lambda pair: 0 <= pair[1] < steps and pair[0] not in self.end_ids, pairs)
        return [token for token, _ in kept]

    def _holds_stop(self, ids: Sequence[int]) -> bool:
        text = self.decode(ids) if self.stops else ""
        return any(stop in text for stop in self.stops)
