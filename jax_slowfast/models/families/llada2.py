"""LLaDA2.0 (arXiv 2512.15745) and 2.1: block-causal mixtures of experts. 2.1 edits its tokens."""

from dataclasses import replace

from jax_slowfast.errors import InputError
from jax_slowfast.models.architecture import Experts, LayerSpec
from jax_slowfast.models.causality import Causality
from jax_slowfast.models.families.base import Description, Family
from jax_slowfast.models.families.config_file import ConfigFile
from jax_slowfast.models.families.dream import DREAM, LAYER, decoder_architecture
from jax_slowfast.models.families.llada_moe import EXPERT_NAMES


def describe(config: ConfigFile) -> Description:
    if config.entries.get("expert_capacity") is not None:
        raise InputError("LLaDA2.2 is not supported: its config.json has expert_capacity")
    for key in ("use_bias", "use_qkv_bias", "use_sliding_window", "norm_head", "norm_softmax"):
        config.require(key, False, default=False)
    config.require("using_split_qkv_in_self_attention", False, default=False)
    config.require("score_function", "sigmoid", default="sigmoid")
    config.require("norm_topk_prob", True, default=True)
    config.require("rope_scaling", None, default=None)

    chosen, width = config.size("num_experts_per_tok", 8), config.size("moe_intermediate_size", 512)
    experts = Experts(
        count=config.size("num_experts", 256),
        chosen=chosen,
        width=width,
        shared_width=width * config.count("num_shared_experts", 1),
        scoring="sigmoid",
        biased=True,
        groups=config.size("n_group", 8),
        chosen_groups=config.size("topk_group", 4),
        renormalised=chosen > 1,
        scale=config.number("routed_scaling_factor", 2.5),
    )
    architecture = decoder_architecture(
        config,
        LayerSpec(0),
        head_dim=config.size("head_dim", 128),
        qk_norm=config.flag("use_qk_norm", True),
        experts=experts,
    )
    spec, dense = _rope(config, architecture.head_size), config.count("first_k_dense_replace", 1)
    layers = tuple(replace(spec, routed=n >= dense) for n in range(len(architecture.layers)))
    return Description(
        architecture=replace(architecture, layers=layers),
        context_length=config.size("max_position_embeddings", 16384),
        mask_id=config.token_ids("mask_token_id", 156895)[0],
        end_ids=config.token_ids("eos_token_id", 156892),
        block_length=32,
    )


def _rope(config: ConfigFile, head_size: int) -> LayerSpec:
    """transformers 5 moves both numbers into `rope_parameters`."""
    rope = ConfigFile({**config.entries, **config.section("rope_parameters").entries})
    rope.require("rope_type", "default", default="default")
    size = int(head_size * rope.number("partial_rotary_factor", 0.5))
    if size % 2 or not 0 < size <= head_size:
        raise InputError(f"partial_rotary_factor would rotate {size} of {head_size} channels")
    return LayerSpec(rope.number("rope_theta", 600000.0), rotary_size=size)


ATTENTION, SHARED = f"{LAYER}.attention", f"{LAYER}.mlp.shared_experts"
_FIRST = Family(
    describe=describe,
    tensor_names={
        **DREAM.tensor_names,
        **EXPERT_NAMES,
        "embedding": "model.word_embeddings.weight",
        "layers.{}.query.weight": f"{ATTENTION}.query_key_value.weight",
        "layers.{}.key.weight": f"{ATTENTION}.query_key_value.weight",
        "layers.{}.value.weight": f"{ATTENTION}.query_key_value.weight",
        "layers.{}.query_norm.weight": f"{ATTENTION}.query_layernorm.weight",
        "layers.{}.key_norm.weight": f"{ATTENTION}.key_layernorm.weight",
        "layers.{}.out.weight": f"{ATTENTION}.dense.weight",
        "layers.{}.mixture.router_bias": f"{LAYER}.mlp.gate.expert_bias",
        "layers.{}.mixture.shared.gate.weight": f"{SHARED}.gate_proj.weight",
        "layers.{}.mixture.shared.up.weight": f"{SHARED}.up_proj.weight",
        "layers.{}.mixture.shared.down.weight": f"{SHARED}.down_proj.weight",
    },
    turn_ends=("<|role_end|>",),
    causality=Causality.BLOCKS,
    defaults={"sampler": "threshold", "threshold": 0.95},
    strict_threshold=True,
    tempered_confidence=True,
)
_EDITING = replace(_FIRST, defaults={**_FIRST.defaults, "edit_threshold": 0.9})
LLADA2 = replace(_FIRST, variants={"llada2.0": None, "llada2.1": _EDITING})
