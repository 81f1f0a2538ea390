"""DiffusionGemma's text model: a mixture of experts that denoises one canvas at a time."""

from dataclasses import replace
from typing import Any

from jax_slowfast.errors import InputError
from jax_slowfast.models.architecture import Architecture, Experts, LayerSpec, Proportional
from jax_slowfast.models.causality import Causality
from jax_slowfast.models.families.base import Description, Family
from jax_slowfast.models.families.config_file import ConfigFile

SLIDING, FULL = "sliding_attention", "full_attention"
DECODING_KEYS = {
    "max_new_tokens": "gen_length",
    "max_denoising_steps": "denoising_steps",
    "t_max": "first_temperature",
    "t_min": "last_temperature",
    "entropy_bound": "entropy_bound",
    "stability_threshold": "stable_steps",
    "confidence_threshold": "mean_entropy",
}
"""Our settings, by their names in generation_config.json."""


def describe(config: ConfigFile) -> Description:
    text = config.section("text_config")
    text.require("hidden_activation", "gelu_pytorch_tanh", default="gelu_pytorch_tanh")
    text.require("attention_bias", False, default=False)
    text.require("use_bidirectional_attention", "vision", default="vision")
    for section in (config, text):
        section.require("tie_word_embeddings", True, default=True)
    experts = Experts(
        count=text.size("num_experts", 128),
        chosen=text.size("top_k_experts", 8),
        width=text.size("moe_intermediate_size", 704),
        shared_width=text.size("intermediate_size", 2112),
        renormalised=True,
        normed=True,
    )
    architecture = Architecture(
        vocab_size=text.size("vocab_size", 262144),
        width=text.size("hidden_size", 2816),
        mlp_width=experts.shared_width,
        heads=text.size("num_attention_heads", 16),
        kv_heads=text.size("num_key_value_heads", 8),
        head_dim=text.size("head_dim", 256),
        layers=_layers(text),
        norm_eps=text.number("rms_norm_eps", 1e-6),
        activation="gelu_tanh",
        qk_norm=True,
        value_norm=True,
        scaled_scores=False,
        attention_out_norm=True,
        scaled_embedding=True,
        logit_cap=text.number("final_logit_softcapping", 30.0),
        self_conditioning=True,
        rope_in_float32=False,
        tied_head=True,
        experts=experts,
    )
    return Description(
        architecture=architecture,
        context_length=text.size("max_position_embeddings", 262144),
        mask_id=None,
        end_ids=config.token_ids("eos_token_id", *text.token_ids("eos_token_id", 1)),
        block_length=config.size("canvas_length", 256),
    )


def _layers(text: ConfigFile) -> tuple[LayerSpec, ...]:
    depth, types = text.depth("num_hidden_layers", 30), text.entries.get("layer_types")
    if not (
        isinstance(types, list) and len(types) == depth and {*map(str, types)} <= {SLIDING, FULL}
    ):
        raise InputError(f"layer_types in config.json must give {SLIDING} or {FULL} {depth} times")
    rope = text.section("rope_parameters")
    sliding = LayerSpec(
        rope.section(SLIDING).rope_theta(10_000.0),
        window=text.size("sliding_window", 1024) - 1,
        routed=True,
    )
    rope = rope.section(FULL)
    rope.require("rope_type", "proportional", default="proportional")
    rope.require("factor", 1, default=1)
    full = LayerSpec(
        rope.number("rope_theta", 1e6),
        rope_scaling=Proportional(rope.number("partial_rotary_factor", 0.25)),
        routed=True,
        keys_as_values=True,
    )
    # transformers saves the two `global` keys under each layer's number, which it pads with zeros.
    listed = text.section("per_layer_config")
    own = {key.lstrip("0") or "0": listed.section(key) for key in listed.entries}
    if not own:
        head_dim = text.size("global_head_dim", 512)
        full = replace(full, head_dim=head_dim, kv_heads=text.size("num_global_key_value_heads", 2))

    def layer(number: int, spec: LayerSpec) -> LayerSpec:
        sizes = own.get(str(number), ConfigFile({}))
        return replace(
            spec,
            head_dim=sizes.size("head_dim", 0) or spec.head_dim,
            kv_heads=sizes.size("num_key_value_heads", 0) or spec.kv_heads,
        )

    return tuple(layer(n, full if kind == FULL else sliding) for n, kind in enumerate(types))


