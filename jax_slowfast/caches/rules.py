"""Which positions each step recomputes. A rule is written for one sequence, with its own clock."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct

from jax_slowfast.pytrees import Part

if TYPE_CHECKING:
    from jax.typing import ArrayLike
    from jaxtyping import Array, Int

    from jax_slowfast.samplers.base import Block


class Refresh(NamedTuple):
    """What to recompute: the context or not, and the response positions [lo, hi).

    The loop adds what is in view and has never been computed, and drops what is not in view.
    """

    context: ArrayLike
    lo: ArrayLike
    hi: ArrayLike
    picks: ArrayLike | None = None
    """Under V-verify, how many of those response positions each layer recomputes."""


class CacheRule(Part):
    """Says which positions a step recomputes. The KV cache serves the others."""

    stores: ClassVar[bool] = True
    outlasts_block: ClassVar[bool] = False
    """Whether a position's output may be read in a later block than the one that computed it."""

    @property
    def verifies(self) -> bool:
        """Whether `refresh` gives `picks`."""
        return False

    def refresh(self, block: Block, view: Int[Array, ""]) -> Refresh:
        raise NotImplementedError


class NoCache(CacheRule):
    """Recomputes every position in view."""

    stores: ClassVar[bool] = False

    def refresh(self, block: Block, view: Int[Array, ""]) -> Refresh:
        return Refresh(True, 0, view)


class DllmCache(CacheRule):
    """dLLM-Cache (Liu et al., arXiv 2506.06295): each part is refreshed at its own interval.

    Between the response's refreshes, V-verify recomputes the share of it whose values moved most.
    """

    outlasts_block: ClassVar[bool] = True

    prompt_interval: int  # K_p
    response_interval: int  # K_r
    refresh_ratio: float = struct.field(pytree_node=False)  # ρ
    windowed: bool = False
    """With a suffix window each block shows new positions, so the response is due then."""

    @property
    def verifies(self) -> bool:
        return self.refresh_ratio > 0

    def refresh(self, block: Block, view: Int[Array, ""]) -> Refresh:
        context_due = block.step % self.prompt_interval == 0
        response_due = (block.step % self.response_interval == 0) | self.windowed & block.untouched
        if not self.verifies:
            return Refresh(context_due, 0, jnp.where(response_due, view, 0))
        # ⌊view · ρ⌋ comes from a table, since float32 can round it to another number.
        picks = (np.arange(len(block.masked) + 1) * self.refresh_ratio).astype(np.int32)
        return Refresh(
            context_due, 0, view, jnp.where(response_due, view, jnp.asarray(picks)[view])
        )


class PrefixCache(CacheRule):
    """Fast-dLLM's prefix cache: after a block's first step, all before the block is cached."""

    def refresh(self, block: Block, view: Int[Array, ""]) -> Refresh:
        return Refresh(block.untouched, jnp.where(block.untouched, 0, block.lo), view)


class DualCache(CacheRule):
    """Fast-dLLM's dual cache: after a block's first step, only the block is recomputed."""

    def refresh(self, block: Block, view: Int[Array, ""]) -> Refresh:
        first = block.untouched
        return Refresh(first, jnp.where(first, 0, block.lo), jnp.where(first, view, block.hi))


class RollingCache(CacheRule):
    """The dual cache, but a later block's first step goes back only to the block before it.

    So the prompt is computed once, and with a suffix window no later pass grows with the canvas.
    """

    def refresh(self, block: Block, view: Int[Array, ""]) -> Refresh:
        first = block.untouched
        return Refresh(False, block.lo - block.length * first, jnp.where(first, view, block.hi))
