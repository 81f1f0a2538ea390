"""What a reader sees in a run's answers, and a score that reads one number does not."""

import re
from collections.abc import Iterable
from statistics import fmean
from typing import Self

import numpy as np
from jaxtyping import Bool, Int

from jax_slowfast.evaluation.paired import paired_difference
from jax_slowfast.io.tables import Row
from jax_slowfast.jobs.fingerprints import digest

LONGEST_PHRASE = 128
"""In words and marks. It bounds the search, whose cost is this times the text's length."""
LOOPING_WORD = 4
"""How often a lone word with marks must come round: "very, very" and "x + x + x" are no loops."""


def has_repeat(text: str) -> bool:
    """Whether a word or a phrase is said twice in a row, the usual flaws of parallel decoding.

    Only words with letters count, since numbers repeat by right, as in "1 1/2".
    """
    pieces = re.findall(r"\w+|[^\w \t]", text.casefold())
    ids = np.unique(np.array(pieces, object), return_inverse=True)[1]
    is_word = np.array([any(map(str.isalpha, piece)) for piece in pieces])
    for length in range(1, min(len(pieces) // 2, LONGEST_PHRASE) + 1):
        recurs, words = ids[length:] == ids[:-length], _sums(is_word[:-length], length)
        if ((_sums(recurs, length) == length) & (words >= min(length, 2))).any():
            return True
        looped = _sums(recurs, span := (LOOPING_WORD - 1) * length) == span
        if (looped & (words[: len(looped)] > 0)).any():
            return True
    return False


def _sums(flags: Bool[np.ndarray, " n"], width: int) -> Int[np.ndarray, " windows"]:
    """Over each window of that width."""
    totals = np.cumsum(np.append(0, flags))
    return totals[width:] - totals[:-width]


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
        """The share of the answers that have a repeat."""
        found = [answer[1] for answer in self._answers if answer]
        return fmean(found) if found else None

    def compared_with(self, first: Self) -> Row:
        """Over the requests that both runs answered."""
        pairs = [pair for pair in zip(self._answers, first._answers, strict=True) if all(pair)]
        if first is self or not pairs:
            return {"same_answers": None, "repeats_difference": None}
        ours, theirs = ([repeat for _, repeat in side] for side in zip(*pairs, strict=True))
        return {
            "same_answers": fmean(a == b for a, b in pairs),
            "repeats_difference": paired_difference(ours, theirs),
        }


def score_hides_repeats(figures: Row) -> bool:
    """Whether repeats surely rose, and by more than the score fell."""
    rise, score = figures["repeats_difference"], figures["difference"] or {"mean": 0}
    return bool(rise) and rise["low"] > max(0, -score["mean"])