def published_settings(config: ConfigFile) -> dict[str, Any]:
    sampler = config.section("sampler_config")
    sampler.require("_cls_name", "EntropyBoundSamplerConfig", default="EntropyBoundSamplerConfig")
    entries = {**config.entries, **sampler.entries}
    return {
        ours: entries[key] for key, ours in DECODING_KEYS.items() if entries.get(key) is not None
    }


LAYER, CONDITIONING = "model.decoder.layers.{}", "model.decoder.self_conditioning"
MIXTURE, EXPERTS = "layers.{}.mixture", f"{LAYER}.experts"
GEMMA = Family(
    describe=describe,
    tensor_names={
        "embedding": "model.decoder.embed_tokens.weight",
        "conditioning.norm.weight": f"{CONDITIONING}.pre_norm.weight",
        "conditioning.mlp.gate.weight": f"{CONDITIONING}.gate_proj.weight",
        "conditioning.mlp.up.weight": f"{CONDITIONING}.up_proj.weight",
        "conditioning.mlp.down.weight": f"{CONDITIONING}.down_proj.weight",
        "layers.{}.attention_norm.weight": f"{LAYER}.input_layernorm.weight",
        "layers.{}.query.weight": f"{LAYER}.self_attn.q_proj.weight",
        "layers.{}.key.weight": f"{LAYER}.self_attn.k_proj.weight",
        "layers.{}.value.weight": f"{LAYER}.self_attn.v_proj.weight",
        "layers.{}.query_norm.weight": f"{LAYER}.self_attn.q_norm.weight",
        "layers.{}.key_norm.weight": f"{LAYER}.self_attn.k_norm.weight",
        "layers.{}.out.weight": f"{LAYER}.self_attn.o_proj.weight",
        "layers.{}.out_norm.weight": f"{LAYER}.post_attention_layernorm.weight",
        f"{MIXTURE}.shared_norm.weight": f"{LAYER}.pre_feedforward_layernorm.weight",
        f"{MIXTURE}.shared.gate.weight": f"{LAYER}.mlp.gate_proj.weight",
        f"{MIXTURE}.shared.up.weight": f"{LAYER}.mlp.up_proj.weight",
        f"{MIXTURE}.shared.down.weight": f"{LAYER}.mlp.down_proj.weight",
        f"{MIXTURE}.shared_out_norm.weight": f"{LAYER}.post_feedforward_layernorm_1.weight",
        f"{MIXTURE}.router_norm.weight": f"{LAYER}.router.scale",
        f"{MIXTURE}.router.weight": f"{LAYER}.router.proj.weight",
        f"{MIXTURE}.expert_factors": f"{LAYER}.router.per_expert_scale",
        f"{MIXTURE}.experts_norm.weight": f"{LAYER}.pre_feedforward_layernorm_2.weight",
        f"{MIXTURE}.experts.gate.weight": f"{EXPERTS}.*.gate_proj.weight",
        f"{MIXTURE}.experts.up.weight": f"{EXPERTS}.*.up_proj.weight",
        f"{MIXTURE}.experts.down.weight": f"{EXPERTS}.*.down_proj.weight",
        f"{MIXTURE}.experts_out_norm.weight": f"{LAYER}.post_feedforward_layernorm_2.weight",
        f"{MIXTURE}.out_norm.weight": f"{LAYER}.post_feedforward_layernorm.weight",
        "layers.{}.causal_scalar": "model.encoder.language_model.layers.{}.layer_scalar",
        "layers.{}.denoising_scalar": f"{LAYER}.layer_scalar",
        "final_norm.weight": "model.decoder.norm.weight",
        "head.weight": "lm_head.weight",
    },
    fused_experts={"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)},
    skipped=("model.encoder.vision_tower.", "model.encoder.embed_vision."),
    tied_layers=("model.decoder.layers.", "model.encoder.language_model.layers."),
    turn_ends=("<turn|>",),
    has_mask=False,
    causality=Causality.CANVASES,
    defaults={"sampler": "renoising"},
    published_settings=published_settings,
)
