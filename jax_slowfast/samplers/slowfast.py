"""SlowFast Sampling (Wei et al., arXiv 2506.10848).

Masked diffusion models grow confident in runs of neighbouring positions. SlowFast finds such a run
with a few careful steps, fills it in parallel, and repeats that cycle until the block is full.

A slow step commits the k_slow most confident tokens, and measures the horizon: the farthest
position whose confidence reaches τ_min. Once the last W_hist horizons have a variance below
σ²_stable, or after K_max steps, they fix the end of the span. A fast step then commits every
position of the span whose confidence reaches τ_high, or else the best k_fast. After the first fast
step the model no longer sees past the span, so those passes are shorter.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jax_slowfast.config.registry import Context, register, setting
from jax_slowfast.config.values import COUNT, FRACTION, NON_NEGATIVE, Values, one_of
from jax_slowfast.pytrees import static
from jax_slowfast.samplers.base import Block, Phase, Sampler, SamplerSettings, Targets, confident

DEFAULTS_BY_RULES: dict[str, dict[str, float | str]] = {
    "paper": {
        "min_confidence": 0.1,
        "high_confidence": 0.85,
        "slow_steps": 8,
        "slow_threshold": "none",
    },
    "llada": {
        "min_confidence": 0.3,
        "high_confidence": 0.9,
        "slow_steps": 6,
        "slow_threshold": 0.9,
    },
    "dream": {
        "min_confidence": 0.1,
        "high_confidence": 0.9,
        "slow_steps": 6,
        "slow_threshold": 0.8,
    },
}
"""The paper's, and those of its authors' LLaDA and Dream code. `build` has more differences."""


@register("slowfast")
@dataclass(frozen=True)
class SlowFastSettings(SamplerSettings):
    rules: str = setting(
        None, one_of(*DEFAULTS_BY_RULES), "whose version of SlowFast (default: the model's family)"
    )
    min_confidence: float = setting(
        None, FRACTION, "confidence that extends the horizon (default: by the rules)"
    )
    high_confidence: float = setting(
        None, FRACTION, "confidence that a fast step commits (default: by the rules)"
    )
    slow_steps: int = setting(None, COUNT, "most steps in a slow phase (default: by the rules)")
    slow_threshold: float | str = setting(
        None,
        Values(float, 0, 1, ("none",)),
        "confidence that a slow step commits, or none (default: by the rules)",
    )
    slow_tokens: int = setting(1, COUNT, "fewest tokens in a slow step")
    fast_tokens: int = setting(1, COUNT, "fewest tokens in a fast step")
    window: int = setting(2, Values(int, 1, 1024), "how many horizons must agree")
    max_variance: float = setting(1.0, NON_NEGATIVE, "variance below which horizons agree")

    def with_defaults(self, context: Context) -> Self:
        rules = self.rules or context.family_rules
        given = {name: value for name, value in vars(self).items() if value is not None}
        return replace(self, **{"rules": rules, **DEFAULTS_BY_RULES[rules], **given})

    def build(self, context: Context) -> SlowFast:
        return SlowFast(
            min_confidence=self.min_confidence,
            high_confidence=self.high_confidence,
            slow_steps=self.slow_steps,
            slow_threshold=math.inf
            if self.slow_threshold == "none"
            else float(self.slow_threshold),
            slow_tokens=self.slow_tokens,
            fast_tokens=self.fast_tokens,
            max_variance=self.max_variance,
            window=self.window,
            leaves_when_stable=self.rules == "paper",
            ends_at_last_horizon=self.rules != "paper",
            rounds_to_nearest=self.rules == "dream",
        )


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
    """The state machine of one sequence. Its memory is the current `Cycle`."""

    scores_at_random: ClassVar[bool] = False

    min_confidence: float  # τ_min
    high_confidence: float  # τ_high
    slow_steps: int  # K_max
    slow_threshold: float  # infinite in the paper, whose slow steps commit k_slow tokens
    slow_tokens: int  # k_slow
    fast_tokens: int  # k_fast
    max_variance: float  # σ²_stable
    window: int = static()  # W_hist
    leaves_when_stable: bool  # if False, always takes K_max slow steps
    ends_at_last_horizon: bool  # if False, ends at the mean horizon
    rounds_to_nearest: bool  # if False, rounds the mean down

    def begin(self, block: Block) -> Cycle:
        return self._cycle_from(block.lo)

    def targets(self, memory: Cycle, block: Block) -> Targets:
        length = len(block.masked)
        view = jnp.where(memory.fast & (memory.phase_step > 0), memory.end, length)
        end = jnp.where(memory.fast, memory.end, block.hi)
        return Targets(view, block.masked & (jnp.arange(length) < end))

    def select(
        self, memory: Cycle, block: Block, scores: Float[Array, " G"]
    ) -> tuple[Bool[Array, " G"], Cycle]:
        threshold = jnp.where(memory.fast, self.high_confidence, self.slow_threshold)
        at_least = jnp.where(memory.fast, self.fast_tokens, self.slow_tokens)
        commit = block.apply(confident, scores, threshold, at_least)

        cycle = memory._replace(phase_step=memory.phase_step + 1)
        cycle = _either(cycle.fast | cycle.stable, cycle, self._explore(cycle, scores))
        explored = (cycle.phase_step >= self.slow_steps) | (cycle.stable & self.leaves_when_stable)
        fast_phase = cycle._replace(fast=jnp.bool(True), phase_step=jnp.int32(0))
        cycle = _either(~cycle.fast & explored, fast_phase, cycle)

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
        """Adds this step's horizon to the window, and sets the span's end from the window."""
        horizon = self._horizon(cycle, confidence)
        horizons = jnp.roll(cycle.horizons, 1).at[0].set(horizon.astype(jnp.int32))

        # Whole numbers throughout, so that no backend's division can move a tie.
        n = jnp.minimum(cycle.phase_step, self.window)
        count, offsets = n.astype(jnp.float32), (horizons - horizon).astype(jnp.float32)
        spread = count * jnp.square(offsets).sum() - jnp.square(offsets.sum())  # n² × the variance
        stable = (n == self.window) & (spread < self.max_variance * count * count)
        mean, rest = jnp.divmod(horizons.sum(), n)
        rounds_up = self.rounds_to_nearest & (2 * rest + mean % 2 > n)  # halves go to even
        mean = jnp.where(rounds_up, mean + 1, mean)

        end = jnp.where(stable & self.ends_at_last_horizon, horizon, mean)
        return cycle._replace(end=end, horizons=horizons, stable=stable)

    def _cycle_from(self, start: Int[Array, ""]) -> Cycle:
        no = jnp.bool(False)
        return Cycle(start, start, jnp.zeros(self.window, jnp.int32), no, no, jnp.int32(0))


def _either(condition: Bool[Array, ""], chosen: Cycle, otherwise: Cycle) -> Cycle:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
