"""The PyTorch program that the speed is measured against does the same work."""

import pytest
from support import TRACES, resolved, sample, tiny

from jax_slowfast.config.presets import load_settings

pytestmark = pytest.mark.external


@pytest.fixture(autouse=True)
def one_thread():
    """On busy cores, PyTorch's threads only spin."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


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

    model, conventions = tiny("llada-tiny")
    prompts = [trace["prompt_ids"] for trace in TRACES[:6]]
    settings = load_settings(preset).override({"gen_length": 60, "block_length": 16})
    states = sample(model, conventions, prompts, **settings.given, early_stop=True)
    assert any(state.masked.any() for state in states)
    peer, options = Model(model, 512), resolved(conventions, **settings.given).in_force()
    for prompt, state in zip(prompts, states, strict=True):
        assert Generation(peer, conventions, prompt, options).run() == state.response.tolist()


def test_the_comparison_runs(capsys):
    """With one preset, since the tests above hold the peer to the others' samplers and caches."""
    from scripts import compare_peer

    assert {"balanced", "default", "fast-dllm"} <= set(compare_peer.PEER_PRESETS)
    compare_peer.main(["demo", "same", "--presets", "fast-dllm", "--rounds", "2"])
    assert "| fast-dllm | 2 of 2 | " in capsys.readouterr().out
