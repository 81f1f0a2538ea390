"""The block-causal and autoregressive families: their maths, defaults, variants and refusals."""

import json
import shutil

import numpy as np
import pytest
from support import A2D_SIZES, REFERENCE, edit_json, generator, publish, save_adapter, tiny

import jax_slowfast as sf
from jax_slowfast import convert
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.config.settings import Settings
from jax_slowfast.decoding.resolve import resolve
from jax_slowfast.models.causality import Causality


def defaults(checkpoint):
    values = resolve(Settings(), checkpoint.conventions).in_force()
    names = ("sampler", "block_length", "threshold", "edit_threshold", "max_edit_steps")
    assert values["cache"] == "exact"
    return [values[name] for name in names if name in values]


def copy_of(name, folder, **changes):
    shutil.copytree(REFERENCE / name, folder)
    edit_json(folder / "config.json", **changes)
    return folder


@pytest.mark.parametrize("name", ["llada2-tiny", "sdar-tiny", "nemotron-tiny"])
def test_logits_match_the_original_code(name):
    recorded, model = np.load(REFERENCE / f"{name}-logits.npz"), tiny(name)[0]
    tokens = recorded["token_ids"]
    positions = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
    if name == "nemotron-tiny":
        assert abs(model(tokens) - recorded["causal_logits"]).max() < 1e-4
        limits = np.where(positions < recorded["prefix_length"], positions + 1, tokens.shape[1])
    else:
        limits = (positions // recorded["block_length"] + 1) * recorded["block_length"]
    features = model.features(tokens, positions, positions >= 0, limits=limits)
    assert abs(model.logits(features) - recorded["logits"]).max() < 1e-4
    if name == "sdar-tiny":  # A plain call has the config's own blocks.
        assert abs(model(tokens) - recorded["logits"]).max() < 1e-4


def test_a_models_threshold_goes_to_no_other_sampler():
    model = generator("sdar-tiny")
    found = (model.resolve(sf.Settings(sampler=name)) for name in ("threshold", "klass"))
    assert [settings.in_force()["threshold"] for settings in found] == [0.85, 0.9]


def test_each_model_has_its_authors_defaults(tmp_path):
    assert defaults(generator("llada2-tiny").checkpoint) == ["threshold", 32, 0.95]
    assert defaults(generator("sdar-tiny").checkpoint) == ["threshold", 4, 0.85]
    nemotron = copy_of("nemotron-tiny", tmp_path / "nemotron", block_size=...)
    assert defaults(Checkpoint(str(nemotron))) == ["threshold", 32, 0.9]
    editing = Checkpoint(str(copy_of("llada2-tiny", tmp_path / "LLaDA2.1-mini")))
    assert defaults(editing) == ["threshold", 32, 0.95, 0.9, 16]
    unedited = sf.Settings(sampler="threshold", edit_threshold="none")
    assert not sf.Recipe.build(unedited, editing.conventions).sampler.revises
    assert defaults(Checkpoint(str(publish(tmp_path / "bd3lm", "a2d-qwen3", A2D_SIZES)))) == [
        "fixed",
        32,
    ]
    assert defaults(Checkpoint(str(publish(tmp_path / "ar", "qwen3", A2D_SIZES)))) == [
        "autoregressive",
        1,
    ]


@pytest.mark.parametrize(
    "path",
    [
        "Qwen3-0.6B-diffusion-bd3lm-v0.1",
        "mdlm/BD3LM/checkpoint-9",
        "mdlm/final-bd3lm",
        "best_bd3lm",
    ],
)
def test_a_sibling_is_told_by_its_path_unless_the_user_says(tmp_path, monkeypatch, path):
    monkeypatch.chdir(publish(tmp_path / path, "a2d-qwen3", A2D_SIZES))
    assert Checkpoint(".").family.causality is Causality.RESPONSE_BLOCKS
    assert Checkpoint(".", variant="mdlm").family.causality is None
    assert Checkpoint(".", variant="mdlm").fingerprint() != Checkpoint(".").fingerprint()
    with pytest.raises(sf.InputError, match="this model's are mdlm and bd3lm"):
        Checkpoint(".", variant="llada2.1")


def test_an_adapters_path_tells_the_variant_too(tmp_path):
    base = str(publish(tmp_path / "base", "a2d-qwen3", A2D_SIZES))
    adapter = save_adapter(tmp_path / "bd3lm", {"model.norm.weight": np.ones(24, np.float32)})
    assert Checkpoint(base, adapter=str(adapter)).family.causality is Causality.RESPONSE_BLOCKS


@pytest.mark.parametrize("layout", ["orbax", "safetensors"])
def test_a_copy_remembers_its_variant(tmp_path, layout):
    source = str(publish(tmp_path / "plain", "a2d-qwen3", A2D_SIZES))
    flags = ["--format", layout]
    assert convert.main([source, str(tmp_path / "copy"), "--variant", "bd3lm", *flags]) == 0
    copy = Checkpoint(str(tmp_path / "copy"))
    assert copy.family.causality is Causality.RESPONSE_BLOCKS
    assert copy.fingerprint() == Checkpoint(source, variant="bd3lm").fingerprint()
    assert convert.main([source, str(tmp_path / "beside-bd3lm"), "--variant", "mdlm", *flags]) == 0
    usual = Checkpoint(str(tmp_path / "beside-bd3lm"))
    assert usual.family.causality is None and "slowfast_variant" not in usual.config.entries
    assert usual.fingerprint() == Checkpoint(source, variant="mdlm").fingerprint()


def test_where_nothing_tells_the_attention_the_variant_is_asked_for(tmp_path):
    source = str(publish(tmp_path / "mdlm" / "models" / "renamed", "a2d-qwen3", A2D_SIZES))
    with pytest.raises(sf.InputError, match="give --variant mdlm or --variant bd3lm"):
        sf.load(source)
    with pytest.raises(sf.InputError, match="a name that leaves open"):
        sf.load(publish(tmp_path / "bd3lm-from-mdlm", "a2d-qwen3", A2D_SIZES))
    copy = tmp_path / "copy"
    assert convert.main([source, str(copy), "--variant", "mdlm"]) == 0
    adapter = save_adapter(tmp_path / "bd3lm", {"model.norm.weight": np.ones(24, np.float32)})
    with pytest.raises(sf.InputError, match="and its adapter disagree"):
        sf.load(copy, adapter=adapter)
    edit_json(copy / "config.json", slowfast_variant=...)  # As earlier releases converted it.
    assert Checkpoint(str(copy)).family.causality is None
    assert Checkpoint(str(copy.rename(tmp_path / "bd3lm-vs-mdlm"))).family.causality is None


def test_an_autoregressive_model_has_no_mask_and_no_other_sampler(tmp_path):
    model = sf.load(publish(tmp_path / "ar", "qwen3", A2D_SIZES), mesh="data=1")
    # The tokenizer's <|mask|> is a token like any other here.
    result = model.generate("w1 w2", gen_length=3, logit_bias={198: 100})
    assert (result.token_ids, result.passes, result.rows_computed) == ([198] * 3, 3, 4)
    with pytest.raises(sf.InputError, match=r"sampler slowfast is refused: .* no mask token"):
        model.generate("w1", "slowfast")


def test_plain_text_gets_the_bos_that_the_tokenizer_adds_and_a_chat_does_not(tmp_path):
    folder = publish(tmp_path / "ar", "llama", A2D_SIZES)
    from tokenizers import Tokenizer, processors

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    bos = tokenizer.id_to_token(196)
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, 196)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    model = sf.load(folder)
    assert [model.encode(text, raw=True) for text in ("w1", f"{bos} w1")] == [[196, 1]] * 2
    assert model.encode("w1") == [1]


