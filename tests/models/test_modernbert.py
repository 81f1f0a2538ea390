"""Real pretrained weights, from the hub."""

from pathlib import Path

import numpy as np
import pytest
from support import load_model

import jax_slowfast as sf
from jax_slowfast import generate
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.models.hardware import SMALL_ON_A_CPU, Hardware

pytestmark = pytest.mark.external


def test_logits_match_transformers():
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForMaskedLM

    checkpoint = Checkpoint("answerdotai/ModernBERT-base")
    tokenizer = checkpoint.tokenizer
    # Long enough for the local layers' window to matter.
    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split()[:150])
    ids = np.array(
        [[*tokenizer.encode_prompt(text), *[tokenizer.mask_id] * 8, *tokenizer.closing_ids]]
    )
    assert ids.shape[1] > 140
    logits = load_model(checkpoint, "float32")(ids)  # This fetches the weights for both.
    # In float64, since some positions magnify float32's rounding a hundredfold.
    reference = AutoModelForMaskedLM.from_pretrained(checkpoint.source.folder).double()
    with torch.no_grad():
        errors = abs(np.asarray(logits) - reference(torch.tensor(ids)).logits.numpy())
    assert errors.max() < 2e-3 and errors.mean() < 5e-5


def test_the_large_model_knows_what_water_is_made_of(capsys, monkeypatch):
    monkeypatch.setattr(Hardware, "of", lambda *_: SMALL_ON_A_CPU)  # One size of tile to compile.
    flags = ["--model", "answerdotai/ModernBERT-large", "--gen-length", "8"]
    assert generate.main([*flags, "--prompt", "Water is made of hydrogen and"]) == 0
    assert capsys.readouterr().out.startswith(" oxygen.")


def test_hidden_states_and_attention_weights_match_transformers():
    import torch
    import transformers

    name = "answerdotai/ModernBERT-base"
    model = sf.load(name, dtype="float32", mesh="data=1")
    # The long one passes the window of the local layers, and the short one is padded.
    canvas = model.lay_out(["Water is made of hydrogen and " * 15, "Paris is"], 3)
    found = sf.intermediates(model.network, canvas, layers=[0, 1, 12])["layers"]
    theirs = transformers.AutoModel.from_pretrained(name, attn_implementation="eager").eval()
    for n, (tokens, positions, real) in enumerate(
        zip(canvas.tokens, canvas.positions, canvas.real, strict=True)
    ):
        ids, size = torch.tensor(tokens[real][positions[real].argsort()][None].tolist()), real.sum()
        with torch.no_grad():
            outputs = theirs(ids, output_hidden_states=True, output_attentions=True)
        for layer, ours in found.items():
            hidden, weights = outputs.hidden_states[layer + 1][0], outputs.attentions[layer][0]
            error = abs(np.asarray(ours["hidden_states"][n, :size]) - hidden.numpy()).max()
            assert error < 1e-4 * float(hidden.abs().max())
            np.testing.assert_allclose(
                ours["attention_weights"][n, :, :size, :size], weights, atol=1e-4
            )
