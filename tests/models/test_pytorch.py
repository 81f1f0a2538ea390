"""The conversions and adapters against transformers' and peft's own modules, on random weights."""

import json
import shutil

import numpy as np
import pytest
from support import A2D_SIZES, REFERENCE, edit_json, load_model, with_lora

import jax_slowfast as sf
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.models.hardware import Hardware

pytestmark = [pytest.mark.external, pytest.mark.filterwarnings("ignore:::peft")]
TOKENS = np.random.default_rng(0).integers(0, 200, (1, 48))
SIZES = {key: size for key, size in A2D_SIZES.items() if key != "head_dim"}
# The head's eight frequencies fall on both sides of the ramp, and on it.
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
MODELS = {
    "qwen2": ("qwen2", {"rope_theta": 1e6}),
    "qwen2-tied": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3-tied": ("qwen3", {"head_dim": 4, "tie_word_embeddings": True}),
    "llama": ("llama", {}),
    "llama3": ("llama", {"head_dim": 16, "rope_parameters": LLAMA3}),
    "modernbert": ("modernbert", {"local_attention": 16, "pad_token_id": 0}),
}


def shake(model):
    """Moves every trainable weight, so that no norm is all ones, and no bias or factor zero."""
    import torch

    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) * 0.2
    return model.eval()


def saved_model(name, folder):
    import torch
    import transformers

    torch.manual_seed(0)
    kind, options = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    if kind == "modernbert":
        model = shake(transformers.AutoModelForMaskedLM.from_config(config))
        model.save_pretrained(folder)
    else:
        model = shake(transformers.AutoModelForCausalLM.from_config(config))
        model.save_pretrained(folder)
        edit_json(folder / "config.json", model_type=f"a2d-{kind}", slowfast_variant="mdlm")
    return model


def bidirectional_logits(model):
    import torch

    # A mask with four axes takes the causal one's place. ModernBERT's own has its windows.
    mask = None if model.config.model_type == "modernbert" else torch.zeros(1, 1, 48, 48)
    with torch.no_grad():
        return model(input_ids=torch.tensor(TOKENS), attention_mask=mask).logits.numpy()


def error(checkpoint, expected):
    return abs(load_model(checkpoint, "float32")(TOKENS) - expected).max()


@pytest.mark.parametrize("name", [name for name in MODELS if name != "modernbert"])
def test_a_conversion_matches_transformers(tmp_path, name):
    expected = bidirectional_logits(saved_model(name, tmp_path))
    assert error(Checkpoint(str(tmp_path)), expected) < 1e-4


@pytest.mark.parametrize("name", ["qwen2", "qwen3-tied", "llama3"])
def test_an_autoregressive_model_matches_transformers(tmp_path, name):
    import torch

    expected = saved_model(name, tmp_path)(input_ids=torch.tensor(TOKENS)).logits.detach().numpy()
    edit_json(tmp_path / "config.json", model_type=MODELS[name][0])
    assert error(Checkpoint(str(tmp_path)), expected) < 1e-4


