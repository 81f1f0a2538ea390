"""PEFT LoRA adapters. `test_pytorch.py` compares them with peft's own modules."""

import json
import shutil

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
from support import A2D_SIZES, REFERENCE, edit_json, publish, save_adapter, weights

import jax_slowfast as sf
from jax_slowfast import convert, generate
from jax_slowfast.checkpoint.published import PublishedTensors
from jax_slowfast.checkpoint.quantized.rounding import quantize
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.errors import InputError
from jax_slowfast.models.narrow.formats import INT8

BASE = str(REFERENCE / "llada-tiny")
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERY, OURS = "model.transformer.blocks.1.q_proj", "layers.1.query.weight"
# Small enough that bfloat16 would lose much of the product.
A, B = (np.random.default_rng(0).normal(0, 0.01, s).astype("f") for s in ((2, 64), (64, 2)))
FACTORS = {f"{QUERY}.lora_A.weight": A, f"{QUERY}.lora_B.weight": B}


@pytest.fixture
def lora(tmp_path):
    targets = ["q_proj", "o_proj", "gate_proj"]  # As recipes list them, though LLaDA has only one.
    config = {"base_model_name_or_path": BASE, "target_modules": targets}
    return save_adapter(tmp_path / "lora", FACTORS, **config)


def stored(checkpoint):
    return checkpoint.tensors.read(f"{QUERY}.weight")


def merged(scale=3):
    return stored(Checkpoint(BASE)).astype(np.float32) + (scale * B) @ A


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({}, 3),
        ({"use_rslora": True}, 6 / 2**0.5),
        ({"r": 8, "rank_pattern": {"proj": 5, r"1\.q_proj": 2, "q_proj": 7}}, 3),
        ({"alpha_pattern": {"^q_proj": 9, "[qk]_proj": 1}}, 0.5),
    ],
)
def test_the_sum_is_taken_in_float32_at_pefts_scale(lora, config, scale):
    edit_json(lora / CONFIG, **config)
    np.testing.assert_allclose(
        stored(Checkpoint(BASE, adapter=str(lora))), merged(scale), atol=1e-7
    )


def test_rounding_comes_after_the_merge_and_the_rest_is_untouched(lora):
    expected = weights(BASE, "bfloat16") | {OURS: merged().astype(jnp.bfloat16)}
    np.testing.assert_equal(weights(BASE, "bfloat16", adapter=str(lora)), expected)
    rounded = stored(Checkpoint(BASE, adapter=str(lora), quantize="int8"))
    np.testing.assert_equal(rounded, quantize(merged(), INT8)["weight"])


