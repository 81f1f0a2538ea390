"""LLaDA-MoE (arXiv 2509.24389): a bidirectional mixture of experts."""

from dataclasses import replace

from jax_slowfast.errors import InputError
from jax_slowfast.models.architecture import Experts, LayerSpec
from jax_slowfast.models.families.base import Description, Family
from jax_slowfast.models.families.config_file import ConfigFile
from jax_slowfast.models.families.dream import LAYER, decoder_architecture
from jax_slowfast.models.families.llama import QWEN3

EXPERT_NAMES = {
    "layers.{}.mixture.router.weight": f"{LAYER}.mlp.gate.weight",
    "layers.{}.mixture.experts.gate.weight": f"{LAYER}.mlp.experts.*.gate_proj.weight",
    "layers.{}.mixture.experts.up.weight": f"{LAYER}.mlp.experts.*.up_proj.weight",
    "layers.{}.mixture.experts.down.weight": f"{LAYER}.mlp.experts.*.down_proj.weight",
}


def describe(config: ConfigFile) -> Description:
    for key in ("attention_bias", "moe_router_enable_expert_bias"):
        config.require(key, False, default=False)
    for key in ("clip_qkv", "rope_scaling", "shared_expert_intermediate_size"):
        config.require(key, None, default=None)
    config.require("moe_router_score_function", "softmax", default="softmax")
    config.require("routed_scaling_factor", 1, default=1)

    spec = LayerSpec(config.section("rope_parameters").rope_theta(config.rope_theta(10000.0)))
    experts = Experts(
        count=config.size("num_experts", 64),
        chosen=config.size("num_experts_per_tok", 8),
        width=config.size("expert_intermediate_size", 1024),
    )
    architecture = decoder_architecture(
        config, spec, qk_norm=config.flag("qk_layernorm", False), experts=experts
    )
    depth = len(architecture.layers)
    kinds = config.entries.get("moe_layer_freq") or [1] * depth
    if not isinstance(kinds, list) or len(kinds) != depth:
        raise InputError(f"moe_layer_freq in config.json must list {depth} layers, as 0 or 1")
    return Description(
        architecture=replace(
            architecture,
            mlp_width=config.size("dense_intermediate_size", 8192),
            layers=tuple(replace(spec, routed=kind != 0) for kind in kinds),
        ),
        context_length=config.size("max_position_embeddings", 8192),
        mask_id=next(iter(config.token_ids("mask_token_id")), None),
        end_ids=config.token_ids("eos_token_id"),
    )


LLADA_MOE = Family(
    describe=describe,
    tensor_names={**QWEN3.tensor_names, **EXPERT_NAMES},
    turn_ends=("<|role_end|>",),
)
