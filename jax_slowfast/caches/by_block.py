"""The caches that are refreshed at each block's first step.

Two are Fast-dLLM's (Wu et al., arXiv 2505.22618). The text before the block is finished, so its
keys and values barely move while the block fills, and neither do those of the later masks.
"""

import jax.numpy as jnp
from jaxtyping import Array, Int

from jax_slowfast.caches.base import CacheRule, Recompute
from jax_slowfast.config.registry import register
from jax_slowfast.samplers.base import Block


@register("prefix")
class PrefixCache(CacheRule):
    """A block's first step recomputes everything, and its others the block and what follows it."""

    recomputes_block = allows_drafts = True

    def recompute(self, block: Block, view: Int[Array, ""]) -> Recompute:
        first = block.untouched
        return Recompute(context=first, lo=jnp.where(first, 0, block.lo), hi=view)


@register("dual")
class DualCache(CacheRule):
    """A block's first step recomputes everything, and its other steps only the block."""

    recomputes_block = allows_drafts = True

    def recompute(self, block: Block, view: Int[Array, ""]) -> Recompute:
        first = block.untouched
        lo, hi = jnp.where(first, 0, block.lo), jnp.where(first, view, block.hi)
        return Recompute(context=first, lo=lo, hi=hi)


@register("rolling")
class RollingCache(CacheRule):
    """The dual cache without its full refreshes.

    A block's first step recomputes from the previous block on, whose cached keys still saw masks.
    So the prompt is computed once, and with a suffix window no later pass grows with the canvas.
    The price is that the prompt never attends to the answer.
    """

    recomputes_block = allows_drafts = True

    def recompute(self, block: Block, view: Int[Array, ""]) -> Recompute:
        first = block.untouched
        lo, hi = jnp.where(first, block.previous, block.lo), jnp.where(first, view, block.hi)
        return Recompute(context=False, lo=lo, hi=hi)
