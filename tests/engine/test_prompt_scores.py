"""A server's scores for a prompt, which it takes a chunk at a time."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from support import STACKED, on_devices, thinned, tiny

from jax_slowfast.engine.devices.replicas import Replicas
from jax_slowfast.engine.likelihood.masking import MaskedBatch, log_probs
from jax_slowfast.engine.likelihood.prompts import PromptScorer
from jax_slowfast.models.hardware import Hardware

IDS = np.random.default_rng(0).integers(0, 196, (2, 256), np.int32)


@pytest.mark.parametrize("mesh", thinned(["data=1", "model=2", "stacked"], 3))
def test_chunks_give_the_scores_of_one_pass_and_cost_only_their_tokens(mesh, monkeypatch):
    model, conventions = tiny("nemotron-tiny")
    columns = np.tile(np.arange(256, dtype=np.int32), (2, 1))
    batch = MaskedBatch(IDS, np.int32([256, 256]), IDS, columns, np.roll(IDS, -1, 1))
    expected = log_probs(model, batch, None)
    if mesh == "stacked":
        monkeypatch.setattr(Hardware, "of", lambda *_: replace(STACKED, ridge=64))
    replicas = Replicas(*on_devices("nemotron-tiny", mesh.replace("stacked", "data=1")))
    scorer = PromptScorer(replicas, conventions, 256, top=3)
    for row, length, passes in [(0, 256, 4), (1, 10, 1), (0, 65, 1), (1, 66, 2), (0, 1, 1)]:
        thread = replicas[0].thread
        with patch.object(thread, "submit", wraps=thread.submit) as submit:
            target, best, best_token = scorer.score(IDS[row, :length].tolist())
        assert (submit.call_count, scorer.chunk, best.shape) == (passes, 64, (length - 1, 3))
        np.testing.assert_allclose(target, expected.target[row, : length - 1], atol=1e-3)
        np.testing.assert_allclose(best[:, 0], expected.best[row, : length - 1], atol=1e-3)
        assert best_token[:, 0].tolist() == expected.best_token[row, : length - 1].tolist()
