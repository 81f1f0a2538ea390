"""The cache of block-causal and autoregressive models, which changes no token.

Nothing there sees a later block, so finished keys and values stay right. There is nothing for a
rule to choose: `decoding/causal.py` recomputes all that is not yet final, and no more.
"""

from jax_slowfast.caches.base import CacheRule
from jax_slowfast.config.registry import register


@register("exact")
class ExactCache(CacheRule):
    recomputes_block = allows_drafts = True
