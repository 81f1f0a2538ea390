"""Unmasking policies: a sampler as the loop uses it, held to rules that make every sequence end.

Whatever the sampler, a policy gives one kind of `Changes`. Deferred repeats and grammars are
policies that wrap another.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jax_slowfast.config.plugins import wrong_result
from jax_slowfast.decoding.state import Predictions, State
from jax_slowfast.samplers.base import Block, Phase, Sampler, Targets
from jax_slowfast.samplers.revising import RevisingSampler


class Changes(NamedTuple):
    """What one pass does to a sequence."""

    commit: Bool[Array, " G"]
    edit: Bool[Array, " G"]
    """Overwritten with their predictions, but they keep their first step and confidence."""
    remask: Bool[Array, " G"]
    stay: Bool[Array, ""]
    """Whether the block stays open though it is full."""
    is_step: Bool[Array, ""]
    """False for a pass that only prepares the next one."""
    memory: Any
    phase: Phase

    @classmethod
    def committing(cls, commit: Bool[Array, " G"], memory: Any, phase: Phase) -> Changes:
        none = jnp.zeros_like(commit)
        return cls(commit, none, none, jnp.bool(False), jnp.bool(True), memory, phase)


@dataclass(frozen=True)
class Policy:
    """Commits what the sampler selects. Each token is final at once."""

    sampler: Sampler

    def targets(self, sequence: State, block: Block) -> Targets:
        view, candidates = self.sampler.targets(sequence.memory, block)
        return Targets(view, candidates & (block.masked | (block.written & sequence.open)))

    def changes(
        self, sequence: State, block: Block, candidates: Bool[Array, " G"], predictions: Predictions
    ) -> Changes:
        return self._selected(sequence, block, candidates, predictions)[0]

    def finished(self, sequence: State, block: Block, changes: Changes) -> Bool[Array, " G"]:
        """The positions that can no longer change after this pass."""
        return changes.commit

    def is_stuck(self, candidates: Bool[Array, " G"]) -> Bool[Array, ""]:
        """Whether the sequence would never end, since the sampler named nothing to predict."""
        return ~candidates.any()

    def _selected(
        self, sequence: State, block: Block, candidates: Bool[Array, " G"], predictions: Predictions
    ) -> tuple[Changes, Bool[Array, " G"], Float[Array, " G"]]:
        """An ordinary step's changes, with all that the sampler selected and the scores it saw."""
        memory, scores = sequence.memory, jnp.where(candidates, predictions.scores, -jnp.inf)
        select = self.sampler.select
        selected, after = _checked(select(memory, block, scores), block, select)
        shapes, expected = (jax.tree.map(jnp.shape, tree) for tree in (after, memory))
        if jax.tree.leaves(shapes) != jax.tree.leaves(expected):
            raise wrong_result(select, f"a memory of begin's shapes {expected}, not {shapes}")
        # Whatever a sampler says, an ordinary step fills at least one mask, so the loop ends.
        masks = candidates & block.masked
        best = (
            jnp.arange(len(scores)) == jnp.where(masks, jnp.nan_to_num(scores), -jnp.inf).argmax()
        )
        commit = masks & jnp.where((selected & masks).any(), selected, best)
        phase = self.sampler.phase(memory, block, scores)
        return Changes.committing(commit, after, phase), selected & candidates, scores


@dataclass(frozen=True)
class Revising(Policy):
    """Lets the sampler take tokens back, until its block is full and it does not ask to stay.

    A response of G positions has G + `extra_steps` steps. A step does as the sampler says if that
    leaves one for each mask. Otherwise it is an ordinary step, which only commits masks.
    """

    sampler: RevisingSampler

    def targets(self, sequence: State, block: Block) -> Targets:
        masks = Targets(jnp.int32(len(block.masked)), block.masked)
        is_hurried = self._spare_steps(sequence) < 1
        return jax.tree.map(partial(jnp.where, is_hurried), masks, super().targets(sequence, block))

    def changes(
        self, sequence: State, block: Block, candidates: Bool[Array, " G"], predictions: Predictions
    ) -> Changes:
        ordinary, selected, scores = self._selected(sequence, block, candidates, predictions)
        revised = self.sampler.revise(ordinary.memory, block, scores, selected)
        remask, stay = _checked(revised, block, self.sampler.revise)
        # Masking wins over writing, and writing the token that stands there changes nothing.
        writes = selected & ~remask & (block.masked | (predictions.tokens != sequence.response))
        edit = writes & block.written & self.sampler.keeps_first_commit
        wished = ordinary._replace(
            commit=writes & ~edit,
            edit=edit,
            remask=remask & block.written,
            stay=jnp.asarray(stay, bool),
        )
        added = wished.remask.sum() - (writes & block.masked).sum()
        needed = added + jnp.where(_fills(block, wished) & wished.stay, 2, 1)
        is_allowed = needed <= self._spare_steps(sequence)
        return jax.tree.map(partial(jnp.where, is_allowed), wished, ordinary)

    def finished(self, sequence: State, block: Block, changes: Changes) -> Bool[Array, " G"]:
        return (block.masked | block.written) & _fills(block, changes) & ~changes.stay

    def is_stuck(self, candidates: Bool[Array, " G"]) -> Bool[Array, ""]:
        return jnp.bool(False)  # Its spare steps run out, and it is then given every mask.

    def _spare_steps(self, sequence: State) -> Int[Array, ""]:
        """Beyond one for each mask. An enforced grammar leaves none, as it reads final tokens."""
        most = sequence.canvas.response_length + self.sampler.extra_steps
        spare = most - sequence.steps - sequence.masked.sum()
        return jnp.where(sequence.forced.any(), -len(sequence.masked), spare)


