"""What a revising sampler may change in a step, so that its sequence is sure to end.

A response of G positions has G + `extra_steps` steps. A step does as the sampler says if that
leaves one for each mask. Otherwise it is an ordinary step, which only commits masks.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jax_slowfast.decoding.state import State
from jax_slowfast.samplers.base import Block, flags_and
from jax_slowfast.samplers.revising import RevisingSampler


class Changes(NamedTuple):
    commit: Bool[Array, " G"]
    remask: Bool[Array, " G"]
    stay: Bool[Array, ""]


def spare_steps(sampler: RevisingSampler, sequence: State) -> Int[Array, ""]:
    """Beyond one for each mask. A led sequence has none, as the host reads only final tokens."""
    most = sequence.canvas.response_length + sampler.extra_steps
    spare = most - sequence.steps - sequence.masked.sum()
    return jnp.where(sequence.lead.active, -len(sequence.masked), spare) if sequence.lead else spare


def revised(
    sampler: RevisingSampler,
    sequence: State,
    block: Block,
    memory: Any,
    scores: Float[Array, " G"],
    selected: Bool[Array, " G"],
    ordinary: Changes,
) -> Changes:
    """The sampler's wishes, or else the `ordinary` step. Masking wins over writing."""
    remask, stay = flags_and(sampler.revise(memory, block, scores, selected), block, "revise")
    wished = Changes(selected & ~remask, remask & block.written, jnp.asarray(stay, bool))
    is_full = ~((block.masked & ~wished.commit) | wished.remask).any()
    added = wished.remask.sum() - (wished.commit & block.masked).sum()
    allowed = 1 + added + (is_full & wished.stay) <= spare_steps(sampler, sequence)
    return jax.tree.map(lambda a, b: jnp.where(allowed, a, b), wished, ordinary)


def with_changes(before: State, after: State, block: Block, changes: Changes) -> State:
    """Notes whether a token changed, and makes the block final if the step has finished it."""
    assert before.revision is not None
    own = block.masked | block.written
    finished = own & ~((after.masked & own).any() | changes.stay)
    if before.lead:
        finished = jnp.where(before.lead.active, changes.commit, finished)
    return after.replace(
        revision=before.revision._replace(
            final_step=jnp.where(finished, before.steps, before.revision.final_step),
            changed=block.written & (after.response != before.response),
        )
    )
