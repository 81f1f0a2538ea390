"""Speculation changes the passes, and nothing else."""

import dataclasses

import numpy as np
import plain
import pytest
from support import (
    SCRIPT,
    TRACES,
    assert_matches,
    exactly,
    generator,
    random_script,
    sample,
    tiny,
)

from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.request import Request

PROMPTS = [trace["prompt_ids"] for trace in TRACES[3:6]]


def steps_a_pass(rows):
    steps = sum(row.steps for row in rows)
    return steps / sum(row.passes.sum() for row in rows)


def assert_lossless(rows, records):
    for row, record in zip(rows, records, strict=True):
        assert_matches(row, {name: value for name, value in record.items() if name != "fresh_rows"})
        assert not row.recomputed[row.passes == 0].any()
    assert steps_a_pass(rows) > 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llada-tiny", "dream-tiny"])
def test_four_drafts_replay_the_original_code_in_far_fewer_passes(name):
    def is_plain(options):
        one_a_step = options.get("steps", options["gen_length"]) == options["gen_length"]
        simple = not (options.get("cfg_scale") or options.get("cache", "none") != "none")
        return options["sampler"] == "fixed" and one_a_step and simple

    options = next(t["options"] for t in TRACES if t["model"] == name and is_plain(t["options"]))
    traces = [t for t in TRACES if (t["model"], t["options"]) == (name, options)]
    rows = sample(*tiny(name), [t["prompt_ids"] for t in traces], **options, speculate=4)
    assert_lossless(rows, traces)
    assert steps_a_pass(rows) >= 1.8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "dream-tiny",
            {"sampler": "slowfast", "slow_steps": 2, "cache": "dual", "cfg_scale": 0.5},
        ),
        (
            "llada-tiny",
            {"sampler": "threshold", "threshold": 0.98, "cache": "prefix", "suffix_window": 3},
        ),
        ("dream-tiny", {"sampler": "fixed", "steps": 25, "cache": "rolling"}),
    ],
    ids=["dual", "prefix", "rolling"],
)
def test_drafts_share_a_kv_cache_without_changing_it(family, options):
    model, conventions = tiny(family)
    options, suffixes = {"gen_length": 40, "block_length": 16, **options}, [[7, 8], [], [197]]
    records = [
        plain.generate(lambda: plain.Network(model), conventions, prompt, exactly(**options), end)
        for prompt, end in zip(PROMPTS, suffixes, strict=True)
    ]
    rows = sample(model, conventions, PROMPTS, suffixes=suffixes, speculate=3, **options)
    assert_lossless(rows, records)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"sampler": "slowfast", "slow_steps": 2, "high_confidence": 0.99},
        {"sampler": "entropy", "defer_repeats": True},
        {"sampler": "fixed", "confidence": "random"},
        {"sampler": "threshold", "confidence": "random", "threshold": 1},
    ],
    ids=lambda options: options["sampler"],
)
def test_a_model_that_changes_its_mind_with_every_token_and_view(options):
    """Most drafts are wrong here, and one that was taken for right would show."""
    prompts = [[2 + n % 4] * (1 + n // 4) for n in range(24)]
    options = {"gen_length": 30, "block_length": 12, **options}
    alone, drafting = (
        sample(random_script(1, states=3), SCRIPT, prompts, slots=4, speculate=n, **options)
        for n in (0, 4)
    )
    for row, expected in zip(drafting, alone, strict=True):
        for name in ("response", "unmask_step", "steps", "views"):
            np.testing.assert_array_equal(getattr(row, name), getattr(expected, name))
        np.testing.assert_allclose(row.confidence, expected.confidence, atol=1e-6)
    assert steps_a_pass(drafting) > 1


@pytest.mark.slow
def test_a_stream_has_every_step_and_a_stop_string_cuts_a_pass_short():
    model, settings = generator("demo"), Settings(sampler="fixed", gen_length=48)
    question = "Tom has 9 coins. He loses 4. He finds 6 coins. How many does he have?"

    def run(stop, **changes):
        return list(
            model.stream(Request(question, stop=stop), settings.override(changes), raw=False)
        )

    def without_costs(frame):
        costs = {"seconds": 0, "rows_computed": 0, "result": None}
        tokens = {place: token for place, (token, _) in frame.predictions.items()}
        return dataclasses.replace(frame, predictions=tokens, **costs)

    for stop in ("Tom", "with", "9"):
        alone, drafting = run(stop), run(stop, speculate=4)
        assert list(map(without_costs, drafting)) == list(map(without_costs, alone))
        result = drafting[-1].result
        assert (result.steps, result.token_ids) == (len(alone), alone[-1].result.token_ids)
        assert result.passes == sum(frame.rows_computed > 0 for frame in drafting) < result.steps
        assert not any(frame.result for frame in drafting[:-1])
