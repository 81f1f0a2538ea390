"""KLASS (arXiv 2511.05664): commit a position that is confident and has stopped moving.

It has stopped once KL(p ‖ q) has been below `kl_threshold` for `history` steps of its block, where
p is its distribution in a step, and q that in the step before.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jax_slowfast import Block, Distribution, Sampler, Values, register, setting, surest


class Seen(NamedTuple):
    log_probabilities: Float[Array, " V"]
    is_known: Bool[Array, ""]
    divergence: Float[Array, ""]


@register("klass")
class Klass(Sampler):
    """Where no position is ready, it falls back on the surest few, as `fixed` does."""

    looks_ahead = True  # A block's first step compares with the last step of the block before.

    threshold: float = setting(
        0.9, Values(float, 0, 1), "confidence that must be passed", search=(0.6, 0.8, 0.9, 0.98)
    )
    kl_threshold: float = setting(
        0.01, Values(float), "divergence below which a position is still", search=(0.001, 0.01, 0.1)
    )
    history: int = setting(2, Values(int, 1, 2**20), "steps that it must be still", search=(1, 2))
    steps: int | None = setting(None, Values(int, 1, 2**20), "sets the fallback's count")

    def initial_history(self, vocab_size: int) -> Seen:
        return Seen(jnp.zeros(vocab_size, jnp.float32), jnp.bool(False), jnp.float32(jnp.inf))

    def observe(self, history: Seen, distribution: Distribution) -> Seen:
        p = jax.nn.softmax(distribution.logits)
        log_p = jnp.log(p + 1e-12)
        divergence = jnp.maximum((p * (log_p - history.log_probabilities)).sum(), 0)
        return Seen(log_p, jnp.bool(True), jnp.where(history.is_known, divergence, jnp.inf))

    def begin(self, block: Block) -> Int[Array, " G"]:
        """How many steps in a row each position has been still."""
        return jnp.zeros(len(block.masked), jnp.int32)

    def select(
        self, memory: Int[Array, " G"], block: Block, scores: Float[Array, " G"]
    ) -> tuple[Bool[Array, " G"], Int[Array, " G"]]:
        still = jnp.where(block.history.divergence < self.kl_threshold, memory + 1, 0)
        ready = (still >= self.history) & (scores > self.threshold)
        size = block.hi - block.lo
        steps = jnp.minimum(
            block.gen_length if self.steps is None else self.steps, block.gen_length
        )
        share = jnp.maximum(1, steps * size // block.gen_length)
        count = size // share + jnp.where(block.taken < size % share, 1, 0)
        return jnp.where(ready.any(), ready, block.apply(surest, scores, count)), still
