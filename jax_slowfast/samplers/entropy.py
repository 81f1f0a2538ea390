"""The entropy-bounded sampler (Ben-Hamu et al., arXiv 2505.24857)."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import jax.numpy as jnp

from jax_slowfast.samplers.base import Block, Sampler
from jax_slowfast.samplers.ranking import ranks

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, PRNGKeyArray

    from jax_slowfast.decoding.logits import Distribution


class EntropyBounded(Sampler):
    """Commits the positions of least entropy, while all but the last add up to `bound` or less."""

    scores_at_random: ClassVar[bool] = False

    bound: float  # γ, in nats

    def score(self, distribution: Distribution, key: PRNGKeyArray) -> Float[Array, ""]:
        return -distribution.entropy

    def select(
        self, memory: tuple[()], block: Block, scores: Float[Array, " G"]
    ) -> tuple[Bool[Array, " G"], tuple[()]]:
        return block.apply(self._affordable, scores), memory

    def _affordable(self, scores: Float[Array, " L"]) -> Bool[Array, " L"]:
        rank = ranks(scores)
        spent = jnp.where(rank[None, :] < rank[:, None], -scores[None, :], 0).sum(1)
        return spent <= self.bound