YARN = json.loads((REFERENCE / "nemotron-tiny/config.json").read_text())["rope_parameters"]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llada2-tiny", {"expert_capacity": 48}, "LLaDA2.2"),
        ("llada2-tiny", {"score_function": "softmax"}, "score_function"),
        ("llada2-tiny", {"n_group": 3}, "16 experts do not make 3 groups"),
        ("llada2-tiny", {"num_experts_per_tok": 9}, "cannot choose 9 experts among 8"),
        ("llada2-tiny", {"partial_rotary_factor": 0.1}, "would rotate 3 of 32"),
        ("sdar-tiny", {"model_type": "sdar_moe"}, "SDAR's mixture of experts"),
        ("sdar-tiny", {"model_type": "Fast_dLLM_Qwen"}, "Fast-dLLM v2"),
        ("sdar-tiny", {"model_type": "qwen3_moe"}, r"mixture of experts \(qwen3_moe\)"),
        ("sdar-tiny", {"model_type": "gpt2"}, "'gpt2' is not supported"),
        ("nemotron-tiny", {"rope_parameters": YARN | {"mscale": 2}}, "mscale"),
        ("nemotron-tiny", {"rope_parameters": YARN | {"factor": None}}, "needs a factor"),
        ("nemotron-tiny", {"sliding_window": 64}, "sliding_window"),
    ],
)
def test_what_stays_unsupported_is_refused_by_name(tmp_path, name, changes, message):
    with pytest.raises(sf.InputError, match=message):
        Checkpoint(str(copy_of(name, tmp_path / "copy", **changes)))


def test_nemotrons_adapter_for_drafts_is_not_merged(tmp_path):
    adapter = save_adapter(tmp_path / "linear_spec_lora", {"a": np.zeros(1, np.float32)})
    with pytest.raises(sf.InputError, match="serves the drafts alone"):
        Checkpoint(str(REFERENCE / "nemotron-tiny"), adapter=str(adapter))
