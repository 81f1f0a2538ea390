"""Qwen2, Qwen3 and Llama, as the dllm library turns them from autoregressive to diffusion.

Its `mdlm` models are bidirectional, and its `bd3lm` ones block-causal. Their files are alike.
"""

from dataclasses import replace

from jax_slowfast.models.causality import Causality
from jax_slowfast.models.families import llama
from jax_slowfast.models.families.base import Family


def _converted(parent: Family) -> Family:
    mdlm = replace(parent, causality=None, defaults={}, has_mask=True)
    defaults = {"sampler": "fixed", "block_length": 32}
    bd3lm = replace(mdlm, causality=Causality.RESPONSE_BLOCKS, defaults=defaults)
    return replace(mdlm, variants={"mdlm": None, "bd3lm": bd3lm})


QWEN2, QWEN3, LLAMA = map(_converted, (llama.QWEN2, llama.QWEN3, llama.LLAMA))
