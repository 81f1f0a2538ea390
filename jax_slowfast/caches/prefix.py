"""Fast-dLLM's prefix cache (Wu et al., arXiv 2505.22618).

The text before the block is finished, so its keys and values barely move while the block fills.
A block's first step recomputes everything, and its other steps only the block and what follows it.
"""

from __future__ import annotations

import jax.numpy as jnp
from jaxtyping import Array, Int

from jax_slowfast.caches.base import CacheRule, Recompute
from jax_slowfast.config.registry import register
from jax_slowfast.samplers.base import Block


@register("prefix")
class PrefixCache(CacheRule):
    recomputes_block = allows_drafts = True

    def recompute(self, block: Block, view: Int[Array, ""]) -> Recompute:
        first = block.untouched
        return Recompute(context=first, lo=jnp.where(first, 0, block.lo), hi=view)
