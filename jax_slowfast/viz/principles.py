"""How well one run follows the paper's three principles, over the positions of its answer."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from jax_slowfast.engine.request import Frame

Cases = Iterator[tuple[bool, bool]]
"""Whether each case is one that the principle favours, and whether it came out so."""


class Rate(NamedTuple):
    label: str
    hits: int
    cases: int


class Principle(NamedTuple):
    """It holds where the first rate is the higher."""

    name: str
    measure: str
    rates: tuple[Rate, Rate]


def principles(frames: Sequence[Frame], length: int) -> list[Principle]:
    uncommitted = list(_uncommitted(frames, length))
    middle = median([confidence for confidence, _ in uncommitted] or [0])
    return [
        Principle(
            "Certainty",
            "Predictions that were not committed, and yet were the final token",
            _rates(
                ((confidence >= middle, right) for confidence, right in uncommitted),
                f"surer half, from {middle:.2f}",
                "less sure half",
            ),
        ),
        Principle(
            "Convergence",
            "Predictions that were the same as in the step before",
            _rates(_convergence(frames, length), "later half of the steps", "earlier half"),
        ),
        Principle(
            "Position",
            "Candidates that were committed",
            _rates(_position(frames, length), "next to written text", "among masks"),
        ),
    ]


def given(frames: Sequence[Frame]) -> set[int]:
    """The positions that a template had filled before the first step."""
    return _written(frames[0]) - {*frames[0].committed}


def _uncommitted(frames: Sequence[Frame], length: int) -> Iterator[tuple[float, bool]]:
    """Each one's confidence, and whether it was the final token, as a committed one must be."""
    final = frames[-1].token_ids
    for frame in frames:
        for position, (token, confidence) in frame.predictions.items():
            if position < length and frame.token_ids[position] is None:
                yield confidence, token == final[position]


def _convergence(frames: Sequence[Frame], length: int) -> Cases:
    for before, frame in pairwise(frames):
        for position in frame.predictions.keys() & before.predictions.keys() & {*range(length)}:
            same = frame.predictions[position][0] == before.predictions[position][0]
            yield 2 * frame.step > frames[-1].step, same


def _position(frames: Sequence[Frame], length: int) -> Cases:
    written = {-1} | given(frames)  # -1 is the prompt's last token.
    for frame in frames:
        for position in (frame.predictions.keys() & {*range(length)}) - written:
            yield (
                bool({position - 1, position + 1} & written),
                frame.token_ids[position] is not None,
            )
        written = {-1} | _written(frame)


def _written(frame: Frame) -> set[int]:
    return {position for position, token in enumerate(frame.token_ids) if token is not None}


def _rates(cases: Iterable[tuple[bool, bool]], favoured: str, other: str) -> tuple[Rate, Rate]:
    hits, counts = [0, 0], [0, 0]
    for is_favoured, hit in cases:
        hits[is_favoured] += hit
        counts[is_favoured] += 1
    return Rate(favoured, hits[True], counts[True]), Rate(other, hits[False], counts[False])
