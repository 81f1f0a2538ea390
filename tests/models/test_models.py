import json

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
from support import REFERENCE, TRACES, add_tokens, edit_json, load_model, sample, tiny

import jax_slowfast as sf
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.checkpoint.tensors import parameters
from jax_slowfast.errors import InputError
from jax_slowfast.models.families.config_file import ConfigFile
from jax_slowfast.models.families.llada import LLADA
from jax_slowfast.models.families.modernbert import MODERNBERT

NAMES = ["llada-tiny", "dream-tiny"]


@pytest.mark.parametrize("name", NAMES)
def test_logits_match_the_original_model(name):
    reference = np.load(REFERENCE / f"{name}-logits.npz")
    logits = tiny(name)[0](reference["token_ids"])
    assert logits.dtype == jnp.float32
    np.testing.assert_allclose(logits, reference["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_bfloat16_stays_close_and_samples(name):
    reference = np.load(REFERENCE / f"{name}-logits.npz")
    model = load_model(Checkpoint(str(REFERENCE / name)), "bfloat16")
    assert {str(weight.dtype) for weight in parameters(model).values()} == {"bfloat16"}
    logits = model(reference["token_ids"])
    assert logits.dtype == jnp.bfloat16
    # PyTorch's own bfloat16 is off by 0.08 on Dream.
    bound = {"llada-tiny": 0.05, "dream-tiny": 0.125}[name]
    assert abs(logits.astype(jnp.float32) - reference["logits"]).mean() < bound

    trace = next(t for t in TRACES if t["model"] == name and t["options"].get("cache") == "dllm")
    (row,) = sample(model, tiny(name)[1], [trace["prompt_ids"]], slots=1, **trace["options"])
    first = np.array(trace["unmask_step"]) == 0
    assert (row.canvas.response == trace["token_ids"])[first].all()
    assert row.confidence.dtype == np.float32


def test_modernbert_matches_the_plain_network():
    model, _ = tiny("modernbert")
    tokens, everything = np.arange(3, 43), np.ones(40, bool)
    expected = plain.Network(model)(tokens, everything, everything, [], 0)
    np.testing.assert_allclose(model(tokens[None])[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("block_type", "sequential"),
        ("block_type", ...),
        ("activation_type", ...),
        ("layer_norm_type", "gemma_rms"),
        ("rope", ...),
        ("rope_full_precision", False),
        ("layer_norm_with_affine", False),
        ("block_group_size", 2),
        ("alibi", True),
        ("include_bias", True),
        ("bias_for_layer_norm", True),
        ("attention_layer_norm", True),
        ("input_emb_norm", True),
        ("scale_logits", True),
        ("clip_qkv", 8),
        ("n_heads", "4"),
        ("n_layers", 10**9),
        ("mask_token_id", []),
    ],
)
def test_llada_refuses_other_maths_by_name(llada_copy, key, value):
    edit_json(llada_copy / "config.json", **{key: value})
    with pytest.raises(InputError, match=key):
        Checkpoint(str(llada_copy))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_scaling"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6}}, "rope_type"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"head_dim": 16}, "head_dim"),
        ({"num_key_value_heads": 4}, "14 heads cannot share 4"),
    ],
)
def test_dream_refuses_other_maths_by_name(dream_copy, changes, named):
    edit_json(dream_copy / "config.json", **changes)
    with pytest.raises(InputError, match=named):
        Checkpoint(str(dream_copy))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "a2d-qwen3", "num_local_experts": 8}, "experts .*num_local_experts"),
        ({"model_type": "a2d-gpt2", "architectures": ["A2DGPT2LMHeadModel"]}, "is not supported"),
    ],
)
def test_other_kinds_of_model_are_refused_by_name(tmp_path, config, named):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=named):
        Checkpoint(str(tmp_path))


def test_diffucoders_pad_ends_an_answer_and_brings_a_template_if_there_is_none(dream_copy):
    assert not Checkpoint(str(dream_copy)).tokenizer.chats
    add_tokens(dream_copy, w1="<|im_end|>", w2="<|dlm_pad|>")
    tokenizer, chat = Checkpoint(str(dream_copy)).tokenizer, [{"role": "user", "content": "Hi"}]
    assert tokenizer.end_ids == (197, 1, 2)
    assert tokenizer.render_chat(chat).endswith("user\nHi<|im_end|>\n<|im_start|>assistant\n")
    edit_json(dream_copy / "tokenizer_config.json", chat_template="its own")
    assert Checkpoint(str(dream_copy)).tokenizer.render_chat(chat) == "its own"


@pytest.mark.parametrize("key", ["attention_bias", "mlp_bias", "norm_bias", "layer_types"])
def test_modernbert_refuses_other_maths_by_name(key):
    with pytest.raises(InputError, match=key):
        MODERNBERT.describe(ConfigFile({key: True}))


def test_configs_saved_by_transformers_5_mean_the_same(dream_copy):
    before = Checkpoint(str(dream_copy)).description
    rope = {"rope_type": "default", "rope_theta": 1e6}
    edit_json(dream_copy / "config.json", rope_theta=..., rope_scaling=..., rope_parameters=rope)
    assert Checkpoint(str(dream_copy)).description == before

    old = {"num_hidden_layers": 2, "global_rope_theta": 5.0, "local_rope_theta": 7.0}
    thetas = {"full_attention": {"rope_theta": 5.0}, "sliding_attention": {"rope_theta": 7.0}}
    new = {"num_hidden_layers": 2, "layer_types": list(thetas), "rope_parameters": thetas}
    assert MODERNBERT.describe(ConfigFile(old)) == MODERNBERT.describe(ConfigFile(new))


def test_llada_defaults_are_those_of_its_own_code():
    entries = json.loads((REFERENCE / "llada-tiny/config.json").read_text())
    del entries["weight_tying"], entries["mlp_hidden_size"], entries["n_kv_heads"]
    changes = {"multi_query_attention": True, "embedding_size": None, "vocab_size": 208}
    found = LLADA.describe(ConfigFile(entries | changes)).architecture
    assert (found.tied_head, found.mlp_width, found.kv_heads, found.vocab_size) == (
        True,
        256,
        1,
        208,
    )


@pytest.mark.parametrize("name", ["dream-tiny", "sdar-tiny"])
def test_intermediates_are_those_of_the_plain_pass_in_reading_order(name):
    model, conventions = tiny(name)
    canvas = sf.lay_out([[5, 9, 2], [3]], 4, conventions.mask_id, suffixes=[[], [8]])
    found = jax.jit(sf.intermediates, static_argnums=2)(model, canvas, (0, -1))["layers"]
    first, last = found.values()
    assert [*found] == [0, len(model.layers) - 1]
    tokens = np.array([[3, *[conventions.mask_id] * 4, 8]])
    np.testing.assert_allclose(
        model.logits(last["hidden_states"][1, :6]), model(tokens)[0], atol=1e-4
    )
    weights = np.asarray(first["attention_weights"][1])
    np.testing.assert_allclose(weights[:, :6, :6].sum(-1), 1, atol=1e-5)
    assert not weights[:, 6:].any() and weights[:, 0, 5].any() == (name == "dream-tiny")
    with pytest.raises(sf.InputError, match="there is no layer 99"):
        sf.intermediates(model, canvas, [99])
