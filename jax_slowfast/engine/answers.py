"""Reads a row's answer off its canvas: where it ends, why, and after how many steps."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING

from jax_slowfast.engine.request import FinishReason, Result
from jax_slowfast.loop import Status

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from jax_slowfast.loop import State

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
            return Result(index=self.index, id=self.id, finish_reason="error", error=NON_FINITE)

        text = self.decode(ids)
        cut = min((text.index(stop) for stop in self.stops if stop in text), default=None)
        shown = slice(length if self.early_stop else None)
        return Result(
            index=self.index,
            id=self.id,
            text=text[:cut],
            finish_reason=reason,
            token_ids=row.canvas.response[shown].tolist(),
            unmask_step=row.unmask_step[shown].tolist(),
            confidence=row.confidence[shown].tolist(),
            tokens=length,
            steps=steps,
            passes=steps,
            rows_computed=int(row.fresh_rows[:steps].sum()),
        )

    def _settled(self, row: State, steps: int) -> list[int]:
        """The tokens before the first mask or end token, as they stood after `steps` steps."""
        pairs = zip(row.canvas.response.tolist(), row.unmask_step.tolist(), strict=True)
        kept = takewhile(lambda pair: 0 <= pair[1] < steps and pair[0] not in self.end_ids, pairs)
        return [token for token, _ in kept]

    def _holds_stop(self, ids: Sequence[int]) -> bool:
        text = self.decode(ids) if self.stops else ""
        return any(stop in text for stop in self.stops)
