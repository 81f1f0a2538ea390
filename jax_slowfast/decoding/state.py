"""What the loop carries from step to step."""

from __future__ import annotations

from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jax_slowfast.config.settings import MOST_TOP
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
    final_step: Int[Array, "B G"]
    """The step after which each position could no longer change, or -1 if there is none."""
    revised: Bool[Array, "B G"]
    """The tokens that the latest pass, or a rewind since, masked or overwrote."""
    confidence: Float[Array, "B G"]
    views: Int[Array, "B steps"]
    """How many response positions each step attended to."""
    recomputed: Int[Array, "B steps"]
    """How many positions each step recomputed."""
    passes: Int[Array, "B steps"]
    """How many forward passes each step took: none if an accepted draft had its predictions."""
    padding: Int[Array, " B"]
    """Padding that went through the dense layers. A step's count goes to its first sequence."""
    keys: UInt32[Array, "B 2"]
    """Each sequence's Threefry key, from which all its draws come."""
    gen_length: Int[Array, " B"]
    """As it was asked for. A block-causal model may fill its last block beyond that."""
    memory: Any = ()
    """What the sampler carries between steps."""
    decoding: Any = None
    """What the decoder carries between passes."""
    latest: Predictions | None = None
    """The latest predictions, from which drafts are made. None without speculation."""
    record: tuple[Predictions, Phase] | None = None
    """A ring buffer of recent steps, for streaming. Step n is at n % `recipe.canvases`."""
    grammar: Grammar | None = None
    """None unless the sequences may have a regex or a schema."""
    observed: Bool[Array, "B G"] | None = None
    """The positions that have a history. None unless the sampler keeps one."""
    top: Top | None = None
    """As they were when each position was committed. None unless the recipe has room for them."""

    @property
    def response(self) -> Int[Array, "B G"]:
        """The tokens so far, with the mask at the positions that no step has committed."""
        return self.canvas.response

    @property
    def masked(self) -> Bool[Array, "B G"]:
        return (self.unmask_step < 0) & self.canvas.to_write

    @property
    def open(self) -> Bool[Array, "B G"]:
        """The positions that may yet change."""
        return (self.final_step < 0) & self.canvas.to_write

    @property
    def forced(self) -> Bool[Array, "B G"]:
        """The position that the next step must commit: none, unless a grammar is enforced."""
        if self.grammar is None:
            return jnp.zeros_like(self.open)
        return self.open & (jnp.cumsum(self.open, -1) == 1) & self.grammar.enforced[..., None]

    @property
    def running(self) -> Bool[Array, " B"]:
        return self.status == Status.RUNNING.value

    def cut(self, length: int) -> State:
        """With only the first `length` response positions. It is for reading, not for stepping."""
        end = self.canvas.context_width + length
        canvas = jax.tree.map(lambda a: a[..., :end], self.canvas).replace(gen_length=length)
        names = "unmask_step", "final_step", "revised", "confidence"
        cut = {name: getattr(self, name)[..., :length] for name in names}
        return self.replace(canvas=canvas, **cut)


class Grammar(NamedTuple):
    enforced: Bool[Array, "*B"]
    """Whether the sequence has ever been rewound."""
    bitmask: UInt32[Array, "*B words"]
    """A bit for each token that may stand at the first open position."""

    @classmethod
    def unenforced(cls, words: int) -> Grammar:
        return cls(jnp.bool(False), jnp.zeros(words, jnp.uint32))


class Top(NamedTuple):
    """The likeliest tokens at each position, in order."""

    tokens: Int[Array, "*B G K"]
    probabilities: Float[Array, "*B G K"]

    @classmethod
    def blank(cls, shape: tuple[int, ...]) -> Top:
        return cls(*(jnp.zeros((*shape, MOST_TOP), kind) for kind in (jnp.int32, jnp.float32)))


class Predictions(NamedTuple):
    """A step's predictions. Positions that were not candidates score -inf."""

    tokens: Int[Array, "*B G"]
    confidence: Float[Array, "*B G"]
    scores: Float[Array, "*B G"]
    top: Top | None = None
    """Only on their way from the head to `commit`."""

    @classmethod
    def blank(cls, shape: tuple[int, ...]) -> Predictions:
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(zeros.astype(jnp.int32), zeros, zeros - jnp.inf)

    def at(self, candidates: Bool[Array, "*B G"]) -> Predictions:
        pairs = zip(self[:3], Predictions.blank(candidates.shape)[:3], strict=True)
        tokens, confidence, scores = (jnp.where(candidates, *pair) for pair in pairs)
        return Predictions(tokens, confidence, scores, self.top)


def choose(where: Bool[Array, " B"], chosen: Tree, otherwise: Tree) -> Tree:
    """Takes each sequence whole from one batch or the other."""
    return jax.tree.map(partial(jax.vmap(jnp.where), where), chosen, otherwise)
