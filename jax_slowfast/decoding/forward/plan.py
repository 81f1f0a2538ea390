"""What a step's forward pass must compute for each sequence."""

from __future__ import annotations

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jax_slowfast.decoding.canvas import Canvas


class Plan(NamedTuple):
    """The tokens that go in: some of the context, and the response positions [lo, hi)."""

    canvas: Canvas
    view: Int[Array, "*N"]
    """How many response positions the pass attends to."""
    context: Int[Array, "*N"]
    """How many of the context's last tokens. For a bidirectional model, all or none."""
    lo: Int[Array, "*N"]
    hi: Int[Array, "*N"]
    picks: Int[Array, "*N"]
    """How many of [lo, hi) each layer recomputes: all, unless V-verify picks among them."""
    wanted: Bool[Array, "*N G"]
    """The positions that the head may predict from this pass, in this step or a later one."""
    shift: Int[Array, "*N"]
    """1 where each position is predicted by the output before it, and otherwise 0."""
    two_way_from: Int[Array, "*N"] | None = None
    """For a causal model, the offset from which tokens see all that is in view."""
    signal: Float[Array, "*N C D"] | None = None
    """For self-conditioning: a vector for each token from `two_way_from` on."""

    @property
    def tokens(self) -> Int[Array, "*N"]:
        return self.context + self.hi - self.lo

    @property
    def final_keys(self) -> Int[Array, "*N"]:
        """For a causal model, how many of its keys no later pass will compute again."""
        assert self.two_way_from is not None
        return self.canvas.context_length + self.two_way_from

    @property
    def recomputed(self) -> Int[Array, "*N"]:
        return self.context + self.picks
