"""What a cache rule is: a choice, at each step, of the positions to recompute.

Attention is bidirectional, so committing one token changes the keys and values of every position.
Reusing cached ones is therefore an approximation, and the rules differ in which they reuse.
A rule never touches the KV cache: `decoding/` computes what it asks for, and reads the rest there.
Like a sampler, it is written for one sequence, and positions count from the response's start.
"""

from __future__ import annotations

from typing import ClassVar, NamedTuple

from jax.typing import ArrayLike
from jaxtyping import Array, Int

from jax_slowfast.config.registry import CACHES, Configurable
from jax_slowfast.pytrees import PyTree
from jax_slowfast.samplers.base import Block

EXACT = "exact"
"""The cache of every block-causal or autoregressive model, and of no other."""


class Recompute(NamedTuple):
    """What a step recomputes: the context or not, and the response positions [lo, hi).

    The loop clips the range to the view, and adds what has never been computed, so step 0 is always
    a full prefill. A position outside the range keeps its cached keys and values, even if it has
    been committed since. If it is masked, it is still predicted, from its cached last hidden state.
    """

    context: ArrayLike
    """Whether to recompute the prompt and the suffix."""
    lo: ArrayLike
    hi: ArrayLike
    picks: ArrayLike | None = None
    """Under V-verify, how many of [lo, hi) each layer recomputes."""


class CacheRule(PyTree, Configurable):
    """A rule need only define `recompute`. The class variables' defaults are safe for any rule."""

    _registry = CACHES
    uses_kv_cache: ClassVar[bool] = True
    recomputes_block: ClassVar[bool] = False
    """Whether every step recomputes its whole block. If so, the last layer skips the rest."""
    allows_drafts: ClassVar[bool] = False
    """Whether speculation is safe: after a block's first step, no step reads the last one's
    keys and values."""

    @property
    def verifies(self) -> bool:
        """Whether `recompute` gives `picks`."""
        return False

    def recompute(self, block: Block, view: Int[Array, ""]) -> Recompute:
        """`view` is how many response positions this step attends to."""
        raise NotImplementedError
