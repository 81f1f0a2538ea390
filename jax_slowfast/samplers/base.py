"""What a sampler is: a rule for which predicted tokens to commit.

In each step the loop asks `targets` which positions to predict, gets a `score` for each, and
commits those that `select` picks. A sampler is written for one sequence, and the loop maps it over
the batch. Positions count from the response's start.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from jax_slowfast.config.registry import SAMPLERS, Configurable
from jax_slowfast.pytrees import PyTree, static

UNSET: Any = None
"""The default of fields that the loop always sets before a sampler sees them."""


class Distribution(NamedTuple):
    """The model's prediction for one position."""

    token: Int[Array, ""]
    confidence: Float[Array, ""]
    """The token's probability, or NaN where the logits were not finite. A sampler's `score` gets
    the measure that the `confidence` setting names."""
    probabilities: Float[Array, " V"]
    allowed: Bool[Array, " V"]
    """All but the mask token, which keeps its probability and is never predicted."""
    position: Int[Array, ""] = UNSET
    current: Int[Array, ""] = UNSET
    """The token that stands there now: the mask, unless a revising sampler asked about another."""
    logits: Float[Array, " V"] = UNSET
    """After guidance and steering, and before temperature, top-k and top-p."""
    history: Any = None
    """For `score`: what `observe` has just given for this position."""

    @property
    def entropy(self) -> Float[Array, ""]:
        return -(self.probabilities * jnp.log(self.probabilities + 1e-10)).sum()


class Block(PyTree):
    """The block [lo, hi) that a sequence is filling: the first that is not finished."""

    lo: Int[Array, ""]
    hi: Int[Array, ""]
    masked: Bool[Array, " G"]
    """The masked positions of this block alone."""
    step: Int[Array, ""]
    """The steps taken so far, over all blocks."""
    length: int = static()
    """Of a full block. The last may be shorter."""
    taken: Int[Array, ""] = UNSET
    """The steps taken in this block."""
    previous: Int[Array, ""] = UNSET
    """Where the last block that had anything to fill starts."""
    written: Bool[Array, " G"] = UNSET
    """The positions of this block that hold a committed token."""
    tokens: Int[Array, " G"] = UNSET
    confidence: Float[Array, " G"] = UNSET
    """Each token's probability when it was committed."""
    seed: UInt32[Array, " 2"] = UNSET
    gen_length: Int[Array, ""] = UNSET
    """Of this sequence's response. The arrays may be longer, to hold another's."""
    predicted: Int[Array, " G"] = UNSET
    """For `select` and `revise`: this step's token for each candidate, and -1 elsewhere."""
    history: Any = None
    """For `select` and `revise`: each position's history after this step, along a first axis."""
    feedback: Any = None
    """What the decoder asked the head for, at each of the block's `length` positions."""

    @property
    def untouched(self) -> Bool[Array, ""]:
        """Whether this is the block's first step."""
        return self.taken == 0

    @property
    def key(self) -> PRNGKeyArray:
        """For the sampler's own draws in this step."""
        return key_at(self.seed, self.step, 2**31 - 1)  # No position lies so far.

    @property
    def phase(self) -> Phase:
        """Of a step that works on the whole block."""
        return Phase(jnp.bool(False), self.lo, self.hi, jnp.int32(0))

    def apply(
        self, rule: Callable[..., Bool[Array, " L"]], scores: Float[Array, " G"], *arguments: Any
    ) -> Bool[Array, " G"]:
        """Applies `rule` to this block's scores alone, since ranking n of them costs n²."""
        inside = jax.lax.dynamic_slice_in_dim(scores, self.lo, min(self.length, len(scores)))
        none = jnp.zeros(len(scores), bool)
        return jax.lax.dynamic_update_slice_in_dim(none, rule(inside, *arguments), self.lo, 0)


