"""SlowFast Sampling (Wei et al., arXiv 2506.10848)."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jax_slowfast.samplers.base import Block, Focus, Phase, Sampler, confident

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int


class Cycle(NamedTuple):
    """A slow phase that finds the span [start, end), and the fast phase that fills it."""

    start: Int[Array, ""]
    end: Int[Array, ""]
    horizons: Int[Array, " window"]
    """The latest horizons, newest first."""
    stable: Bool[Array, ""]
    fast: Bool[Array, ""]
    phase_step: Int[Array, ""]


class SlowFast(Sampler):
    """Explores until the confident region stops moving, then fills that span in parallel.

    The last three fields are where the paper and its authors' code differ.
    """

    scores_at_random: ClassVar[bool] = False

    min_confidence: float  # τ_min
    high_confidence: float  # τ_high
    slow_steps: int  # K_max
    slow_threshold: float  # infinite in the paper, whose slow steps commit k_slow tokens
    slow_tokens: int  # k_slow
    fast_tokens: int  # k_fast
    max_variance: float  # σ²_stable
    window: int = struct.field(pytree_node=False)  # W_hist
    leaves_when_stable: bool
    ends_at_last_horizon: bool
    rounds_to_nearest: bool

    def begin(self, block: Block) -> Cycle:
        return self._cycle_from(block.lo)

    def focus(self, memory: Cycle, block: Block) -> Focus:
        length = len(block.masked)
        view = jnp.where(memory.fast & (memory.phase_step > 0), memory.end, length)
        reach = jnp.where(memory.fast, memory.end, block.hi)
        return Focus(view, block.masked & (jnp.arange(length) < reach))

    def select(
        self, memory: Cycle, block: Block, scores: Float[Array, " G"]
    ) -> tuple[Bool[Array, " G"], Cycle]:
        threshold = jnp.where(memory.fast, self.high_confidence, self.slow_threshold)
        at_least = jnp.where(memory.fast, self.fast_tokens, self.slow_tokens)
        commit = block.apply(confident, scores, threshold, at_least)

        cycle = memory._replace(phase_step=memory.phase_step + 1)
        cycle = _either(cycle.fast | cycle.stable, cycle, self._explore(cycle, scores))
        explored = (cycle.phase_step >= self.slow_steps) | (cycle.stable & self.leaves_when_stable)
        speeding_up = cycle._replace(fast=jnp.bool(True), phase_step=jnp.int32(0))
        cycle = _either(~cycle.fast & explored, speeding_up, cycle)

        unfilled = block.masked & ~commit & (jnp.arange(len(scores)) < cycle.end)
        return commit, _either(cycle.fast & ~unfilled.any(), self._cycle_from(cycle.end), cycle)

    def phase(self, memory: Cycle, block: Block, scores: Float[Array, " G"]) -> Phase:
        end = jnp.where(memory.fast, memory.end, block.hi)
        horizon = jnp.where(memory.fast | memory.stable, 0, self._horizon(memory, scores))
        return Phase(memory.fast, memory.start, end, horizon)

    def _horizon(self, cycle: Cycle, confidence: Float[Array, " G"]) -> Int[Array, ""]:
        ends = jnp.arange(len(confidence)) + 1
        return ends.max(where=confidence >= self.min_confidence, initial=cycle.start + 1)

    def _explore(self, cycle: Cycle, confidence: Float[Array, " G"]) -> Cycle:
        """Notes how far the model is fairly sure, and ends the span where that has settled."""
        horizon = self._horizon(cycle, confidence)
        horizons = jnp.roll(cycle.horizons, 1).at[0].set(horizon)

        # Whole numbers throughout, so that no backend's division can move a tie.
        n = jnp.minimum(cycle.phase_step, self.window)
        offsets = (horizons - horizon).astype(jnp.float32)
        spread = n * jnp.square(offsets).sum() - jnp.square(offsets.sum())  # n² times the variance
        stable = (n == self.window) & (spread < self.max_variance * n * n)
        mean, rest = jnp.divmod(horizons.sum(), n)
        mean += self.rounds_to_nearest & (2 * rest + mean % 2 > n)  # halves go to even

        end = jnp.where(stable & self.ends_at_last_horizon, horizon, mean)
        return cycle._replace(end=end, horizons=horizons, stable=stable)

    def _cycle_from(self, start: Int[Array, ""]) -> Cycle:
        no = jnp.bool(False)
        return Cycle(start, start, jnp.zeros(self.window, jnp.int32), no, no, jnp.int32(0))


def _either(condition: Bool[Array, ""], chosen: Cycle, otherwise: Cycle) -> Cycle:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
