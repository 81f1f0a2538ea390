"""Which family a config belongs to, or why it belongs to none."""

import re
from collections.abc import Iterable

from jax_slowfast.errors import InputError
from jax_slowfast.models.families import a2d
from jax_slowfast.models.families.base import Family
from jax_slowfast.models.families.config_file import ConfigFile
from jax_slowfast.models.families.dream import DREAM
from jax_slowfast.models.families.llada import LLADA
from jax_slowfast.models.families.modernbert import MODERNBERT

FAMILIES = {
    "llada": LLADA,
    "Dream": DREAM,
    "modernbert": MODERNBERT,
    "a2d-qwen2": a2d.QWEN2,
    "a2d-qwen3": a2d.QWEN3,
    "a2d-llama": a2d.LLAMA,
}
BLOCK_CAUSAL_TYPES = ("llada2", "sdar", "fast_dllm")
"""How their `model_type` starts."""
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
WHY_NO_BLOCKS = "a block must not see later ones, and here every position sees all others"


def family_of(config: ConfigFile, origins: Iterable[str]) -> Family:
    """`origins` are the hub ids or full paths that the weights come from."""
    model_type = str(config.entries.get("model_type"))
    classes = str(config.entries.get("architectures"))
    signs_of_experts = [key for key in EXPERT_COUNTS if config.entries.get(key)]
    signs_of_experts += re.findall(r"\w*moe\w*", f"{model_type} {classes}", re.IGNORECASE)
    if model_type.lower().startswith(BLOCK_CAUSAL_TYPES):
        kind = "block-causal" + " mixture-of-experts" * bool(signs_of_experts)
        raise InputError(
            f"{kind} checkpoints (model_type {model_type!r}) are not supported: {WHY_NO_BLOCKS}"
        )
    if signs_of_experts:
        raise InputError(
            f"mixture-of-experts checkpoints ({', '.join(signs_of_experts)}) are not supported: "
            "only dense layers are implemented"
        )

    was_converted = model_type.startswith("a2d-")
    # The two kinds of conversion have the same files, so only a name tells them apart.
    for origin in origins:
        if was_converted and re.findall("bd3lm|mdlm", origin.lower())[-1:] == ["bd3lm"]:
            raise InputError(
                f"block-causal checkpoints (bd3lm in {origin}) are not supported: {WHY_NO_BLOCKS}; "
                "use the mdlm sibling or, if this is one, end its folder's name with mdlm"
            )
    if model_type in FAMILIES:
        return FAMILIES[model_type]
    causal = f"a2d-{model_type}" in FAMILIES or "CausalLM" in classes or "LMHead" in classes
    kind = "autoregressive" if causal and not was_converted else "not supported"
    raise InputError(
        f"model_type {model_type!r} is {kind}: "
        f"the masked diffusion families are {', '.join(FAMILIES)}"
    )
