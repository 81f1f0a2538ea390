"""No cache: every step recomputes all positions in view, which is exact."""

from __future__ import annotations

from jaxtyping import Array, Int

from jax_slowfast.caches.base import CacheRule, Recompute
from jax_slowfast.config.registry import register
from jax_slowfast.samplers.base import Block


@register("none")
class NoCache(CacheRule):
    uses_kv_cache = False
    recomputes_block = allows_drafts = True

    def recompute(self, block: Block, view: Int[Array, ""]) -> Recompute:
        return Recompute(context=True, lo=0, hi=view)
