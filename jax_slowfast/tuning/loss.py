"""What a candidate loses against the plain sampler, and whether that is within a budget."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from jax_slowfast.evaluation.paired import paired_difference, rows_to_rule_out


class Loss(NamedTuple):
    """Points lost on the same rows, with the paired 95% interval."""

    points: float
    least: float
    most: float
    rows: int
    gains: float
    """The summed gain on the rows that scored better."""

    @classmethod
    def of(cls, ours: Sequence[float], plain: Sequence[float]) -> Self:
        lost = paired_difference(plain, ours)
        gains = sum(max(0, a - b) for a, b in zip(ours, plain, strict=True))
        return cls(100 * lost["mean"], 100 * lost["low"], 100 * lost["high"], len(ours), gains)

    def clears(self, budget: float) -> bool:
        """Requires the whole interval within it, since the best of many is often lucky."""
        return self.most <= budget or self.points <= 0

    def is_hopeless(self, budget: float, all_rows: int) -> bool:
        """Whether the loss so far, less two standard errors, is over all rows' budget."""
        return self.points * self.rows - 200 * math.sqrt(self.gains) > budget * all_rows

    def rows_needed(self, budget: float) -> float:
        """How many would bring the interval within the budget, if they went on as they began."""
        mean = self.points / 100
        return rows_to_rule_out(budget / 100, mean, mean + 2 * self.gains / self.rows)


class Losses(NamedTuple):
    """Each must keep the budget by itself: a better score does not pay for garbled text."""

    score: Loss
    repeats: Loss | None
    """The rise in answers that repeat a word or a phrase, if that was measured."""

    @property
    def measured(self) -> list[Loss]:
        return [loss for loss in self if loss]

    @property
    def points(self) -> float:
        return max(loss.points for loss in self.measured)

    def clears(self, budget: float) -> bool:
        return all(loss.clears(budget) for loss in self.measured)

    def is_hopeless(self, budget: float, all_rows: int) -> bool:
        return any(loss.is_hopeless(budget, all_rows) for loss in self.measured)
