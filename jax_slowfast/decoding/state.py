"""What the loop carries from step to step."""

from __future__ import annotations

from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jax_slowfast.decoding.canvas import Canvas
from jax_slowfast.pytrees import PyTree
from jax_slowfast.samplers.base import Phase

Tree = TypeVar("Tree")


class Status(IntEnum):
    IDLE = 0
    RUNNING = 1
    DONE = 2
    NON_FINITE = 3


class State(PyTree):
    """A batch of sequences, each at its own step and in its own phase."""

    canvas: Canvas
    status: Int[Array, " B"]
    steps: Int[Array, " B"]
    unmask_step: Int[Array, "B G"]
    """The step that committed each position, or -1 where it is masked or was given."""
    confidence: Float[Array, "B G"]
    views: Int[Array, "B steps"]
    """How many response positions each step attended to."""
    recomputed: Int[Array, "B steps"]
    """How many positions each step recomputed."""
    padding: Int[Array, " B"]
    """Padding that went through the dense layers. A step's count goes to its first sequence."""
    drafted: Bool[Array, "B steps"]
    """The steps that needed no forward pass, because an accepted draft had their predictions."""
    memory: Any
    """What the sampler carries between steps."""
    keys: UInt32[Array, "B 2"]
    """Each sequence's Threefry key, from which all its draws come."""
    latest: Predictions | None = None
    """The latest predictions, from which drafts are made. None without speculation."""
    record: tuple[Predictions, Phase] | None = None
    """A ring buffer of recent steps, for streaming. Step n is at n % `recipe.canvases`."""
    revision: Revision | None = None
    """None unless the sampler revises tokens."""
    frontier: Frontier | None = None
    """None unless the model is causal."""
    lead: Lead | None = None
    """None unless the sequences may have a regex or a schema."""

    @property
    def response(self) -> Int[Array, "B G"]:
        """The tokens so far, with the mask at the positions that no step has committed."""
        return self.canvas.response

    @property
    def masked(self) -> Bool[Array, "B G"]:
        return (self.unmask_step < 0) & self.canvas.to_write

    @property
    def final_step(self) -> Int[Array, "B G"]:
        """The step after which each position could no longer change, or -1 if there is none."""
        return self.unmask_step if self.revision is None else self.revision.final_step

    @property
    def open(self) -> Bool[Array, "B G"]:
        """The positions that may yet change."""
        return (self.final_step < 0) & self.canvas.to_write

    @property
    def running(self) -> Bool[Array, " B"]:
        return self.status == Status.RUNNING.value

    def cut(self, length: int) -> State:
        """With only the first `length` response positions. It is for reading, not for stepping."""
        end = self.canvas.context_width + length
        canvas = jax.tree.map(lambda a: a[..., :end], self.canvas).replace(gen_length=length)
        names = "unmask_step", "confidence", "revision"
        cut = {name: jax.tree.map(lambda a: a[..., :length], getattr(self, name)) for name in names}
        return self.replace(canvas=canvas, **cut)


class Revision(NamedTuple):
    final_step: Int[Array, "*B G"]
    changed: Bool[Array, "*B G"]
    """The tokens that the latest step masked or overwrote."""


class Frontier(NamedTuple):
    cached: Int[Array, "*B"]
    """The keys and values before this offset are final. It is negative inside the prompt."""
    extra_passes: Int[Array, "*B steps"]
    """The passes that each step needed before its own."""
    drafts: Int[Array, "*B G"] | None
    """Under self-speculation, the tokens that await their check, and -1 elsewhere."""


class Lead(NamedTuple):
    active: Bool[Array, "*B"]
    """Whether the sequence has ever been rewound."""
    rewound: Bool[Array, "*B"]
    """Whether that happened since its latest pass."""
    allowed: UInt32[Array, "*B words"]
    """A bit for each token that may stand at the first open position."""


class Predictions(NamedTuple):
    """A step's predictions. Positions that were not candidates score -inf."""

    tokens: Int[Array, "*B G"]
    confidence: Float[Array, "*B G"]
    scores: Float[Array, "*B G"]

    @classmethod
    def blank(cls, shape: tuple[int, ...]) -> Predictions:
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(zeros.astype(jnp.int32), zeros, zeros - jnp.inf)

    def at(self, candidates: Bool[Array, "*B G"]) -> Predictions:
        return jax.tree.map(
            partial(jnp.where, candidates), self, Predictions.blank(candidates.shape)
        )


def choose(where: Bool[Array, " B"], chosen: Tree, otherwise: Tree) -> Tree:
    """Takes each sequence whole from one batch or the other."""
    return jax.tree.map(partial(jax.vmap(jnp.where), where), chosen, otherwise)
