"""LocalLeap (arXiv 2510.07081): a threshold, with a lower bar next to a position that is sure."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jax_slowfast import Block, InputError, Sampler, Values, confident, register, setting


@register("local-leap")
class LocalLeap(Sampler):
    """Commits the anchors, which reach `threshold`, and those near one that reach the lower bar."""

    scores_at_random = False

    threshold: float = setting(
        0.9, Values(float, 0, 1), "confidence that makes an anchor", search=(0.85, 0.9, 0.95, 0.99)
    )
    relaxed_threshold: float = setting(
        0.75,
        Values(float, 0, 1),
        "confidence that is enough near an anchor",
        search=(0.6, 0.75, 0.85),
    )
    radius: int = setting(4, Values(int, 0, 2**20), "how near that is", search=(1, 2, 4, 8))

    def check_settings(self) -> None:
        if self.relaxed_threshold > self.threshold:
            raise InputError(
                f"relaxed_threshold {self.relaxed_threshold} is above threshold {self.threshold}"
            )

    def select(
        self, memory: tuple[()], block: Block, scores: Float[Array, " G"]
    ) -> tuple[Bool[Array, " G"], tuple[()]]:
        return block.apply(self._leap, scores), memory

    def _leap(self, scores: Float[Array, " L"]) -> Bool[Array, " L"]:
        positions = jnp.arange(len(scores))
        is_near = abs(positions[:, None] - positions[None, :]) <= self.radius
        is_anchored = (is_near & (scores >= self.threshold)[None, :]).any(1)
        return confident(scores, self.threshold) | (
            is_anchored & (scores >= self.relaxed_threshold)
        )
