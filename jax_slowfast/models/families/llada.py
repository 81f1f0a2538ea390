"""LLaDA-8B and LLaDA-1.5 (Nie et al., arXiv 2502.09992)."""

from jax_slowfast.models.architecture import Architecture, LayerSpec
from jax_slowfast.models.families.base import Description, Family
from jax_slowfast.models.families.config_file import ConfigFile

BLOCK = "model.transformer.blocks.{}"


def describe(config: ConfigFile) -> Description:
    config.require("block_type", "llama", default="sequential")
    config.require("activation_type", "silu", default="swiglu")
    config.require("layer_norm_type", "rms", default="default")
    config.require("rope", True, default=False)
    config.require("block_group_size", 1, default=1)
    for key in ("clip_qkv", "rope_scaling"):
        config.require(key, None, default=None)
    for key in ("rope_full_precision", "layer_norm_with_affine"):
        config.require(key, True, default=True)
    for key in (
        "alibi",
        "include_bias",
        "bias_for_layer_norm",
        "attention_layer_norm",
        "input_emb_norm",
        "scale_logits",
    ):
        config.require(key, False, default=False)

    width, heads = config.size("d_model", 768), config.size("n_heads", 12)
    size_if_null = config.size("vocab_size", 50257) if "embedding_size" in config.entries else 50304
    theta = config.section("rope_parameters").rope_theta(config.rope_theta(10000.0))
    architecture = Architecture(
        vocab_size=config.size("embedding_size", size_if_null),
        width=width,
        mlp_width=config.size("mlp_hidden_size", int(config.number("mlp_ratio", 4) * width)),
        heads=heads,
        kv_heads=config.size(
            "n_kv_heads", 1 if config.flag("multi_query_attention", False) else heads
        ),
        layers=(LayerSpec(theta),) * config.depth("n_layers", 12),
        norm_eps=config.number("rms_norm_eps", 1e-5),
        qkv_bias=config.flag("include_qkv_bias", False),
        tied_head=config.flag("weight_tying", True),
    )
    return Description(
        architecture=architecture,
        context_length=config.size("max_sequence_length", 1024),
        mask_id=config.token_ids("mask_token_id", 50256)[0],
        end_ids=config.token_ids("eos_token_id", 50256),
    )


LLADA = Family(
    describe=describe,
    tensor_names={
        "embedding": "model.transformer.wte.weight",
        "layers.{}.attention_norm.weight": f"{BLOCK}.attn_norm.weight",
        "layers.{}.query.weight": f"{BLOCK}.q_proj.weight",
        "layers.{}.query.bias": f"{BLOCK}.q_proj.bias",
        "layers.{}.key.weight": f"{BLOCK}.k_proj.weight",
        "layers.{}.key.bias": f"{BLOCK}.k_proj.bias",
        "layers.{}.value.weight": f"{BLOCK}.v_proj.weight",
        "layers.{}.value.bias": f"{BLOCK}.v_proj.bias",
        "layers.{}.out.weight": f"{BLOCK}.attn_out.weight",
        "layers.{}.mlp_norm.weight": f"{BLOCK}.ff_norm.weight",
        "layers.{}.gate.weight": f"{BLOCK}.ff_proj.weight",
        "layers.{}.up.weight": f"{BLOCK}.up_proj.weight",
        "layers.{}.down.weight": f"{BLOCK}.ff_out.weight",
        "final_norm.weight": "model.transformer.ln_f.weight",
        "head.weight": "model.transformer.ff_out.weight",
    },
    turn_ends=("<|eot_id|>",),
)