def test_every_way_in_gives_the_same_weights_and_fingerprint(lora, tmp_path, bucket, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert convert.main([BASE, str(tmp_path / "out"), "--adapter", str(lora)]) == 0
    shutil.copytree(lora, bucket / "b/lora")
    # Neither file changes what its folder is.
    shutil.copy(lora / CONFIG, tmp_path / "out")
    shutil.copy(REFERENCE / "llada-tiny/config.json", lora)
    ways = [
        Checkpoint(str(tmp_path / "out")),
        Checkpoint(str(lora)),
        Checkpoint(BASE, adapter="gs://b/lora"),
        Checkpoint(str(REFERENCE / "llada-tiny-converted-v1"), adapter=str(lora)),
    ]
    for checkpoint in ways:
        np.testing.assert_equal(stored(checkpoint), merged())
    assert len({checkpoint.fingerprint() for checkpoint in ways}) == 1
    network = sf.load(BASE, adapter=lora, mesh="data=1").network
    np.testing.assert_equal(np.asarray(network.layers[1].query.weight[...]), merged())


def test_a_hub_adapter_names_its_base_and_the_revision(lora, tmp_path, monkeypatch):
    edit_json(lora / CONFIG, base_model_name_or_path="a/base", revision="v2")
    calls = []

    def download(repo_id, revision, allow_patterns, tqdm_class):
        calls.append((repo_id, revision))
        (tmp_path / repo_id).mkdir(parents=True, exist_ok=True)
        for path in (lora if repo_id == "a/lora" else REFERENCE / "llada-tiny").iterdir():
            if path.name in allow_patterns:
                shutil.copy(path, tmp_path / repo_id)
        return str(tmp_path / repo_id)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    checkpoint = Checkpoint("a/lora")
    assert (checkpoint.name, checkpoint.adapter) == ("a/base", "a/lora")
    assert ("a/base", "v2") in calls and ("a/base", None) not in calls
    np.testing.assert_equal(stored(checkpoint), merged())


@pytest.mark.parametrize(
    ("model", "base", "is_other"),
    [
        ("a/instruct", "a/base", True),
        ("b/base", "a/base", True),
        (BASE, "a/base", True),
        ("a/Base", "a/base", False),
        ("a/base", "/hub/models--a--base/snapshots/0123abc", False),
        (BASE, "a/LLaDA-tiny", False),
        (BASE, BASE, False),
    ],
)
def test_an_adapter_of_another_base_is_not_merged_in_silence(
    lora, monkeypatch, caplog, model, base, is_other
):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: BASE)
    edit_json(lora / "adapter_config.json", base_model_name_or_path=base)
    Checkpoint(model, adapter=str(lora))
    assert (f"trained on {base}, and is merged into {model}" in caplog.text) == is_other


def test_one_number_or_the_scale_changes_the_fingerprint(lora, tmp_path):
    nudged = B.copy()
    nudged[1, 0] += 1e-6
    others = [
        save_adapter(tmp_path / "nudged", FACTORS | {f"{QUERY}.lora_B.weight": nudged}),
        save_adapter(tmp_path / "scaled", FACTORS, lora_alpha=7),
    ]
    prints = {Checkpoint(BASE, adapter=str(each)).fingerprint() for each in (lora, *others)}
    assert len(prints | {Checkpoint(BASE).fingerprint()}) == 4
    # Rows that earlier releases wrote must still resume.
    assert Checkpoint(BASE).fingerprint().startswith("f3045f1417b9a628")