@dataclass(frozen=True)
class _Wrapping:
    inner: AnyPolicy

    def targets(self, sequence: State, block: Block) -> Targets:
        return self.inner.targets(sequence, block)

    def finished(self, sequence: State, block: Block, changes: Changes) -> Bool[Array, " G"]:
        return self.inner.finished(sequence, block, changes)

    def is_stuck(self, candidates: Bool[Array, " G"]) -> Bool[Array, ""]:
        return self.inner.is_stuck(candidates)


@dataclass(frozen=True)
class DeferringRepeats(_Wrapping):
    """Makes a prediction wait if a better-scored neighbour shares it. Ties go to the left.

    A model that is sure of a word, but not of its offset, predicts it at both. Once one is
    committed, the next step sees it. End tokens are meant to repeat.
    """

    is_on: ArrayLike
    end_ids: tuple[int, ...]

    def changes(
        self, sequence: State, block: Block, candidates: Bool[Array, " G"], predictions: Predictions
    ) -> Changes:
        tokens, scores = predictions.tokens, jnp.where(sequence.forced, jnp.inf, predictions.scores)
        scores = jnp.where(block.masked, scores, -jnp.inf)
        twins = (tokens[:-1] == tokens[1:]) & (jnp.minimum(scores[:-1], scores[1:]) > -jnp.inf)
        twins &= self.is_on & ~jnp.isin(tokens[1:], jnp.array(self.end_ids, jnp.int32))
        left_wins = scores[:-1] >= scores[1:]
        waits = jnp.pad(twins & left_wins, (1, 0)) | jnp.pad(twins & ~left_wins, (0, 1))
        return self.inner.changes(sequence, block, candidates & ~waits, predictions)


@dataclass(frozen=True)
class Constrained(_Wrapping):
    """Once a grammar is enforced, also commits the first open position. See `grammar.py`."""

    def targets(self, sequence: State, block: Block) -> Targets:
        (view, candidates), forced = self.inner.targets(sequence, block), sequence.forced
        # Just after a rewind, the other positions would only repeat what was taken back.
        is_rewound = forced.any() & sequence.revised.any()
        view = jnp.where(forced.any(), jnp.maximum(view, forced.argmax() + 1), view)
        return Targets(view, forced | (candidates & ~is_rewound))

    def changes(
        self, sequence: State, block: Block, candidates: Bool[Array, " G"], predictions: Predictions
    ) -> Changes:
        changes = self.inner.changes(sequence, block, candidates, predictions)
        return changes._replace(commit=changes.commit | sequence.forced)

    def finished(self, sequence: State, block: Block, changes: Changes) -> Bool[Array, " G"]:
        usual = self.inner.finished(sequence, block, changes)
        return jnp.where(sequence.forced.any(), changes.commit, usual)


AnyPolicy = Policy | DeferringRepeats | Constrained


def _fills(block: Block, changes: Changes) -> Bool[Array, ""]:
    return ~((block.masked & ~changes.commit) | changes.remask).any()


def _checked(given: Any, block: Block, method: Any) -> tuple[Bool[Array, " G"], Any]:
    """The pair that a sampler's method gave. An index would otherwise pass for all flags."""
    if isinstance(given, tuple | list) and len(given) == 2:
        flags = jnp.asarray(given[0])
        if (flags.dtype == bool and flags.size == 1) or flags.shape == block.masked.shape:
            return jnp.broadcast_to(flags.astype(bool), block.masked.shape), given[1]
    raise wrong_result(method, "a pair, whose first is true or false for each position")
