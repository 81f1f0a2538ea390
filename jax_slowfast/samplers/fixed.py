"""LLaDA's and Dream's own samplers, which commit a set number of tokens in each step."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jax_slowfast.config.registry import Context, register, setting
from jax_slowfast.config.values import COUNT, one_of
from jax_slowfast.pytrees import static
from jax_slowfast.samplers.base import Block, Distribution, Sampler, SamplerSettings, surest

STEPS = "steps over all blocks (default: one a position)"


@register("fixed")
@dataclass(frozen=True)
class FixedSettings(SamplerSettings):
    steps: int = setting(None, COUNT, STEPS)
    schedule: str = setting("even", one_of("even", "dream"), "how the steps share the tokens")

    def with_defaults(self, context: Context) -> Self:
        return replace(self, steps=self.steps or context.gen_length)

    def build(self, context: Context) -> Fixed:
        length, steps = context.gen_length, self.steps
        if context.block_causal:
            length, steps = context.block_length, max(1, steps * context.block_length // length)
        counts = step_counts(length, context.block_length, steps, self.schedule)
        counts = np.pad(counts, (0, context.canvas_length - len(counts)))
        return Fixed(counts, context.confidence == "entropy", context.block_causal)


class Fixed(Sampler):
    """Commits the `counts[n]` best positions of the block in step n."""

    counts: Int[Array | np.ndarray, " G"]
    by_entropy: bool = static(default=False)
    per_block: bool = static(default=False)
    """Whether n counts from the block's first step, since the prompt may fill a part of one."""

    def score(self, distribution: Distribution, key: PRNGKeyArray) -> Float[Array, ""]:
        # The confidence, exp(−entropy), would round small entropies into ties.
        return -distribution.entropy if self.by_entropy else distribution.confidence

    def select(
        self, memory: tuple[()], block: Block, scores: Float[Array, " G"]
    ) -> tuple[Bool[Array, " G"], tuple[()]]:
        count = jnp.asarray(self.counts)[block.taken if self.per_block else block.step]
        return block.apply(surest, scores, count), memory


def step_counts(
    gen_length: int, block_length: int, steps: int, schedule: str
) -> Int[np.ndarray, " G"]:
    """How many tokens each step commits, leaving out the steps that would commit none.

    The table is made on the host because the original counts are those of float64 arithmetic. It
    always has G entries, so that another number of steps does not recompile.
    """
    share = {"even": _even_counts, "dream": _dream_counts}[schedule]
    counts: list[int] = []
    for lo in range(0, gen_length, block_length):
        size = min(block_length, gen_length - lo)
        counts += filter(None, share(size, max(1, steps * size // gen_length)))
    return np.pad(np.array(counts, np.int32), (0, gen_length - len(counts)))


def _even_counts(size: int, steps: int) -> list[int]:
    return [size // steps + (step < size % steps) for step in range(steps)]


def _dream_counts(size: int, steps: int) -> list[int]:
    times = np.linspace(1, 0.001, steps + 1)
    counts, masked = [], size
    for step in range(steps - 1):
        counts.append(int(masked * (1 - times[step + 1] / times[step])))
        masked -= counts[-1]
    return [*counts, masked]
