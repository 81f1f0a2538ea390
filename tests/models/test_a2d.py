"""The Qwen2, Qwen3 and Llama conversions. `test_pytorch.py` has their maths."""

from dataclasses import replace
from functools import partial

import numpy as np
import plain
import pytest
from safetensors.numpy import load_file, save_file
from support import (
    A2D_SIZES,
    add_tokens,
    assert_matches,
    edit_json,
    exactly,
    load_model,
    publish,
    sample,
    tiny,
    weights,
)

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.errors import InputError
from jax_slowfast.models.architecture import LayerSpec, RopeScaling
from jax_slowfast.models.families.a2d import LLAMA, QWEN2, QWEN3
from jax_slowfast.models.families.config_file import ConfigFile
from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.interface import Conventions

LLAMA3 = {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA3 |= {"original_max_position_embeddings": 8192}


@pytest.fixture
def qwen3(tmp_path):
    return publish(tmp_path / "qwen3-mdlm", "a2d-qwen3", A2D_SIZES)


def test_qwen3_follows_the_plain_rules_under_a_cache():
    model, conventions = tiny("a2d-qwen3")
    options = {"gen_length": 16, "block_length": 8, "sampler": "fixed", "cache": "dllm"}
    (row,) = sample(model, conventions, [[5, 6, 7]], slots=1, **options)
    network = partial(plain.Network, model)
    assert_matches(row, plain.generate(network, conventions, [5, 6, 7], exactly(**options)))


def test_qwen3_in_int8_is_the_same_when_stacked_and_sharded(qwen3, monkeypatch):
    tokens = np.arange(3, 23)[None]
    expected = load_model(Checkpoint(str(qwen3), quantize="int8"))(tokens)
    assert 0 < abs(expected - tiny("a2d-qwen3")[0](tokens)).mean() < 0.1
    monkeypatch.setattr(Hardware, "of", lambda *_: Hardware(stacks_layers=True))
    model = load_model(Checkpoint(str(qwen3), quantize="int8"), mesh="model=2")
    assert model.layers[0].out.weight[...].addressable_shards[0].data.shape == (2, 24, 32)
    np.testing.assert_allclose(model(tokens), expected, atol=1e-4)


def test_the_tokenizer_gives_the_mask_and_the_ends_and_thinking_is_off(qwen3):
    add_tokens(qwen3, w1="<|im_end|>", w2="<|eot_id|>")
    template = "{{ messages[0].content }}{% if enable_thinking is false %} w9{% endif %}"
    edit_json(qwen3 / "tokenizer_config.json", chat_template=template)
    checkpoint = Checkpoint(str(qwen3))
    found = checkpoint.conventions
    assert found == Conventions(mask_id=198, end_ids=(1, 197), preset=found.preset)
    assert checkpoint.tokenizer.render_chat([{"role": "user", "content": "w5"}]) == "w5 w9"

    edit_json(qwen3 / "config.json", model_type="a2d-llama", eos_token_id=[8, 9], mask_token_id=0)
    assert Checkpoint(str(qwen3)).conventions == replace(
        found, mask_id=0, end_ids=(8, 9, 2, 1, 197)
    )


def test_a_conversion_that_was_never_given_a_mask_is_refused(qwen3):
    path = qwen3 / "tokenizer.json"
    path.write_text(path.read_text().replace("<|mask|>", "<|other|>"))
    with pytest.raises(InputError, match="no mask token"):
        _ = Checkpoint(str(qwen3)).tokenizer


def test_a_tied_head_may_be_stored_only_as_a_copy(qwen3):
    edit_json(qwen3 / "config.json", tie_word_embeddings=True)
    with pytest.raises(InputError, match=r"lm_head\.weight differs"):
        weights(qwen3)
    tensors = load_file(qwen3 / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    save_file(tensors, qwen3 / "model.safetensors")
    assert "head.weight" not in weights(qwen3)


def test_llama_3s_rope_reads_the_same_from_transformers_4_and_5():
    old = {"rope_theta": 5e5, "rope_scaling": LLAMA3}
    new = {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}}
    for entries in (old, new):
        spec = LLAMA.describe(ConfigFile(entries)).architecture.layers[0]
        assert spec == LayerSpec(5e5, rope_scaling=RopeScaling(32, 8192, 1, 4))


@pytest.mark.parametrize(
    ("family", "entries", "named"),
    [
        (QWEN2, {"use_sliding_window": True}, "use_sliding_window"),
        (QWEN2, {"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_scaling .*'yarn'"),
        (QWEN3, {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        (QWEN3, {"attention_bias": True}, "attention_bias"),
        (QWEN3, {"head_dim": 15}, "even head size"),
        (QWEN3, {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        (LLAMA, {"mlp_bias": True}, "mlp_bias"),
        (LLAMA, {"hidden_act": "gelu"}, "hidden_act"),
        (LLAMA, {"rope_scaling": LLAMA3 | {"low_freq_factor": 4}}, "low_freq_factor"),
    ],
)
def test_other_maths_is_refused_by_name(family, entries, named):
    with pytest.raises(InputError, match=named):
        family.describe(ConfigFile(entries))