def test_llada_moe_matches_transformers_qwen3_moe_under_a_bidirectional_mask(tmp_path):
    import transformers

    experts = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
    config = transformers.Qwen3MoeConfig(
        **SIZES, **experts, mlp_only_layers=[0], norm_topk_prob=False
    )
    model = shake(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(tmp_path)
    theirs = {"expert_intermediate_size": 12, "dense_intermediate_size": 48, "qk_layernorm": True}
    theirs |= {"moe_layer_freq": [0, 1], "norm_topk_prob": True, "num_experts": 8}
    edit_json(
        tmp_path / "config.json", model_type="llada", architectures=["LLaDAMoEModel"], **theirs
    )
    assert error(Checkpoint(str(tmp_path)), bidirectional_logits(model)) < 1e-4


def test_smollm2_gives_transformers_greedy_tokens_on_20_chats(monkeypatch):
    from scripts.benchmarks.check_autoregressive import MODEL, compare

    # In a stack, one layer is compiled in place of 30.
    monkeypatch.setattr(Hardware, "of", lambda *_: Hardware(stacks_layers=True))
    (row,) = compare(MODEL, length=12, batches=[20], rounds=1)
    assert row["same answers"] == row["of"] == 20


PATTERNS = {
    "rank_pattern": {"q_proj": 2, r"^model.layers.1.mlp.(up|down)_proj": 6, "proj": 1},
    "alpha_pattern": {r"0\.self_attn\..*": 3, "v_proj": 20},
}
ENDS = ["embed_tokens", "lm_head", "q_proj"]
ADAPTERS = {
    "plain": ("qwen3-tied", {}),
    "patterns": ("qwen3", PATTERNS),
    "rslora": ("qwen3", {"use_rslora": True, **PATTERNS}),
    "dora": ("qwen2", {"use_dora": True}),
    "embedding and head": ("qwen2", {"target_modules": ENDS}),
    "dora on both": ("qwen2", {"target_modules": ENDS, "use_dora": True}),
    "saved modules": ("qwen2", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    "all biases": ("qwen2", {"target_modules": ["q_proj"], "bias": "all"}),
    "own biases": ("qwen2", {"target_modules": ["q_proj"], "bias": "lora_only"}),
    "fused": ("modernbert", {"bias": "all"}),
}


@pytest.mark.parametrize("case", ADAPTERS)
def test_a_merged_adapter_matches_pefts_unmerged_one(tmp_path, case):
    import peft

    name, options = ADAPTERS[case]
    base = saved_model(name, tmp_path / "base")
    before = bidirectional_logits(base)
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **options}
    model = shake(peft.get_peft_model(base, peft.LoraConfig(**options)))
    model.save_pretrained(tmp_path / "lora")
    expected = bidirectional_logits(model)
    assert abs(expected - before).max() > 0.1
    assert (
        error(Checkpoint(str(tmp_path / "base"), adapter=str(tmp_path / "lora")), expected) < 1e-4
    )


def test_the_peer_refuses_heads_that_it_does_not_implement(tmp_path):
    from scripts.benchmarks.peer.model import Model

    saved_model("qwen3", tmp_path)
    with pytest.raises(ValueError, match="LLaDA and Dream"):
        Model(load_model(Checkpoint(str(tmp_path)), "float32"), 8)


@pytest.mark.parametrize("name", ["qwen3", "modernbert"])
def test_peft_loads_a_saved_lora(tmp_path, name):
    """ModernBERT publishes its queries, keys and values as one matrix."""
    import peft

    base = saved_model(name, tmp_path / "base")
    for file in (REFERENCE / "dream-tiny").glob("tokenizer*.json"):
        shutil.copy(file, tmp_path / "base")
    model = sf.load(tmp_path / "base", dtype="float32", mesh="data=1")
    tuned = model.with_network(with_lora(model.network, query=2, value=3, down=1))
    tuned.save_adapter(tmp_path / "lora")
    plain_logits = bidirectional_logits(base)
    expected = bidirectional_logits(peft.PeftModel.from_pretrained(base, tmp_path / "lora"))
    assert abs(expected - plain_logits).max() > 0.1
    assert error(Checkpoint(str(tmp_path / "lora")), expected) < 1e-4


def test_diffusion_gemma_matches_transformers(tmp_path):
    """Of other sizes than the recorded one, and saved with `per_layer_config`."""
    import jax.numpy as jnp
    import torch
    import transformers

    from jax_slowfast.decoding.commit import choose_targets, plan_pass
    from jax_slowfast.decoding.forward.features import forward

    entries = json.loads((REFERENCE / "gemma-tiny" / "config.json").read_text())
    sizes = {"hidden_size": 40, "head_dim": 8, "global_head_dim": 24, "sliding_window": 5}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 3, "num_global_key_value_heads": 2}
    sizes |= {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "num_hidden_layers": 3}
    entries["text_config"] |= sizes | {"top_k_experts": 2, "final_logit_softcapping": 4.0}
    torch.manual_seed(0)
    config = transformers.DiffusionGemmaConfig(**entries)
    theirs = shake(transformers.DiffusionGemmaForBlockDiffusion(config).float())
    for name, buffer in theirs.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    theirs.save_pretrained(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(REFERENCE / "gemma-tiny" / name, tmp_path / name)
    assert "per_layer_config" in (tmp_path / "config.json").read_text()
    prompt, noise, last = TOKENS[:, :40], TOKENS[:, 40:], 3 * torch.randn(1, 8, 200)
    with torch.no_grad():
        inputs = {"input_ids": torch.tensor(prompt), "decoder_input_ids": torch.tensor(noise)}
        expected = theirs(**inputs, self_conditioning_logits=last).logits[0].numpy()

    checkpoint = Checkpoint(str(tmp_path))
    ours = load_model(checkpoint, "float32")
    recipe = sf.Recipe.build(sf.Settings(gen_length=8), checkpoint.conventions)
    canvas = sf.lay_out(prompt.tolist(), 8, checkpoint.conventions.mask_id)
    state, signal = sf.init(recipe, canvas), ours.mean_embedding(last[0].softmax(1).numpy())
    state = state.replace(
        canvas=state.canvas.with_response(noise.astype(np.int32)),
        unmask_step=0 * state.unmask_step,
        decoding=state.decoding._replace(signal=signal[None]),
    )
    plan = recipe.vmap(plan_pass)(state, *recipe.vmap(choose_targets)(state))
    features = forward(ours, recipe, plan, sf.init_store(ours, recipe, canvas)).features
    assert abs(ours.logits(features(jnp.zeros(8, int), jnp.arange(8))) - expected).max() < 1e-4
