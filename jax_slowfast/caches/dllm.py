"""dLLM-Cache (Liu et al., arXiv 2506.06295), which the SlowFast paper uses.

The prompt's features change slowly, so it is recomputed only every K_p steps, and the response
every K_r. In between, V-verify computes the response's value vectors in each layer, and recomputes
the share ρ whose values moved most. `decoding/forward/v_verify.py` makes that choice.
"""

from __future__ import annotations

from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jax_slowfast.caches.base import CacheRule, Recompute
from jax_slowfast.config.registry import Context, register, setting
from jax_slowfast.config.values import COUNT, FRACTION
from jax_slowfast.samplers.base import Block


@register("dllm")
class DllmCache(CacheRule):
    prompt_interval: int = setting(15, COUNT, "steps between prompt refreshes")  # K_p
    response_interval: int = setting(5, COUNT, "steps between response refreshes")  # K_r
    refresh_ratio: float = setting(  # ρ
        0.25, FRACTION, "share of the response that V-verify recomputes in between", static=True
    )
    windowed: bool = False
    """A suffix window moves at each block's first step, so the response is recomputed then."""

    def build(self, context: Context) -> Self:
        return self.replace(windowed=context.has_suffix_window)

    @property
    def verifies(self) -> bool:
        return self.refresh_ratio > 0

    def recompute(self, block: Block, view: Int[Array, ""]) -> Recompute:
        context_due = block.step % self.prompt_interval == 0
        response_due = (block.step % self.response_interval == 0) | self.windowed & block.untouched
        if not self.verifies:
            return Recompute(context_due, 0, jnp.where(response_due, view, 0))
        # ⌊view · ρ⌋ comes from a table, since float32 can round it to another number.
        table = (np.arange(len(block.masked) + 1) * self.refresh_ratio).astype(np.int32)
        picks = jnp.where(response_due, view, jnp.asarray(table)[view])
        return Recompute(context_due, 0, view, picks)
