"""Fast-dLLM's dual cache (Wu et al., arXiv 2505.22618).

The keys and values of later masks change as little as the prefix's, so both are cached. A block's
first step recomputes everything, and its other steps only the block.
"""

from __future__ import annotations

import jax.numpy as jnp
from jaxtyping import Array, Int

from jax_slowfast.caches.base import CacheRule, Recompute
from jax_slowfast.config.registry import register
from jax_slowfast.samplers.base import Block


@register("dual")
class DualCache(CacheRule):
    recomputes_block = allows_drafts = True

    def recompute(self, block: Block, view: Int[Array, ""]) -> Recompute:
        first = block.untouched
        lo, hi = jnp.where(first, 0, block.lo), jnp.where(first, view, block.hi)
        return Recompute(context=first, lo=lo, hi=hi)
