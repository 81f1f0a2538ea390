"""From a sequence's state to text: where the answer ends, why, and after how many steps."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from jax_slowfast.checkpoint.tokenizer import Tokenizer
from jax_slowfast.decoding.state import State, Status
from jax_slowfast.engine.request import FinishReason, Frame, Hole, Result, ToolCall
from jax_slowfast.engine.sequence import Output, Sequence
from jax_slowfast.engine.text.stops import Stops

NON_FINITE = "the model's logits were not finite: check its weights, or try float32"
ALL_RULED_OUT = "; or else a ban or a processor has left no token to choose"


class Message(NamedTuple):
    """The parts of a reply."""

    text: str
    reasoning_content: str
    tool_calls: list[ToolCall]


@dataclass(frozen=True)
class Detokenizer:
    tokenizer: Tokenizer

    def has_stopped(self, sequence: Sequence, state: State) -> bool:
        return self._stops(sequence).are_in(self._settled(state, int(state.steps)))

    def so_far(self, sequence: Sequence, state: State) -> Message:
        """What is settled of a running sequence. Each part only grows from step to step."""
        return self._message(sequence, self._settled(state, int(state.steps)), partial=True)

    def result(self, output: Output) -> Result:
        sequence, state, _ = output
        steps, early_stop = int(state.steps), sequence.settings.early_stop
        stops = self._stops(sequence)
        ids = self._settled(state, steps)
        reason: FinishReason
        if stops.are_in(ids):
            reason = "stop"
            length = bisect_left(range(len(ids)), True, key=lambda n: stops.are_in(ids[:n]))
            if early_stop:
                # Stop strings are checked every few steps, so go back to the one that completed it.
                steps = int(state.final_step[:length].max()) + 1
                ids = self._settled(state, steps)
        elif len(ids) < len(state.unmask_step):
            reason, length = "eos", len(ids) + 1
        else:  # A template that ends in text is whole, and was not cut short.
            reason, length = "length" if state.canvas.to_write[-1] else "stop", len(ids)
        if state.status == Status.NON_FINITE and steps == state.steps:
            error = self._why_no_token(sequence, ids)
            return Result.failure(sequence.index, sequence.id, error, sequence.sample)

        shown, message = slice(length if early_stop else None), self._message(sequence, ids)
        result = Result(
            index=sequence.index,
            id=sequence.id,
            text=message.text,
            finish_reason=reason,
            token_ids=state.canvas.response[shown].tolist(),
            unmask_step=state.unmask_step[shown].tolist(),
            confidence=state.confidence[shown].tolist(),
            tokens=length,
            steps=steps,
            passes=int(state.passes[:steps].sum()),
            rows_computed=int(state.recomputed[:steps].sum()),
            sample=sequence.sample,
            holes=self._holes(sequence, ids, state.confidence[:length].tolist()),
            reasoning_content=message.reasoning_content or None,
            tool_calls=message.tool_calls or None,
            top_logprobs=_top_logprobs(sequence, state, length if early_stop else None),
        )
        ends_turn = Stops(self.tokenizer, self.tokenizer.end_texts).are_in(ids[:length])
        constraint = sequence.constraint if reason == "eos" or ends_turn else None
        if constraint and (fault := constraint.fault_in(message.text, message.tool_calls)):
            return replace(result, finish_reason="error", error=str(fault), error_code=fault.code)
        return result

    def frames(self, output: Output) -> Iterator[Frame]:
        """One for each step of the latest forward pass. The first has that pass's time."""
        state = output.state
        result = None if state.running else self.result(output)
        first = np.flatnonzero(state.passes[: state.steps])[-1]
        steps = range(first, (result and result.steps) or state.steps)
        for step in steps:
            timed = output if step == first else output._replace(seconds=0.0)
            yield self._frame(timed, step, result if step == steps[-1] else None)

    def _frame(self, output: Output, step: int, result: Result | None) -> Frame:
        sequence, state, seconds = output
        shown = result or self._message(sequence, self._settled(state, step + 1), partial=True)
        predicted, phase = jax.tree.map(lambda ring: ring[step % len(ring)], state.record)
        length = len(state.response)  # The last block may reach past it.
        looked_at = np.flatnonzero(predicted.scores[:length] > -np.inf)
        end = min(int(phase.end), length)
        pairs = zip(*(array[looked_at].tolist() for array in predicted[:2]), strict=True)
        known = ~state.masked & (state.unmask_step <= step)
        return Frame(
            step=step,
            text=shown.text,
            token_ids=np.where(known, state.response, np.array(None)).tolist(),
            committed=np.flatnonzero(
                (state.unmask_step == step) | (state.revised & known)
            ).tolist(),
            predictions=dict(zip(looked_at.tolist(), pairs, strict=True)),
            fast=bool(phase.fast),
            span=(min(int(phase.start), end), end),
            horizon=min(int(phase.horizon), length) or None,
            view=int(state.views[step]),
            rows_computed=int(state.recomputed[step]),
            seconds=seconds,
            result=result,
            reasoning_content=shown.reasoning_content or "",
        )

    def _message(self, sequence: Sequence, ids: list[int], *, partial: bool = False) -> Message:
        thoughts, tools = sequence.thoughts, sequence.tools
        text = self._stops(sequence).text(ids, partial=partial)
        text, calls = tools.split(text, partial=partial) if tools else (text, [])
        reasoning = thoughts.text(ids, self.tokenizer, partial=partial) if thoughts else ""
        return Message(text, reasoning, calls)

    def _why_no_token(self, sequence: Sequence, ids: list[int]) -> object:
        settings, constraint = sequence.settings, sequence.constraint
        if constraint and (dead_end := constraint.dead_end_after(ids, settings)):
            return dead_end
        return NON_FINITE + (ALL_RULED_OUT if settings.ban or settings.processor else "")

    def _holes(
        self, sequence: Sequence, ids: list[int], confidence: list[float]
    ) -> list[Hole] | None:
        """Each is cut from the whole text, since a token's own text depends on its neighbours."""
        if sequence.template is None:
            return None
        text = self._stops(sequence).text
        whole = text(ids)
        return [
            Hole(
                text=whole[len(text(ids[: hole.start])) : len(text(ids[: hole.stop]))],
                probability=math.prod(inside)
                if (inside := confidence[hole.start : hole.stop])
                else None,
            )
            for hole in sequence.template.holes
        ]

    def _stops(self, sequence: Sequence) -> Stops:
        given = sequence.template.given_until if sequence.template else 0
        markers = sequence.tools.markers if sequence.tools else None
        return Stops(self.tokenizer, sequence.stops, given, sequence.thoughts, markers)

    def _settled(self, state: State, steps: int) -> list[int]:
        """The tokens that were final after `steps` steps, up to the first end token."""
        final = ~state.open & (state.final_step < steps)
        for end in self.tokenizer.end_ids:
            final &= state.response != end
        return state.response[: np.append(final, False).argmin()].tolist()


def _top_logprobs(
    sequence: Sequence, state: State, length: int | None
) -> list[list[tuple[int, float]]] | None:
    """Without tokens that could not have been chosen."""
    if not ((count := sequence.settings.top_logprobs) and state.top):
        return None
    shown = length or sequence.settings.gen_length
    tokens, probabilities = (array[:shown, :count].tolist() for array in state.top)
    return [
        [(token, math.log(p)) for token, p in zip(*pair, strict=True) if p > 0]
        for pair in zip(tokens, probabilities, strict=True)
    ]
