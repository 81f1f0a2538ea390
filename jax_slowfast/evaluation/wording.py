"""What a reader sees in a run's answers, and a score that reads one number does not."""

import re
from collections.abc import Iterable
from statistics import fmean
from typing import Self

from jax_slowfast.evaluation.paired import paired_difference
from jax_slowfast.io.tables import Row
from jax_slowfast.jobs.fingerprints import digest

_REPEAT = re.compile(r"\b(\w+)[ \t]+\1\b", re.IGNORECASE)


def has_repeat(text: str) -> bool:
    """Whether a word is said twice in a row, which is the usual flaw of parallel decoding."""
    return _REPEAT.search(text) is not None


class Wording:
    """A digest of each answer, and whether it has a repeat."""

    def __init__(self, texts: Iterable[str | None]) -> None:
        """None stands for a request that has no text: a failure, or a likelihood."""
        self._answers = [
            None if text is None else (digest(text.strip()), float(has_repeat(text)))
            for text in texts
        ]

    @property
    def repeats(self) -> float | None:
        """The share of the answers that have one."""
        found = [each[1] for each in self._answers if each]
        return fmean(found) if found else None

    def compared_with(self, first: Self) -> Row:
        """Over the requests that both runs answered."""
        pairs = [pair for pair in zip(self._answers, first._answers, strict=True) if all(pair)]
        if first is self or not pairs:
            return {"same_answers": None, "repeats_difference": None}
        ours, theirs = ([each[1] for each in side] for side in zip(*pairs, strict=True))
        return {
            "same_answers": fmean(a == b for a, b in pairs),
            "repeats_difference": paired_difference(ours, theirs),
        }


def score_hides_repeats(figures: Row) -> bool:
    """Whether repeats surely rose, and by more than the score fell."""
    rise, score = figures["repeats_difference"], figures["difference"] or {"mean": 0}
    return bool(rise) and rise["low"] > max(0, -score["mean"])
