"""Dream-7B (Ye et al., arXiv 2508.15487), and Dream-Coder and DiffuCoder in its format."""

from typing import Any

from jax_slowfast.models.architecture import Architecture, LayerSpec
from jax_slowfast.models.families.base import Description, Family, Scoring
from jax_slowfast.models.families.config_file import ConfigFile

LAYER = "model.layers.{}"
TRAINED_CONTEXT = 2048
"""The authors' figure. The config's far larger one is left over from Dream's parent model."""
DIFFUCODER_PAD = "<|dlm_pad|>"
CHAT_TEMPLATE = (
    "{% set system = [{'role': 'system', 'content': 'You are a helpful assistant.'}] %}"
    "{% for turn in (messages if messages[0].role == 'system' else system + messages) %}"
    "<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def describe(config: ConfigFile) -> Description:
    width, heads = config.size("hidden_size", 4096), config.size("num_attention_heads", 32)
    config.require("rope_scaling", None, default=None)
    config.require("head_dim", width // heads, default=width // heads)
    theta = config.section("rope_parameters").rope_theta(config.rope_theta(10000.0))
    return Description(
        architecture=decoder_architecture(config, LayerSpec(theta), qkv_bias=True),
        context_length=min(config.size("max_position_embeddings", 32768), TRAINED_CONTEXT),
        mask_id=config.token_ids("mask_token_id", 151666)[0],
        end_ids=config.token_ids("eos_token_id"),
    )


def decoder_architecture(config: ConfigFile, spec: LayerSpec, **switches: Any) -> Architecture:
    """From the keys that Dream shares with Qwen and Llama, with Qwen's defaults."""
    config.require("hidden_act", "silu", default="silu")
    heads = config.size("num_attention_heads", 32)
    kv_heads_if_null = heads if "num_key_value_heads" in config.entries else 32
    return Architecture(
        vocab_size=config.size("vocab_size", 151936),
        width=config.size("hidden_size", 4096),
        mlp_width=config.size("intermediate_size", 22016),
        heads=heads,
        kv_heads=config.size("num_key_value_heads", kv_heads_if_null),
        layers=(spec,) * config.depth("num_hidden_layers", 32),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rope_in_float32=False,
        tied_head=config.flag("tie_word_embeddings", False),
        **switches,
    )


DREAM = Family(
    describe=describe,
    tensor_names={
        "embedding": "model.embed_tokens.weight",
        "layers.{}.attention_norm.weight": f"{LAYER}.input_layernorm.weight",
        "layers.{}.query.weight": f"{LAYER}.self_attn.q_proj.weight",
        "layers.{}.query.bias": f"{LAYER}.self_attn.q_proj.bias",
        "layers.{}.key.weight": f"{LAYER}.self_attn.k_proj.weight",
        "layers.{}.key.bias": f"{LAYER}.self_attn.k_proj.bias",
        "layers.{}.value.weight": f"{LAYER}.self_attn.v_proj.weight",
        "layers.{}.value.bias": f"{LAYER}.self_attn.v_proj.bias",
        "layers.{}.out.weight": f"{LAYER}.self_attn.o_proj.weight",
        "layers.{}.mlp_norm.weight": f"{LAYER}.post_attention_layernorm.weight",
        "layers.{}.gate.weight": f"{LAYER}.mlp.gate_proj.weight",
        "layers.{}.up.weight": f"{LAYER}.mlp.up_proj.weight",
        "layers.{}.down.weight": f"{LAYER}.mlp.down_proj.weight",
        "final_norm.weight": "model.norm.weight",
        "head.weight": "lm_head.weight",
    },
    turn_ends=("<|im_end|>", DIFFUCODER_PAD),
    # DiffuCoder-7B-cpGRPO chats as Dream does, but ships no template.
    spare_templates={DIFFUCODER_PAD: CHAT_TEMPLATE},
    rules="dream",
    shifted=True,
    tempered_confidence=True,
    scoring=Scoring(masks_by_chance=True, checks_greedy=False, adds_bos_and_eos=True),
)
