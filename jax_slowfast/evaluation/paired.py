"""How two runs differ on the same rows, by the score interval of Tango (1998).

It holds where few rows differ, or none, which is where a loss of a point is decided.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from statistics import NormalDist, fmean

Z_95 = NormalDist().inv_cdf(0.975)
GRID = 10**6


def wilson_interval(share: float, rows: int) -> tuple[float, float]:
    """At 95%. Unlike the standard error, it does not vanish where all rows are right, or none."""
    spread = Z_95**2 / rows
    middle = (share + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return max(0, middle - margin), min(1, middle + margin)


def paired_difference(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, float]:
    """The mean difference of scores from 0 to 1, and its 95% interval."""
    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    mean = fmean(differences)
    # Partial scores count as whole ones that vary at least as much.
    differing = max(abs(mean), fmean(d * d for d in differences))

    def highest(mean: float) -> float:
        def is_ruled_out(bound: int) -> bool:
            return rows_to_rule_out(bound / GRID, mean, differing) <= len(differences)

        return (bisect_left(range(-GRID, GRID), True, key=is_ruled_out) - GRID) / GRID

    return {"mean": mean, "low": -highest(-mean), "high": highest(mean)}


def rows_to_rule_out(bound: float, mean: float, differing: float) -> float:
    """How many rows bring the interval below `bound`, if the share `differing` of them differ."""
    if bound <= mean:
        return math.inf
    # The likeliest share of rows that differ downwards, were `bound` the true mean.
    half = (differing - (2 - mean) * bound) / 4
    down = half + math.sqrt(max(0, half**2 + (differing - mean) * bound * (1 - bound) / 4))
    margin, gap = Z_95 * math.sqrt(2 * down + bound * (1 - bound)), bound - mean
    # This solves gap·n = margin·√n + ¼. Without the quarter row, small counts cover too little.
    return ((margin + math.sqrt(margin**2 + gap)) / (2 * gap)) ** 2
