"""The PyTorch program that the speed is measured against does the same work."""

import pytest
from support import TRACES, resolved, sample, tiny

from jax_slowfast.config.presets import load_settings

pytestmark = pytest.mark.external


@pytest.mark.parametrize("trace", TRACES, ids=lambda trace: trace["id"])
def test_the_peer_matches_the_traces(trace):
    from scripts.benchmarks.peer.model import Model
    from scripts.benchmarks.peer.samplers import Generation

    model, conventions = tiny(trace["model"])
    options = resolved(conventions, **trace["options"], early_stop=False).in_force()
    generation = Generation(Model(model, 512), conventions, trace["prompt_ids"], options)
    assert generation.run() == trace["token_ids"]
    assert generation.unmask_step.tolist() == trace["unmask_step"]
    assert generation.steps == trace["steps"]


@pytest.mark.parametrize("preset", ["default", "balanced"])
def test_the_peer_follows_a_suffix_window_and_stops_early(preset):
    from scripts.benchmarks.peer.model import Model
    from scripts.benchmarks.peer.samplers import Generation

    (model, conventions), prompts = tiny("llada-tiny"), [each["prompt_ids"] for each in TRACES[:6]]
    settings = load_settings(preset).override({"gen_length": 60, "block_length": 16})
    states = sample(model, conventions, prompts, **settings.given)
    assert any(state.masked.any() for state in states)
    for prompt, state in zip(prompts, states, strict=True):
        generation = Generation(
            Model(model, 512),
            conventions,
            prompt,
            resolved(conventions, **settings.given).in_force(),
        )
        assert generation.run() == state.response.tolist()


def test_the_comparison_runs(capsys):
    from scripts import compare_peer

    names = ["balanced", "default", "fast-dllm"]
    assert set(names) <= set(compare_peer.PEER_PRESETS)
    compare_peer.main(["demo", "same", "--presets", *names, "--rounds", "2"])
    table = capsys.readouterr().out
    assert all(f"| {name} | 2 of 2 | " in table for name in names)
