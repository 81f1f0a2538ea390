"""Llama, Qwen2 and Qwen3: the autoregressive baselines, and the networks of several families."""

from dataclasses import replace
from functools import partial
from typing import Any

from jax_slowfast.errors import InputError
from jax_slowfast.models.architecture import LayerSpec, RopeScaling
from jax_slowfast.models.causality import Causality
from jax_slowfast.models.families.base import Description, Family
from jax_slowfast.models.families.config_file import ConfigFile
from jax_slowfast.models.families.dream import DREAM, LAYER, decoder_architecture

LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "intermediate_size": 11008,
    "num_key_value_heads": None,
    "max_position_embeddings": 2048,
    "eos_token_id": 2,
}
"""Where they are not Qwen's."""


def describe(
    config: ConfigFile, defaults: dict[str, Any], spec: LayerSpec | None = None, **switches: bool
) -> Description:
    config = ConfigFile({**defaults, **config.entries})
    if not switches.get("qkv_bias"):
        config.require("attention_bias", False, default=False)
    for key in ("mlp_bias", "use_sliding_window"):
        config.require(key, False, default=False)
    kinds = config.entries.get("layer_types") or []
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        raise InputError("layer_types in config.json must list full_attention alone")

    head_size = None if config.entries.get("head_dim") is None else config.size("head_dim", 0)
    mask_ids = config.token_ids("mask_token_id")
    return Description(
        architecture=decoder_architecture(
            config, spec or layer_spec(config), head_dim=head_size, **switches
        ),
        context_length=config.size("max_position_embeddings", 32768),
        mask_id=mask_ids[0] if mask_ids else None,
        end_ids=config.token_ids("eos_token_id"),
    )


def rope_of(config: ConfigFile) -> tuple[str, ConfigFile, str, float]:
    """RoPE's key, section, type and base, as transformers 4 or 5 spells them."""
    key = "rope_scaling" if config.entries.get("rope_scaling") else "rope_parameters"
    rope = config.section(key)
    kind = rope.entries.get("rope_type") or rope.entries.get("type") or "default"
    plain = ConfigFile({**rope.entries, "rope_type": "default"})
    return key, rope, kind, plain.rope_theta(config.rope_theta(10000.0))


def original_context(config: ConfigFile, rope: ConfigFile) -> int:
    context = config.size("max_position_embeddings", 32768)
    return rope.size("original_max_position_embeddings", context)


def layer_spec(config: ConfigFile) -> LayerSpec:
    """Plain RoPE or Llama 3's."""
    key, rope, kind, theta = rope_of(config)
    if kind not in ("default", "llama3"):
        raise InputError(
            f"{key} in config.json is of type {kind!r}, and only default and llama3 are supported"
        )
    if kind == "default":
        return LayerSpec(theta)

    factor = rope.number("factor", 0)
    low, high = rope.number("low_freq_factor", 0), rope.number("high_freq_factor", 0)
    if not (factor and 0 < low < high):
        raise InputError(
            f"{key} in config.json needs a factor, and a low_freq_factor below its high_freq_factor"
        )
    scaling = RopeScaling(factor, original_context(config, rope), low, high)
    return LayerSpec(theta, rope_scaling=scaling)


QWEN2 = Family(
    describe=partial(describe, defaults={}, qkv_bias=True),
    tensor_names={
        **DREAM.tensor_names,
        "layers.{}.query_norm.weight": f"{LAYER}.self_attn.q_norm.weight",
        "layers.{}.key_norm.weight": f"{LAYER}.self_attn.k_norm.weight",
    },
    turn_ends=("<|im_end|>", "<|endoftext|>"),
    has_mask=False,
    causality=Causality.TOKENS,
    defaults={"sampler": "autoregressive"},
)
QWEN3 = replace(QWEN2, describe=partial(describe, defaults={"head_dim": 128}, qk_norm=True))
LLAMA = replace(
    QWEN2,
    describe=partial(describe, defaults=LLAMA_DEFAULTS),
    # Some models of Llama's shape, such as SmolLM, chat with Qwen's markers.
    turn_ends=("<|eot_id|>", "<|end_of_text|>", *QWEN2.turn_ends),
)
