"""Checkpoints as training tools save them."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import REFERENCE, edit_json, weights

from jax_slowfast import convert, generate
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.errors import InputError

SURPLUS = {
    "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32),
    "model.position_ids": np.arange(4),
    "v_head.summary.weight": np.ones((1, 64), np.float32),
}
SAVERS = {
    "torch.compile": lambda t: {f"_orig_mod.{name}": a for name, a in t.items()},
    "wrapped layers": lambda t: {
        "module." + name.replace(".mlp", "._checkpoint_wrapped_module.mlp"): a
        for name, a in t.items()
    },
    "no base prefix": lambda t: {name.removeprefix("model."): a for name, a in t.items()},
    "one more base prefix": lambda t: {f"model.{name}": a for name, a in t.items()},
    "buffers and a value head": lambda t: t | SURPLUS,
    "float64": lambda t: {name: a.astype(np.float64) for name, a in t.items()},
}


def save_again(folder, change):
    """As one file, beside whatever shards and index were there."""
    tensors = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    save_file(change(tensors), folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


@pytest.mark.parametrize("saver", SAVERS)
def test_the_weights_and_their_fingerprint_are_the_same(dream_copy, saver):
    before = Checkpoint(str(dream_copy)).fingerprint()
    save_again(dream_copy, SAVERS[saver])
    (dream_copy / "optimizer.safetensors").write_bytes(b"never read")
    np.testing.assert_equal(weights(dream_copy), weights(REFERENCE / "dream-tiny"))
    assert Checkpoint(str(dream_copy)).fingerprint() == before


def test_a_tied_pair_may_be_saved_under_the_heads_name(dream_copy):
    edit_json(dream_copy / "config.json", tie_word_embeddings=True)
    save_again(dream_copy, lambda t: {k: v for k, v in t.items() if "embed" not in k})
    head = weights(REFERENCE / "dream-tiny")["head.weight"]
    np.testing.assert_equal(weights(dream_copy)["embedding"], head)


def test_unknown_names_are_shown(dream_copy):
    save_again(dream_copy, lambda t: {f"net.{name}": a for name, a in t.items()})
    with pytest.raises(InputError, match=r"lacks the tensor lm_head.*it holds net\.lm_head"):
        weights(dream_copy)


@pytest.mark.parametrize(
    "name", ["model.layers.0.self_attn.q_norm.weight", "layers.1.mlp.experts.0.up_proj.weight"]
)
def test_an_unknown_part_of_a_layer_is_refused(dream_copy, name):
    save_again(dream_copy, lambda t: t | {name: np.ones(4, np.float32)})
    with pytest.raises(InputError, match=f"no use for the checkpoint's tensor {name}"):
        weights(dream_copy)


def test_the_generation_configs_end_tokens_count_and_survive_converting(llada_copy, tmp_path):
    before = Checkpoint(str(llada_copy)).fingerprint()
    (llada_copy / "generation_config.json").write_text('{"eos_token_id": 197}')
    assert Checkpoint(str(llada_copy)).fingerprint() == before
    (llada_copy / "generation_config.json").write_text('{"eos_token_id": [5, 197]}')
    assert convert.main([str(llada_copy), str(tmp_path / "out")]) == 0
    converted = Checkpoint(str(tmp_path / "out"))
    assert converted.conventions.end_ids == (197, 5)
    assert converted.fingerprint() == Checkpoint(str(llada_copy)).fingerprint() != before


def test_a_template_whose_markers_are_plain_text_can_be_asked_for(llada_copy, tmp_path, capsys):
    with pytest.raises(InputError, match="--chat needs a chat template"):
        Checkpoint(str(llada_copy), chat=True).fingerprint()
    (llada_copy / "chat_template.jinja").write_text("w7 {{ messages[0].content }} <|eot_id|>")
    plain, chatting = (Checkpoint(str(llada_copy), chat=each) for each in (False, True))
    chat = [{"role": "user", "content": "w1"}]
    with pytest.raises(InputError, match="add --chat"):
        plain.tokenizer.render_chat(chat)
    assert chatting.tokenizer.render_chat(chat) == "w7 w1 <|eot_id|>"
    assert chatting.tokenizer.end_texts == ("<|eot_id|>",)
    assert chatting.fingerprint() != plain.fingerprint()

    flags = ["--model", str(llada_copy), "--prompt", "w1", "--stats", str(tmp_path / "stats")]
    flags += ["--gen-length", "64", "--mesh", "data=1"]
    for asked in (False, True):
        assert generate.main(flags + ["--chat"] * asked) == 0
        assert ("--chat uses it" in capsys.readouterr().err) != asked
        assert json.loads((tmp_path / "stats").read_text())["chat_template"] == asked
