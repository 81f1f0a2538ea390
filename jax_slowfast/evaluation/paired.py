"""How two runs differ on the same rows."""

import math
import statistics
from collections.abc import Sequence

Z_95 = statistics.NormalDist().inv_cdf(0.975)


def paired_difference(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, float]:
    """The mean difference of scores from 0 to 1, and its 95% interval.

    As Agresti and Min (2005) do, the interval adds half a row to each of the four outcomes. So two
    runs that agree on a few rows do not get an interval of no width.
    """
    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    count = len(differences) + 2
    centre = sum(differences) / count
    variance = (sum(d * d for d in differences) + 1) / count - centre**2
    reach = Z_95 * math.sqrt(variance / count)
    low, high = max(-1.0, centre - reach), min(1.0, centre + reach)
    return {"mean": statistics.fmean(differences), "low": low, "high": high}
