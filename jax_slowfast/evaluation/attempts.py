"""What several answers to each problem achieve together: pass@k, and a majority vote."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from jax_slowfast.evaluation.tasks.benchmarks import Benchmark
from jax_slowfast.jobs.fingerprints import digest

NOTHING_FOUND = "[invalid]"
"""What the harness's filters give for an answer that they cannot read."""


def pass_at_k(attempts: Sequence[Sequence[float]]) -> dict[str, float] | None:
    """The unbiased estimate of Chen et al. (arXiv 2107.03374), for n and each power of 2 below it.

    None unless each answer is right or wrong.
    """
    if not all(value in (0, 1) for values in attempts for value in values):
        return None
    n, wrong = len(attempts[0]), [values.count(0) for values in attempts]
    return {
        str(k): fmean(1 - math.comb(count, k) / math.comb(n, k) for count in wrong)
        for k in sorted({n, *(2**power for power in range(n.bit_length()))})
    }


def majority_vote(
    attempts: Sequence[Sequence[float]], ballots: Sequence[str | None]
) -> float | None:
    """The mean score of each problem's commonest answer. Ties go to the earliest sample."""
    if not any(ballots):
        return None
    scores, n = [], len(attempts[0])
    for number, values in enumerate(attempts):
        votes = ballots[number * n : (number + 1) * n]
        leaders = Counter(filter(None, votes)).most_common(1)
        scores.append(values[votes.index(leaders[0][0])] if leaders else values[0])
    return fmean(scores)


def ballot(benchmark: Benchmark, task: Any, metric: str, extracted: Sequence[Any]) -> str | None:
    """A digest that answers share if the metric reads them alike. None means no vote."""
    text: Any = extracted[0]
    if metric == "pass@1" or not isinstance(text, str) or text == NOTHING_FOUND:
        return None  # Right programs seldom share a text.
    if benchmark.extract:
        text = benchmark.extract(text)
    elif metric == "math_verify":
        from math_verify import parse

        text = next(iter(parse(text)), None)
    else:
        listed = (entry for entry in task.config.metric_list or () if entry["metric"] == metric)
        options: dict[str, Any] = next(listed, {})
        for pattern in options.get("regexes_to_ignore") or ():
            text = re.sub(pattern, "", text)
        text = text.lower() if options.get("ignore_case") else text
    return None if text is None or not (said := str(text).strip()) else digest(said)
