"""Samplers that change their minds: they mask a committed token again, or overwrite it.

Only the block that is being filled can be revised. Its tokens become final together, in the step
that leaves it full and does not ask to stay. `decoding/policies.py` bounds the steps.
"""

from __future__ import annotations

from typing import Any, ClassVar

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from jax_slowfast.pytrees import static
from jax_slowfast.samplers.base import Block, Sampler, Targets


class RevisingSampler(Sampler):
    """Its `select` may commit nothing, and its `revise` may take tokens back."""

    revises: ClassVar[bool] = True
    predicts_written: ClassVar[bool] = False
    """Whether the block's committed tokens are candidates too. `select` then overwrites them."""
    keeps_first_commit: ClassVar[bool] = False
    """Whether a position that is overwritten keeps its first `unmask_step` and `confidence`."""

    extra_steps: int = static(default=256, kw_only=True)
    """How many more steps than positions a response may take."""

    def targets(self, memory: Any, block: Block) -> Targets:
        candidates = block.masked | (block.written & self.predicts_written)
        return Targets(jnp.int32(len(block.masked)), candidates)

    def revise(
        self, memory: Any, block: Block, scores: Float[Array, " G"], commit: Bool[Array, " G"]
    ) -> tuple[Bool[Array, " G"], ArrayLike]:
        """The written positions to mask again, and whether to stay in the block though it is full.

        `commit` and `memory` are as `select` just gave them, and `block` is as the step found it.
        """
        return jnp.zeros_like(commit), False


def room_for(steps: int) -> int:
    """An `extra_steps` that holds this many. Few sizes mean few programs."""
    return max(1024, 1 << (steps - 1).bit_length())
