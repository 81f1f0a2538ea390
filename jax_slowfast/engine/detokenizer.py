"""From a sequence's state to text: where the answer ends, why, and after how many steps."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import jax
import numpy as np

from jax_slowfast.checkpoint.tokenizer import Tokenizer
from jax_slowfast.decoding.state import State, Status
from jax_slowfast.engine.request import FinishReason, Frame, Result
from jax_slowfast.engine.sequence import Output
from jax_slowfast.engine.stops import Stops

NON_FINITE = "the model's logits were not finite: check its weights, or try float32"


@dataclass(frozen=True)
class Detokenizer:
    tokenizer: Tokenizer

    def has_stopped(self, stops: Sequence[str], state: State) -> bool:
        return Stops(self.tokenizer, stops).are_in(self._settled(state, int(state.steps)))

    def result(self, output: Output) -> Result:
        sequence, state, _ = output
        steps, early_stop = int(state.steps), sequence.settings.early_stop
        stops = Stops(self.tokenizer, sequence.stops)
        ids = self._settled(state, steps)
        reason: FinishReason
        if stops.are_in(ids):
            reason = "stop"
            length = bisect_left(range(len(ids)), True, key=lambda n: stops.are_in(ids[:n]))
            if early_stop:
                # Stop strings are checked every few steps, so go back to the one that completed it.
                steps = int(state.unmask_step[:length].max()) + 1
                ids = self._settled(state, steps)
        elif len(ids) < len(state.unmask_step):
            reason, length = "eos", len(ids) + 1
        else:
            reason, length = "length", len(ids)
        if state.status == Status.NON_FINITE and steps == state.steps:
            return Result.failure(sequence.index, sequence.id, NON_FINITE)

        shown = slice(length if early_stop else None)
        return Result(
            index=sequence.index,
            id=sequence.id,
            text=stops.text(ids),
            finish_reason=reason,
            token_ids=state.canvas.response[shown].tolist(),
            unmask_step=state.unmask_step[shown].tolist(),
            confidence=state.confidence[shown].tolist(),
            tokens=length,
            steps=steps,
            passes=steps - int(state.drafted[:steps].sum()),
            rows_computed=int(state.recomputed[:steps].sum()),
        )

    def frames(self, output: Output) -> Iterator[Frame]:
        """One for each step of the latest forward pass. The first has that pass's time."""
        state = output.state
        result = None if state.running else self.result(output)
        first = np.flatnonzero(~state.drafted[: state.steps])[-1]
        steps = range(first, (result and result.steps) or state.steps)
        for step in steps:
            own = output if step == first else output._replace(seconds=0.0)
            yield self._frame(own, step, result if step == steps[-1] else None)

    def _frame(self, output: Output, step: int, result: Result | None) -> Frame:
        sequence, state, seconds = output
        settled, stops = self._settled(state, step + 1), Stops(self.tokenizer, sequence.stops)
        predicted, phase = jax.tree.map(lambda ring: ring[step % len(ring)], state.record)
        pairs = zip(state.response.tolist(), state.unmask_step.tolist(), strict=True)
        return Frame(
            step=step,
            text=result.text if result else stops.text(settled, partial=True),
            token_ids=[token if 0 <= written <= step else None for token, written in pairs],
            committed=np.flatnonzero(state.unmask_step == step).tolist(),
            predictions={
                position: (int(predicted.tokens[position]), float(predicted.confidence[position]))
                for position in np.flatnonzero(predicted.scores > -np.inf).tolist()
            },
            fast=bool(phase.fast),
            span=(int(phase.start), int(phase.end)),
            horizon=int(phase.horizon) or None,
            view=int(state.views[step]),
            rows_computed=int(state.recomputed[step]),
            seconds=seconds,
            result=result,
        )

    def _settled(self, state: State, steps: int) -> list[int]:
        """The tokens before the first mask or end token, as they stood after `steps` steps."""
        pairs = zip(state.canvas.response.tolist(), state.unmask_step.tolist(), strict=True)
        end_ids = self.tokenizer.end_ids
        kept = takewhile(lambda pair: 0 <= pair[1] < steps and pair[0] not in end_ids, pairs)
        return [token for token, _ in kept]
