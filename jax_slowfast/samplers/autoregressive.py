"""Decoding from left to right, for models that are causal by token.

Both samplers take each token that a causal pass predicts, so neither has anything to select.
`decoding/causal.py` runs their passes.
"""

from __future__ import annotations

from typing import ClassVar

from jaxtyping import Array, Bool, Float

from jax_slowfast.config.registry import register
from jax_slowfast.samplers.base import Block, Sampler


@register("autoregressive")
class Autoregressive(Sampler):
    """One causal pass for each token: the baseline that diffusion is compared with."""

    reads_causally: ClassVar[bool] = True

    def select(
        self, memory: tuple[()], block: Block, scores: Float[Array, " G"]
    ) -> tuple[Bool[Array, " G"], tuple[()]]:
        return block.masked, memory


@register("self-speculative")
class SelfSpeculative(Autoregressive):
    """The same greedy tokens, in rounds of two passes, as Nemotron-Labs-Diffusion does it.

    A two-way pass drafts the next `block_length` - 1 tokens, and a causal pass checks them.
    """
