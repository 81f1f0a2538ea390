"""Reads each answer from the left between passes, and tells the loop what may come next."""

from __future__ import annotations

from itertools import takewhile

import numpy as np
from jaxtyping import Bool, UInt32

from jax_slowfast.decoding.grammar import GrammarOutput
from jax_slowfast.decoding.state import State, Status
from jax_slowfast.engine.constraints.constraint import Constraint


class BatchMatcher:
    """Reads the answers in one batch's slots after each pass, for the loop's next call."""

    def __init__(self, slots: int, words: int) -> None:
        self._shape = slots, words
        self._matchers: dict[int, _Answer] = {}
        self._refused: list[int] = []

    def admit(self, slot: int, constraint: Constraint | None, length: int) -> None:
        self._matchers.pop(slot, None)
        if constraint:
            self._matchers[slot] = _Answer(constraint, length)

    def read(self, state: State, occupied: Bool[np.ndarray, " B"]) -> bool:
        """Whether any answer must be rewound."""
        if not self._matchers:
            return False
        final = np.where(state.open, -1, state.response)
        live = occupied & np.isin(state.status, (Status.RUNNING, Status.DONE))
        # An ended answer needs no more bitmasks. An idle slot may also await its shared prefix.
        for slot in [
            n for n, matcher in self._matchers.items() if matcher.has_refused and not live[n]
        ]:
            del self._matchers[slot]
        self._refused = [
            slot
            for slot, matcher in self._matchers.items()
            if live[slot] and not matcher.accepts(final[slot].tolist())
        ]
        return bool(self._refused)

    def output(self) -> GrammarOutput | None:
        """For the next call, or None if no grammar is enforced. A rewind is given once."""
        if not (
            enforced := {n: matcher for n, matcher in self._matchers.items() if matcher.has_refused}
        ):
            return None
        output, words = GrammarOutput.blank(*self._shape), self._shape[1]
        for slot, matcher in enforced.items():
            output.valid[slot], output.bitmask[slot] = matcher.valid, matcher.bitmask(words)
        output.rewinds[self._refused], self._refused = True, []
        return output


class _Answer:
    """Follows one answer of at most `length` tokens, as it becomes final from the left."""

    def __init__(self, constraint: Constraint, length: int) -> None:
        self._matcher, self._length = constraint.matcher(), length
        self._constraint = constraint
        self.valid = 0
        """How many tokens are known to lead to a match."""
        self.has_refused = False
        self._bitmask: UInt32[np.ndarray, " words"] | None = None

    def accepts(self, final: list[int]) -> bool:
        """Reads on to the first position that is not final, which is -1, or to a wrong token."""
        for token in takewhile(lambda token: token >= 0, final[self.valid : self._length]):
            matcher, ends = self._matcher, token in self._constraint.tokenizer.end_ids
            if not (matcher.is_accepting() if ends else matcher.consume([token])):
                if self._constraint.matches_up_to_a_stop(final[: self._length]):
                    self._length = self.valid
                    break
                # The matcher rejected a token that its own bitmask allowed. Fail, since a retry
                # would pick it again.
                if self._bitmask is not None:
                    self._bitmask = self._bitmask * 0
                self.has_refused = True
                return False
            self.valid, self._bitmask = self.valid + 1, None
            if ends:
                self._length = self.valid
                break
        return True

    def bitmask(self, words: int) -> UInt32[np.ndarray, " words"]:
        """A bit for each token that may come next. What follows the answer is free."""
        if self.valid == self._length:
            return np.full(words, 2**32 - 1, np.uint32)
        if self._bitmask is None:
            self._bitmask = self._matcher.bitmask()[:words]
        return self._bitmask
