"""SDAR (Cheng et al., arXiv 2510.06303): Qwen3, retrained to be block-causal."""

from dataclasses import replace

from jax_slowfast.models.causality import Causality
from jax_slowfast.models.families.base import Description
from jax_slowfast.models.families.config_file import ConfigFile
from jax_slowfast.models.families.llama import QWEN3


def describe(config: ConfigFile) -> Description:
    return replace(
        QWEN3.describe(config),
        mask_id=config.token_ids("mask_token_id", 151669)[0],
        block_length=config.size("block_size", 4),
    )


SDAR = replace(
    QWEN3,
    describe=describe,
    template_options={},
    has_mask=True,
    causality=Causality.BLOCKS,
    defaults={"sampler": "threshold", "threshold": 0.85},
    strict_threshold=True,
    tempered_confidence=True,
)
