"""ReMDM (Wang et al., arXiv 2503.00307), which masks committed tokens again at random.

A block takes T steps, over which the share α of its tokens that stand rises from 0 to 1. A step
from α_t to α_s masks each committed token with chance σ, and makes up for that by committing each
mask with chance (α_s − (1 − σ) α_t) / (1 − α_t). For that to be at most 1, σ is at most
σ_max = (1 − α_s) / α_t. A token that is masked again is predicted anew, with more text in view.

The number of commits is drawn, and the scores say which they are. With the default measure of
confidence, which is random, that is the paper's distribution.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jax_slowfast.config.registry import Context, register, setting
from jax_slowfast.config.values import COUNT, FRACTION, one_of
from jax_slowfast.errors import InputError
from jax_slowfast.pytrees import static
from jax_slowfast.samplers.base import Block, SamplerSettings, surest
from jax_slowfast.samplers.fixed import STEPS
from jax_slowfast.samplers.revising import RevisingSampler, room_for

LOOP_STARTS, LOOP_ENDS, LOOP_SHARE = 45, 95, 0.9
"""In percent of the steps, which is t_on = 0.55 and t_off = 0.05; and α(t_on)."""


@register("remdm")
@dataclass(frozen=True)
class ReMDMSettings(SamplerSettings):
    default_confidence: ClassVar[str] = "random"
    revises: ClassVar[bool] = True

    steps: int = setting(None, COUNT, STEPS)
    remask_schedule: str = setting(
        "loop", one_of("loop", "cap", "rescale", "conf"), "when tokens are masked again"
    )
    remask_rate: float | None = setting(  # η
        None, FRACTION, "how often a token is masked again (default: 0.02)"
    )

    def with_defaults(self, context: Context) -> Self:
        if self.remask_schedule == "conf" and self.remask_rate is not None:
            raise InputError("remask_rate would have no effect: remask_schedule conf has none")
        unset = self.remask_rate is None and self.remask_schedule != "conf"
        rate = 0.02 if unset else self.remask_rate
        return replace(self, steps=self.steps or context.gen_length, remask_rate=rate)

    def build(self, context: Context) -> ReMDM:
        rest = context.gen_length % context.block_length
        sizes = context.block_length, context.block_length if context.block_causal else rest
        steps = np.array([max(1, self.steps * n // context.gen_length) for n in sizes], np.int32)
        # With so many, the loop's bound never cuts the schedule short.
        ends = 2 * int(steps[0]) * context.block_causal
        extra_steps = room_for(max(self.steps + ends, context.canvas_length))
        rate, size = self.remask_rate or 0.0, context.block_length
        return ReMDM(steps, size, rate, self.remask_schedule, extra_steps=extra_steps)


class Chances(NamedTuple):
    commit: Float[Array, ""]
    remask: Float[Array, "*G"]


class ReMDM(RevisingSampler):
    default_confidence: ClassVar[str] = "random"

    steps: Int[Array | np.ndarray, " 2"]  # T, for a full block and for a shorter one
    block_length: int
    rate: float  # η
    schedule: str = static()

    def select(
        self, memory: tuple[()], block: Block, scores: Float[Array, " G"]
    ) -> tuple[Bool[Array, " G"], tuple[()]]:
        count = (block.masked & (uniform(block) < self._chances(block).commit)).sum()
        return block.apply(surest, scores, count), memory

    def revise(
        self, memory: tuple[()], block: Block, scores: Float[Array, " G"], commit: Bool[Array, " G"]
    ) -> tuple[Bool[Array, " G"], Bool[Array, ""]]:
        remask = block.written & (uniform(block) < self._chances(block).remask)
        return remask, block.taken + 1 < self._steps(block)

    def _steps(self, block: Block) -> Int[Array, ""]:
        return jnp.where(block.hi - block.lo == self.block_length, self.steps[0], self.steps[1])

    def _chances(self, block: Block) -> Chances:
        steps = self._steps(block)
        taken = jnp.minimum(block.taken, steps - 1)
        now, then = self._share(jnp.float32([taken, taken + 1]) / jnp.float32(steps))  # α_t and α_s
        is_last = taken == steps - 1
        most = jnp.where(is_last, 0, jnp.minimum(1, (1 - then) / jnp.maximum(now, 1e-9)))  # σ_max
        sigma: Float[Array, ""] | float
        if self.schedule == "conf":
            # As in the authors' code, the masks' own chance does not make up for these.
            sigma, remask = 0.0, most * jax.nn.softmax(-block.confidence, where=block.written)
        else:
            remask = (
                self.rate * most if self.schedule == "rescale" else jnp.minimum(self.rate, most)
            )
            if self.schedule == "loop":
                loops = (100 * taken >= LOOP_STARTS * steps) & (100 * taken < LOOP_ENDS * steps)
                remask = jnp.where(loops, remask, 0)
            sigma = remask
        return Chances(jnp.where(is_last, 1, (then - (1 - sigma) * now) / (1 - now)), remask)

    def _share(self, progress: Float[Array, " n"]) -> Float[Array, " n"]:
        """α, which the loop schedule holds still while it revises."""
        if self.schedule != "loop":
            return progress
        knots = [0, LOOP_STARTS / 100, LOOP_ENDS / 100, 1], [0, LOOP_SHARE, LOOP_SHARE, 1]
        return jnp.interp(progress, *map(jnp.array, knots))


def uniform(block: Block) -> Float[Array, " G"]:
    """A draw for each position, which is the same however long the batch's canvas is."""
    keys = jax.vmap(jax.random.fold_in, (None, 0))(block.key, jnp.arange(len(block.masked)))
    return jax.vmap(jax.random.uniform)(keys)
