"""The manual's family reads a checkpoint as the manual says."""

import re
from pathlib import Path

import pytest
from support import A2D_SIZES, publish

import jax_slowfast as sf
from jax_slowfast.decoding.resolve import resolve
from jax_slowfast.models.families import FAMILIES

PAGE = Path(__file__).parents[2] / "docs" / "development.md"


def test_one_file_and_one_line_give_a_family(tmp_path, monkeypatch):
    section, names = PAGE.read_text().partition("## Adding a family")[2], {}
    exec(re.search(r"(?s)```python\n(.*?)```", section)[1], names)
    monkeypatch.setitem(FAMILIES, "acme", names["ACME"])
    entries = {**A2D_SIZES, "mask_token_id": 198, "eos_token_id": 197, "acme_block": 4}
    model = sf.load(publish(tmp_path / "plain", "acme", entries), mesh="data=1")
    found = resolve(sf.Settings(), model.conventions).in_force()
    assert (found["cache"], found["block_length"], found["threshold"]) == ("exact", 4, 0.8)
    assert model.network.embedding.shape == (200, 24)
    with pytest.raises(sf.InputError, match="acme_gates"):
        publish(tmp_path / "gated", "acme", {**entries, "acme_gates": True})
