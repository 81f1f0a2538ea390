"""ModernBERT (Warner et al., arXiv 2412.13663), and the diffusion models tuned from it."""

from jax_slowfast.errors import InputError
from jax_slowfast.models.architecture import Architecture, LayerSpec
from jax_slowfast.models.families.base import Description, Family
from jax_slowfast.models.families.config_file import ConfigFile

LAYER = "model.layers.{}"


def describe(config: ConfigFile) -> Description:
    config.require("hidden_activation", "gelu", default="gelu")
    config.require("classifier_activation", "gelu", default="gelu")
    config.require("decoder_bias", True, default=True)
    config.require("rope_scaling", None, default=None)
    for key in ("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"):
        config.require(key, False, default=False)

    heads = config.size("num_attention_heads", 12)
    architecture = Architecture(
        vocab_size=config.size("vocab_size", 50368),
        width=config.size("hidden_size", 768),
        mlp_width=config.size("intermediate_size", 1152),
        heads=heads,
        kv_heads=heads,
        layers=_layers(config),
        norm_eps=config.number("norm_eps", 1e-5),
        norm="layer",
        activation="gelu",
        tied_head=config.flag("tie_word_embeddings", True),
        embedding_norm=True,
        head_transform=True,
    )
    separator = config.token_ids("sep_token_id", 50282)
    return Description(
        architecture=architecture,
        context_length=config.size("max_position_embeddings", 8192),
        mask_id=None,
        end_ids=separator + config.token_ids("eos_token_id"),
        opening_ids=config.token_ids("cls_token_id", 50281),
        closing_ids=separator,
    )


def _layers(config: ConfigFile) -> tuple[LayerSpec, ...]:
    """Global and local layers, as transformers 4 or 5 spells them."""
    rope = config.section("rope_parameters")
    far = rope.section("full_attention").rope_theta(config.number("global_rope_theta", 160000.0))
    near = rope.section("sliding_attention").rope_theta(config.number("local_rope_theta", 10000.0))
    specs = {
        "full_attention": LayerSpec(far),
        "sliding_attention": LayerSpec(near, config.size("local_attention", 128) // 2),
    }
    depth, every = (
        config.depth("num_hidden_layers", 22),
        config.size("global_attn_every_n_layers", 3),
    )
    kinds = config.entries.get("layer_types") or [
        "sliding_attention" if index % every else "full_attention" for index in range(depth)
    ]
    if not isinstance(kinds, list) or len(kinds) != depth or set(map(str, kinds)) - set(specs):
        raise InputError(f"layer_types in config.json must list {depth} of {' or '.join(specs)}")
    return tuple(specs[kind] for kind in kinds)


MODERNBERT = Family(
    describe=describe,
    tensor_names={
        "embedding": "model.embeddings.tok_embeddings.weight",
        "embedding_norm.weight": "model.embeddings.norm.weight",
        "layers.{}.attention_norm.weight": f"{LAYER}.attn_norm.weight",
        "layers.{}.query.weight": f"{LAYER}.attn.Wqkv.weight",
        "layers.{}.key.weight": f"{LAYER}.attn.Wqkv.weight",
        "layers.{}.value.weight": f"{LAYER}.attn.Wqkv.weight",
        "layers.{}.out.weight": f"{LAYER}.attn.Wo.weight",
        "layers.{}.mlp_norm.weight": f"{LAYER}.mlp_norm.weight",
        "layers.{}.gate.weight": f"{LAYER}.mlp.Wi.weight",
        "layers.{}.up.weight": f"{LAYER}.mlp.Wi.weight",
        "layers.{}.down.weight": f"{LAYER}.mlp.Wo.weight",
        "final_norm.weight": "model.final_norm.weight",
        "transform.dense.weight": "head.dense.weight",
        "transform.norm.weight": "head.norm.weight",
        "transform.bias": "decoder.bias",
        "head.weight": "decoder.weight",
    },
    turn_ends=("[/Answer]",),
)
