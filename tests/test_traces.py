"""The original code's tokens, steps and views."""

from itertools import groupby

import numpy as np
import plain
import pytest
from support import TRACES, assert_matches, sample, tiny

from jax_slowfast.settings import Settings

CASES = {name: list(rows) for name, rows in groupby(TRACES, lambda row: row["id"][:-2])}


def test_every_trace_is_here():
    cached = [row for row in TRACES if row["options"].get("cache", "none") != "none"]
    assert (len(TRACES), len(cached), sum(map(len, CASES.values()))) == (105, 48, 105)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("slots", [1, 2], ids=["alone", "batched_with_refill"])
def test_traces_match(case, slots):
    traces = CASES[case]
    prompts = [trace["prompt_ids"] for trace in traces]
    # A neighbour of another length, since the three prompts of a case may be equally long.
    rows = sample(
        *tiny(traces[0]["model"]), [[5] * 40, *prompts], slots=slots, **traces[0]["options"]
    )
    for row, trace in zip(rows[1:], traces, strict=True):
        assert_matches(row, trace)


@pytest.mark.parametrize("case", CASES)
def test_the_plain_implementation_matches_too(case):
    trace = CASES[case][0]
    model, conventions = tiny(trace["model"])
    settings = Settings(**trace["options"])
    record = plain.generate(
        lambda: plain.Network(model), conventions, trace["prompt_ids"], settings
    )
    for field in ("token_ids", "unmask_step", "steps", "view"):
        assert record[field] == trace[field]
    np.testing.assert_allclose(record["confidence"], trace["confidence"], atol=1e-3)