def test_the_stats_name_the_adapter_and_resume_notices_it(lora, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # A row that fails is recorded with its fingerprint, and needs no compiling.
    (tmp_path / "in.jsonl").write_text('{"prompt_ids": [999]}')
    flags = ["--model", BASE, "--mesh", "data=1", "--input", "in.jsonl", "--output", "out.jsonl"]
    assert generate.main([*flags, "--adapter", "lora", "--stats", "stats.json"]) == 1
    assert json.loads((tmp_path / "stats.json").read_text())["adapter"] == "lora"
    assert generate.main([*flags, "--resume"]) == 2
    assert "came from another model" in capsys.readouterr().err


@pytest.mark.parametrize(("tokenizer", "template"), [(True, True), (True, False), (False, True)])
def test_an_adapters_tokenizer_and_template_are_used_and_converted(
    lora, llada_copy, tmp_path, tokenizer, template
):
    edit_json(llada_copy / "tokenizer_config.json", chat_template="w5 {{ messages[0].content }}")
    edit_json(lora / CONFIG, base_model_name_or_path=str(llada_copy))
    if tokenizer:
        vocabulary = (llada_copy / "tokenizer.json").read_text()
        (lora / "tokenizer.json").write_text(vocabulary.replace('"w1"', '"new"'))
    if template:
        (lora / "chat_template.jinja").write_text("w7 {{ messages[0].content }}")
    assert convert.main([str(lora), str(tmp_path / "out")]) == 0
    models = [sf.load(each) for each in (lora, tmp_path / "out")]
    for model in models:
        assert model.encode("new" if tokenizer else "w1") == [7 if template else 5, 1]
    assert Checkpoint(str(lora)).fingerprint() == Checkpoint(str(tmp_path / "out")).fingerprint()


def refusal(*arguments, **options):
    with pytest.raises(InputError) as caught:
        Checkpoint(*map(str, arguments), **{key: str(value) for key, value in options.items()})
    (message,) = str(caught.value).splitlines()
    return message


def test_an_adapter_for_another_model_names_both(lora):
    assert f"the model is demo, and the adapter names {BASE}" in refusal("demo", adapter=lora)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("peft_type", ...),
        ("lora_bias", True),
        ("fan_in_fan_out", True),
        ("layer_replication", [[0, 2], [1, 3]]),
        ("trainable_token_indices", [0]),
        ("alora_invocation_tokens", [5]),
        ("use_qalora", True),
        ("kasa_config", {"beta": 1}),
        ("init_lora_weights", "pissa_niter_4"),
        ("use_dora", True),
        ("modules_to_save", ["ln_f"]),
        ("modules_to_save", "ln_f"),
        ("lora_alpha", "16"),
        ("rank_pattern", {"(": 2}),
        ("alpha_pattern", {"q_proj": None}),
        ("base_model_name_or_path", 7),
        ("base_model_name_or_path", None),
    ],
)
def test_an_option_that_cannot_be_followed_is_named(lora, key, value):
    edit_json(lora / CONFIG, **{key: value})
    assert key in refusal(lora)


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({}, "holds no tensors"),
        ({f"{QUERY}.lora_A.weight": A}, f"lacks the tensor base_model.model.{QUERY}.lora_B"),
        (FACTORS | {f"{QUERY}.lora_A.weight": A[:1]}, "lora_A.weight has shape (1, 64)"),
        (FACTORS | {f"{QUERY}.lora_B.weight": B[:9]}, "lora_B.weight has shape (9, 2)"),
        (FACTORS | {f"{QUERY}.lora_B.weight": B * np.nan}, "not finite"),
        (FACTORS | {f"{QUERY}.lora_magnitude_vector": A[0]}, "no use for"),
        (FACTORS | {"model.layers.0.self_attn.q_proj.lora_A.weight": A}, "self_attn.q_proj"),
        (FACTORS | {"model.transformer.wte.weight": A}, "wte.weight has shape (2, 64)"),
    ],
)
def test_a_tensor_without_a_place_is_named_before_weights_are_opened(
    tmp_path, monkeypatch, tensors, named
):
    monkeypatch.delattr(PublishedTensors, "__init__")
    assert named in refusal(BASE, adapter=save_adapter(tmp_path / "lora", tensors))


def test_files_that_are_no_adapter_or_have_no_base_are_explained(lora):
    assert "not a PEFT adapter" in refusal(BASE, adapter=BASE)
    assert "the adapter '' is neither" in refusal(BASE, adapter="")
    assert "itself an adapter" in refusal(lora, adapter=lora)
    edit_json(lora / CONFIG, base_model_name_or_path=str(lora))
    assert "which is one too" in refusal(lora)
    edit_json(lora / CONFIG, base_model_name_or_path=str(lora / "gone"))
    assert "base is missing" in refusal(lora)
    (lora / WEIGHTS).write_bytes((lora / WEIGHTS).read_bytes()[:-9])
    assert "truncated" in refusal(BASE, adapter=lora)
    (lora / WEIGHTS).rename(lora / "adapter_model.bin")
    assert "pickled weights are never loaded" in refusal(BASE, adapter=lora)


def test_bases_that_cannot_take_the_adapter_are_refused(lora, tmp_path):
    rounded = shutil.copytree(REFERENCE / "llada-tiny-converted-v1", tmp_path / "rounded")
    edit_json(rounded / "slowfast.json", quantize="int8")
    assert "already rounded to int8" in refusal(rounded, adapter=lora)

    tied = publish(tmp_path / "tied-mdlm", "a2d-qwen3", A2D_SIZES | {"tie_word_embeddings": True})
    for name in ("lm_head.lora_A.weight", "model.embed_tokens.lora_embedding_A"):
        assert "head is tied" in refusal(tied, adapter=save_adapter(tmp_path / name, {name: A}))
