"""What the loop carries from step to step."""

from __future__ import annotations

from enum import IntEnum
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int, UInt32

    from jax_slowfast.decoding.canvas import Canvas
    from jax_slowfast.samplers.base import Phase


class Status(IntEnum):
    IDLE = 0
    RUNNING = 1
    DONE = 2
    NON_FINITE = 3


class State(struct.PyTreeNode):
    """A batch of rows, each at its own step and in its own phase."""

    canvas: Canvas
    status: Int[Array, " B"]
    steps: Int[Array, " B"]
    unmask_step: Int[Array, "B G"]
    """The step that committed each position, or -1 while it is masked."""
    confidence: Float[Array, "B G"]
    views: Int[Array, "B G"]
    """Each step's view."""
    fresh_rows: Int[Array, "B G"]
    """How many rows each step put through a layer."""
    drafted: Bool[Array, "B G"]
    """The steps that took no pass, since an earlier one had tried their canvas as a draft."""
    memory: Any
    """The sampler's own."""
    keys: UInt32[Array, "B 2"]
    """Each row's Threefry key, from which all its draws come."""
    latest: Guess | None = None
    """What drafts are made from, if the recipe speculates."""
    record: tuple[Guess, Phase] | None = None
    """Of the latest pass's steps, if the recipe records. Step n is at n % `recipe.canvases`."""

    @property
    def response(self) -> Int[Array, "B G"]:
        """The tokens so far, with the mask at the positions that no step has committed."""
        return self.canvas.response

    @property
    def running(self) -> Bool[Array, " B"]:
        return self.status == Status.RUNNING.value


class Guess(NamedTuple):
    """A step's predictions. Positions that were not candidates score -inf."""

    tokens: Int[Array, "*B G"]
    confidence: Float[Array, "*B G"]
    scores: Float[Array, "*B G"]

    @classmethod
    def blank(cls, shape: tuple[int, ...]) -> Guess:
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(zeros.astype(jnp.int32), zeros, zeros - jnp.inf)

    def at(self, candidates: Bool[Array, "*B G"]) -> Guess:
        return jax.tree.map(partial(jnp.where, candidates), self, Guess.blank(candidates.shape))


def choose_rows(rows: Bool[Array, " B"], chosen: State, otherwise: State) -> State:
    return jax.tree.map(partial(jax.vmap(jnp.where), rows), chosen, otherwise)
