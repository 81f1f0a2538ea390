"""Fast-dLLM's parallel decoding (Wu et al., arXiv 2505.22618)."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from jax_slowfast.config.registry import register, setting
from jax_slowfast.config.values import FRACTION
from jax_slowfast.samplers.base import Block, Sampler, confident

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float


@register("threshold")
class Threshold(Sampler):
    """Commits every masked position of the block whose confidence reaches the threshold."""

    scores_at_random: ClassVar[bool] = False

    threshold: float = setting(0.9, FRACTION, "confidence that a step commits")

    def select(
        self, memory: tuple[()], block: Block, scores: Float[Array, " G"]
    ) -> tuple[Bool[Array, " G"], tuple[()]]:
        return block.apply(confident, scores, self.threshold), memory
