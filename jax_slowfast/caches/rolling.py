"""The dual cache without its full refreshes.

A block's first step recomputes from the previous block on, whose cached keys still saw masks. So
the prompt is computed once, and with a suffix window no later pass grows with the canvas. The price
is that the prompt never attends to the answer.
"""

from __future__ import annotations

import jax.numpy as jnp
from jaxtyping import Array, Int

from jax_slowfast.caches.base import CacheRule, Recompute
from jax_slowfast.config.registry import register
from jax_slowfast.samplers.base import Block


@register("rolling")
class RollingCache(CacheRule):
    recomputes_block = allows_drafts = True

    def recompute(self, block: Block, view: Int[Array, ""]) -> Recompute:
        first = block.untouched
        lo, hi = jnp.where(first, block.previous, block.lo), jnp.where(first, view, block.hi)
        return Recompute(context=False, lo=lo, hi=hi)
