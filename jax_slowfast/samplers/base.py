"""What a sampler is. It is written for one row, and positions count from the response's start."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jax_slowfast.pytrees import Part
from jax_slowfast.samplers.ranking import ranks

if TYPE_CHECKING:
    from collections.abc import Callable

    from jax.typing import ArrayLike
    from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

    from jax_slowfast.decoding.logits import Distribution


class Block(struct.PyTreeNode):
    """Where a row stands before a step: in the block [lo, hi), which is not yet finished."""

    lo: Int[Array, ""]
    hi: Int[Array, ""]
    masked: Bool[Array, " G"]
    """The masked positions of this block alone."""
    step: Int[Array, ""]
    """The steps taken so far, over all blocks."""
    length: int = struct.field(pytree_node=False)
    """Of a full block."""

    @property
    def untouched(self) -> Bool[Array, ""]:
        return self.masked.sum() == self.hi - self.lo

    def apply(
        self, rule: Callable[..., Bool[Array, " L"]], scores: Float[Array, " G"], *arguments: Any
    ) -> Bool[Array, " G"]:
        """A rule's choice among this block's scores alone, as ranking n of them costs n²."""
        own = jax.lax.dynamic_slice_in_dim(scores, self.lo, min(self.length, len(scores)))
        none = jnp.zeros(len(scores), bool)
        return jax.lax.dynamic_update_slice_in_dim(none, rule(own, *arguments), self.lo, 0)


class Focus(NamedTuple):
    """What a step asks of the model."""

    view: Int[Array, ""]
    """How many response positions the pass sees."""
    candidates: Bool[Array, " G"]
    """The masked positions to predict, at least one, all of them in view."""


class Phase(NamedTuple):
    """What a step was after, for pictures of a run."""

    fast: Bool[Array, "*B"]
    start: Int[Array, "*B"]
    end: Int[Array, "*B"]
    horizon: Int[Array, "*B"]
    """One past the farthest position that was fairly sure, or 0 if the step did not look."""


class Sampler(Part):
    """A rule for committing tokens. Its fields are traced, so changing one does not recompile.

    A sampler need only define `select`. One that remembers things between steps returns them as
    its `memory`, a pytree of fixed shapes that `begin` makes anew for each block.
    """

    scores_at_random: ClassVar[bool] = True
    """Whether `score` may use its key. If not, a draft serves whichever step reaches its canvas."""

    def begin(self, block: Block) -> Any:
        return ()

    def focus(self, memory: Any, block: Block) -> Focus:
        return Focus(jnp.int32(len(block.masked)), block.masked)

    def score(self, distribution: Distribution, key: PRNGKeyArray) -> Float[Array, ""]:
        """The figure that `select` gets for one candidate."""
        return distribution.confidence

    def select(
        self, memory: Any, block: Block, scores: Float[Array, " G"]
    ) -> tuple[Bool[Array, " G"], Any]:
        """The positions to commit, and the next memory. Scores are -inf but for the candidates."""
        raise NotImplementedError

    def phase(self, memory: Any, block: Block, scores: Float[Array, " G"]) -> Phase:
        return Phase(jnp.bool(False), block.lo, block.hi, jnp.int32(0))


def surest(scores: Float[Array, " G"], count: ArrayLike) -> Bool[Array, " G"]:
    """The `count` best candidates, or all if there are fewer. Ties go to the lowest position."""
    return (ranks(scores) < count) & (scores > -jnp.inf)


def confident(
    scores: Float[Array, " G"], threshold: ArrayLike, at_least: ArrayLike = 1
) -> Bool[Array, " G"]:
    """The candidates that reach `threshold`, or the `at_least` surest where fewer do."""
    return (scores >= threshold) | surest(scores, at_least)