class Targets(NamedTuple):
    """The positions that a step predicts, and how much of the response it sees."""

    view: Int[Array, ""]
    """How many response positions, from the start, the forward pass attends to."""
    candidates: Bool[Array, " G"]
    """The masked positions to predict, at least one, all of them in view."""


class Phase(NamedTuple):
    """The phase that a step was in and the span that it worked on, for streaming and traces."""

    fast: Bool[Array, "*B"]
    start: Int[Array, "*B"]
    end: Int[Array, "*B"]
    horizon: Int[Array, "*B"]
    """SlowFast's horizon, or 0 if the step measured none."""


class SamplerSettings(Configurable):
    """What is registered as a sampler: a `Sampler`, or a dataclass whose `build` gives one."""

    _registry = SAMPLERS
    default_confidence: ClassVar[str] = "probability"
    """What the sampler goes by, unless the `confidence` setting says otherwise."""
    revises: ClassVar[bool] = False


class Sampler(PyTree, SamplerSettings):
    """A rule for committing tokens. Its fields are traced, so changing one does not recompile.

    A sampler need only define `select`. One that remembers things between steps returns them as
    its `memory`, a pytree of fixed shapes that `begin` makes anew for each block. To remember whole
    distributions, it keeps a history for each position: see `initial_history` and `observe`.
    """

    scores_at_random: ClassVar[bool] = True
    """Whether `score` may use its key. If not, speculation may reuse a score at another step."""
    looks_ahead: ClassVar[bool] = False
    """Whether `observe` also sees the next block's masks, where they are in view."""

    @property
    def keeps_history(self) -> bool:
        return type(self).initial_history is not Sampler.initial_history

    def initial_history(self, vocab_size: int) -> Any:
        """One position's history before it is first observed: any arrays of fixed shapes."""
        return None

    def observe(self, history: Any, distribution: Distribution) -> Any:
        """One position's next history. It is called in each step that predicts the position."""
        return history

    def begin(self, block: Block) -> Any:
        """The memory at a block's first step."""
        return ()

    def targets(self, memory: Any, block: Block) -> Targets:
        """By default, the block's masked positions, with the whole response in view."""
        return Targets(jnp.int32(len(block.masked)), block.masked)

    def score(self, distribution: Distribution, key: PRNGKeyArray) -> Float[Array, ""]:
        """What `select` ranks one candidate by. Higher is better."""
        return distribution.confidence

    def select(
        self, memory: Any, block: Block, scores: Float[Array, " G"]
    ) -> tuple[Bool[Array, " G"], Any]:
        """The positions to commit, and the next memory. Scores are -inf but for the candidates."""
        raise NotImplementedError

    def phase(self, memory: Any, block: Block, scores: Float[Array, " G"]) -> Phase:
        return block.phase


def key_at(seed: UInt32[Array, " 2"], step: ArrayLike, position: ArrayLike) -> PRNGKeyArray:
    """All of a sequence's draws come from here, and so do not depend on its batch."""
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(key, step), position)


def ranks(scores: Float[Array, "*B N"]) -> Int[Array, "*B N"]:
    """How many others come before each score: the higher, and the equal at a lower index.

    It uses no sort, which takes a TPU's compiler seconds for each use.
    """
    this, other = scores[..., :, None], scores[..., None, :]
    earlier = jax.lax.broadcast_to_rank(jnp.tri(scores.shape[-1], k=-1, dtype=bool), this.ndim)
    return jnp.where(earlier, other >= this, other > this).sum(-1)


def surest(scores: Float[Array, " G"], count: ArrayLike) -> Bool[Array, " G"]:
    """The `count` best candidates, or all if there are fewer. Ties go to the lowest position."""
    return (ranks(scores) < count) & (scores > -jnp.inf)


def confident(
    scores: Float[Array, " G"], threshold: ArrayLike, at_least: ArrayLike = 1
) -> Bool[Array, " G"]:
    """The candidates that reach `threshold`, or the `at_least` surest where fewer do."""
    return (scores >= threshold) | surest(scores, at_least)
