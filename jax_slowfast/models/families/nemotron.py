"""Nemotron-Labs-Diffusion: one network that decodes by diffusion, by tokens, or by both at once."""

from dataclasses import replace

from jax_slowfast.errors import InputError
from jax_slowfast.models.architecture import LayerSpec, Yarn
from jax_slowfast.models.families import llama
from jax_slowfast.models.families.base import Description
from jax_slowfast.models.families.config_file import ConfigFile


def describe(config: ConfigFile) -> Description:
    config.require("sliding_window", None, default=None)
    defaults = {"head_dim": 128, "eos_token_id": 11, "rms_norm_eps": 1e-5}
    return replace(
        llama.describe(config, defaults, _layer_spec(config)),
        mask_id=config.token_ids("mask_token_id", 100)[0],
        block_length=config.size("block_size", 32),
    )


def _layer_spec(config: ConfigFile) -> LayerSpec:
    key, rope, kind, theta = llama.rope_of(config)
    if kind != "yarn":
        rope.require("llama_4_scaling_beta", None, default=None)
        return llama.layer_spec(config)
    rope.require("truncate", True, default=True)
    rope.require("attention_factor", 1, default=1)
    if not 0 < rope.number("mscale", 0) == rope.number("mscale_all_dim", 0):
        raise InputError(f"{key} in config.json must have an mscale that equals its mscale_all_dim")
    factor, betas = (
        rope.number("factor", 0),
        (rope.number("beta_fast", 32), rope.number("beta_slow", 1)),
    )
    if not (factor and 0 < betas[1] <= betas[0] and theta > 1):
        raise InputError(
            f"{key} in config.json needs a factor, a rope_theta above 1, and a beta_slow below "
            "its beta_fast"
        )
    context = llama.original_context(config, rope)
    yarn = Yarn(factor, context, *betas, rope.number("llama_4_scaling_beta", 0))
    return LayerSpec(theta, rope_scaling=yarn)


NEMOTRON = replace(
    llama.LLAMA,
    describe=describe,
    tensor_names={
        ours: theirs.replace("model.", "encoder.").replace("lm_head", "diffusion_head")
        for ours, theirs in llama.LLAMA.tensor_names.items()
    },
    has_mask=True,
    defaults={"sampler": "threshold", "threshold": 0.9},
    # A LoRA of this name serves NVIDIA's drafts alone. Merged, it would change the tokens.
    draft_adapter="linear_spec_lora",
)
