"""The PyTorch program that the speed is measured against does the same work."""

import pytest
from support import TRACES, tiny

from jax_slowfast.config.settings import Settings

pytestmark = pytest.mark.external


@pytest.mark.parametrize("trace", TRACES, ids=lambda trace: trace["id"])
def test_the_peer_matches_the_traces(trace):
    from peer.model import Model
    from peer.samplers import Generation

    model, conventions = tiny(trace["model"])
    options = Settings(**trace["options"]).in_force(conventions.rules)
    generation = Generation(Model(model, 512), conventions, trace["prompt_ids"], options)
    assert generation.run() == trace["token_ids"]
    assert generation.unmask_step.tolist() == trace["unmask_step"]
    assert generation.steps == trace["steps"]


def test_the_comparison_runs(capsys):
    import compare_peer

    compare_peer.main(["demo", "same", "--presets", "fast-dllm", "--rounds", "2"])
    assert "| fast-dllm | 2 of 2 | " in capsys.readouterr().out
