"""Which family a config belongs to, or why it belongs to none."""

import re
from collections.abc import Iterable
from dataclasses import replace

from jax_slowfast.errors import InputError
from jax_slowfast.models.families import a2d, llama
from jax_slowfast.models.families.base import Family
from jax_slowfast.models.families.config_file import ConfigFile
from jax_slowfast.models.families.dream import DREAM
from jax_slowfast.models.families.gemma import GEMMA
from jax_slowfast.models.families.llada import LLADA
from jax_slowfast.models.families.llada2 import LLADA2
from jax_slowfast.models.families.llada_moe import LLADA_MOE
from jax_slowfast.models.families.modernbert import MODERNBERT
from jax_slowfast.models.families.nemotron import NEMOTRON
from jax_slowfast.models.families.sdar import SDAR

FAMILIES = {
    "llada": LLADA,
    "Dream": DREAM,
    "modernbert": MODERNBERT,
    "a2d-qwen2": a2d.QWEN2,
    "a2d-qwen3": a2d.QWEN3,
    "a2d-llama": a2d.LLAMA,
    "llada2_moe": LLADA2,
    "sdar": SDAR,
    "diffusion_gemma": GEMMA,
    "nemotron_labs_diffusion": NEMOTRON,
    "llama": llama.LLAMA,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
}
VARIANTS = list(dict.fromkeys(name for family in FAMILIES.values() for name in family.variants))
VARIANT_KEY = "slowfast_variant"
"""In a config.json that this product wrote, so that the folder's name no longer matters."""
SAVED_STEP = re.compile(r"|snapshots|[0-9a-f]{7,}|(checkpoint|step|epoch|final|best|last)[\w-]*")
"""What a trainer or the hub's cache calls a folder within a model's own."""
SHIFTED_KEY = "slowfast_shifted"
"""In the config of a conversion whose logits stay one position ahead, as Dream's do."""
REFUSED = {
    "fast_?dllm": "Fast-dLLM v2 is not supported: its shifted blocks are not implemented",
    "sdar_?moe": "SDAR's mixture of experts is not supported, though its dense models are",
}
"""By a pattern for the `model_type` or the `architectures`."""
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def family_of(config: ConfigFile) -> Family:
    # The authors' training code gives LLaDA2 this ending.
    model_type = str(config.entries.get("model_type")).removesuffix("_veomni")
    names = f"{model_type} {config.entries.get('architectures')}"
    for pattern, reason in REFUSED.items():
        if re.search(pattern, names, re.IGNORECASE):
            raise InputError(reason)
    signs_of_experts = [key for key in EXPERT_COUNTS if config.entries.get(key)]
    signs_of_experts += re.findall(r"\w*moe\w*", names, re.IGNORECASE)
    if signs_of_experts and model_type == "llada":
        return LLADA_MOE
    if signs_of_experts and model_type not in ("llada2_moe", "diffusion_gemma"):
        raise InputError(
            f"this mixture of experts ({', '.join(signs_of_experts)}) is not supported: "
            "only LLaDA2's, LLaDA-MoE's and DiffusionGemma's are"
        )
    if model_type not in FAMILIES:
        raise InputError(
            f"model_type {model_type!r} is not supported: the families are {', '.join(FAMILIES)}"
        )
    if model_type.startswith("a2d-") and config.flag(SHIFTED_KEY, False):
        return replace(FAMILIES[model_type], shifted=True, variants={"mdlm": None})
    return FAMILIES[model_type]


def variant_named(family: Family, origins: Iterable[str]) -> str | None:
    """The last of the family's variants that these hub ids or paths name."""
    pattern = "|".join(map(re.escape, family.variants))
    named = re.findall(pattern, " ".join(origins).lower()) if pattern else []
    return next(reversed(named), None)


def own_name(origin: str) -> str:
    """A model's part of its hub id or path, as the folders above it may be named for anything."""
    return _own_parts(origin)[-1]


def own_variants(family: Family, origin: str) -> set[str]:
    """Those that a model's own name gives, or that of a saved step within it."""
    named = ({v for v in family.variants if v in part.lower()} for part in _own_parts(origin))
    return next(filter(None, named), set())


def _own_parts(origin: str) -> list[str]:
    """From the innermost folder out to the model's own."""
    parts = origin.replace("\\", "/").split("/")[::-1]
    own = next((n for n, part in enumerate(parts) if not SAVED_STEP.fullmatch(part)), len(parts))
    return parts[: own + 1]


def check_variant(family: Family, name: str) -> None:
    if name not in family.variants:
        known = f"this model's are {' and '.join(family.variants)}"
        raise InputError(
            f"there is no variant {name!r}: {known if family.variants else 'this model has none'}"
        )
