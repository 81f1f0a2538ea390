"""The entropy-bounded sampler (Ben-Hamu et al., arXiv 2505.24857)."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from jax_slowfast.config.registry import SAMPLERS, setting
from jax_slowfast.config.values import NON_NEGATIVE
from jax_slowfast.pytrees import jnp
from jax_slowfast.samplers.base import Block, Distribution, Sampler
from jax_slowfast.samplers.ranking import ranks

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, PRNGKeyArray


@SAMPLERS.register("entropy")
class EntropyBounded(Sampler):
    """Commits the positions of least entropy, while all but the last add up to `bound` or less."""

    scores_at_random: ClassVar[bool] = False

    bound: float = setting(  # γ, in nats
        0.1,
        NON_NEGATIVE,
        "entropy that a step's commits may add up to, without the largest",
        name="entropy_bound",
    )

    def score(self, distribution: Distribution, key: PRNGKeyArray) -> Float[Array, ""]:
        return -distribution.entropy

    def select(
        self, memory: tuple[()], block: Block, scores: Float[Array, " G"]
    ) -> tuple[Bool[Array, " G"], tuple[()]]:
        return block.apply(self._within_bound, scores), memory

    def _within_bound(self, scores: Float[Array, " L"]) -> Bool[Array, " L"]:
        rank = ranks(scores)
        spent = jnp.where(rank[None, :] < rank[:, None], -scores[None, :], 0).sum(1)
        return spent <= self.bound
