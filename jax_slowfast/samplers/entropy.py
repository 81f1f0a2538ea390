"""The entropy-bounded sampler (Ben-Hamu et al., arXiv 2505.24857).

The error of committing positions together is at most the sum of their entropies, without the
largest. Under another measure of confidence, −ln(confidence) takes the entropy's place.
"""

from __future__ import annotations

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jax_slowfast.config.registry import Context, register, setting
from jax_slowfast.config.values import NON_NEGATIVE
from jax_slowfast.pytrees import static
from jax_slowfast.samplers.base import Block, Distribution, Sampler, ranks


def bound_setting() -> Any:
    """γ, in nats."""
    help = "entropy that a step's commits may add up to, without the largest"
    return setting(0.1, NON_NEGATIVE, help, name="entropy_bound", search=(0.05, 0.1, 0.2, 0.5, 1.0))


def within_bound(scores: Float[Array, " L"], bound: ArrayLike) -> Bool[Array, " L"]:
    rank = ranks(scores)
    spent = jnp.where(rank[None, :] < rank[:, None], -scores[None, :], 0).sum(1)
    return spent <= bound


@register("entropy")
class EntropyBounded(Sampler):
    """Commits the positions of least entropy, while all but the last add up to `bound` or less."""

    scores_at_random: ClassVar[bool] = False
    default_confidence: ClassVar[str] = "entropy"

    bound: float = bound_setting()
    by_entropy: bool = static(default=True)

    def build(self, context: Context) -> Self:
        return self.replace(by_entropy=context.confidence == "entropy")

    def score(self, distribution: Distribution, key: PRNGKeyArray) -> Float[Array, ""]:
        if self.by_entropy:
            return -distribution.entropy
        return jnp.log(distribution.confidence + 1e-30)  # A score of -inf means no candidate.

    def select(
        self, memory: tuple[()], block: Block, scores: Float[Array, " G"]
    ) -> tuple[Bool[Array, " G"], tuple[()]]:
        return block.apply(within_bound, scores, self.bound), memory
