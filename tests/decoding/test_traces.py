"""The original code's tokens, steps and views."""

from functools import partial
from itertools import cycle, groupby

import numpy as np
import plain
import pytest
from support import (
    TRACES,
    assert_matches,
    exactly,
    on_devices,
    sample,
    thinned,
    tiny,
)

from jax_slowfast.engine.devices.replicas import Replicas

CASES = {name: list(rows) for name, rows in groupby(TRACES, lambda row: row["id"][:-2])}


def test_every_trace_is_here():
    cached = [row for row in TRACES if row["options"].get("cache", "none") != "none"]
    assert (len(TRACES), len(cached), sum(map(len, CASES.values()))) == (105, 48, 105)


def replay(case, mesh, *, alone):
    traces = CASES[case]
    name, prompts = traces[0]["model"], [trace["prompt_ids"] for trace in traces]
    run = partial(sample, Replicas(*on_devices(name, mesh)), tiny(name)[1], **traces[0]["options"])
    # A neighbour of another length, since the three prompts of a case may be equally long.
    rows = run([[5] * 40, *prompts])[1:]
    rows += [run([prompt])[0] for prompt in prompts if alone]
    for row, trace in zip(rows, cycle(traces)):
        assert_matches(row, trace)


@pytest.mark.parametrize("case", thinned(CASES, 3))
def test_traces_match_batched_with_refill_and_alone(case):
    replay(case, "data=1", alone=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_traces_match_on_a_mesh(case):
    replay(case, "model=2", alone=False)


@pytest.mark.parametrize("case", thinned(CASES, 3))
def test_the_plain_implementation_matches_too(case):
    trace = CASES[case][0]
    model, conventions = tiny(trace["model"])
    settings = exactly(**trace["options"])
    record = plain.generate(
        lambda: plain.Network(model), conventions, trace["prompt_ids"], settings
    )
    for field in ("token_ids", "unmask_step", "steps", "view"):
        assert record[field] == trace[field]
    np.testing.assert_allclose(record["confidence"], trace["confidence"], atol=1e-3)
