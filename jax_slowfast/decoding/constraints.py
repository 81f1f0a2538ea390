"""The loop's part in keeping an answer to a regex or a schema.

Tokens are committed out of order, so no position can be judged until all before it are known.
The sampler therefore runs freely, and after each pass the host's automaton reads the run of final
tokens from the left (`engine/text/grammar.py`). An answer that matches anyway is never touched.

At the first token that leaves no way to a match, the sequence is *rewound*: that token and all
after it become masks again. From then on it is *led*. Each step commits the first open position,
from among the tokens that the automaton allows, as well as whatever the sampler picks further on.
So the run that is known to be valid grows in every step, and the loop ends.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.decoding.state import Lead, Revision, State, Status
from jax_slowfast.samplers.base import Targets

WORD = 32
"""Tokens in each word of a bit mask over the vocabulary."""


class Verdict(NamedTuple):
    """What the host tells the loop between passes."""

    rewinds: Bool[Any, "*B"]
    valid: Int[Any, "*B"]
    """How many tokens stand, where it rewinds."""
    allowed: UInt32[Any, "*B words"]

    @classmethod
    def blank(cls, slots: int, words: int) -> Verdict:
        allowed = np.zeros((slots, words), np.uint32)
        return cls(np.zeros(slots, bool), np.zeros(slots, np.int32), allowed)


def begin(recipe: Recipe) -> Lead | None:
    if not recipe.constraint_words:
        return None
    return Lead(jnp.bool(False), jnp.bool(False), jnp.zeros(recipe.constraint_words, jnp.uint32))


def forced(sequence: State) -> Bool[Array, "*B G"]:
    """The position that the next step must commit: none, unless the sequence is led."""
    if sequence.lead is None:
        return jnp.zeros_like(sequence.open)
    is_first = sequence.open & (jnp.cumsum(sequence.open, -1) == 1)
    return is_first & sequence.lead.active[..., None]


def targets(sequence: State, wished: Targets) -> Targets:
    """Just after a rewind, the other positions would only repeat what was taken back."""
    if sequence.lead is None:
        return wished
    first = forced(sequence)
    view = jnp.maximum(wished.view, first.argmax() + first.any())
    return Targets(view, first | (wished.candidates & ~sequence.lead.rewound))


def restricted(
    state: State,
    logits: Float[Array, "W V"],
    sequences: Int[Array, " W"],
    positions: Int[Array, " W"],
) -> Float[Array, "W V"]:
    """At a forced position, only the tokens that the automaton allows."""
    if state.lead is None:
        return logits
    bits = state.lead.allowed[sequences, :, None] >> jnp.arange(WORD, dtype=jnp.uint32)[None, None]
    allowed = (bits & 1).reshape(len(logits), -1)[:, : logits.shape[1]] == 1
    return jnp.where(allowed | ~forced(state)[sequences, positions, None], logits, -jnp.inf)


def rewound(recipe: Recipe, sequence: State, valid: Int[Array, ""]) -> State:
    """With masks after its first `valid` tokens, which all lie in the latest step's block."""
    assert sequence.lead
    canvas = sequence.canvas
    erased = canvas.to_write & (jnp.arange(canvas.gen_length) >= valid)

    def erase(blank: int | Array, values: Array) -> Array:
        return jnp.where(erased, blank, values)

    revision, frontier = sequence.revision, sequence.frontier
    if revision:
        revision = Revision(erase(-1, revision.final_step), revision.changed)
    if frontier:
        # Causal by token, a block's first token comes from the output before it.
        start = recipe.block_start(valid, canvas)
        final = start - (recipe.causal_by_token & (valid == start))
        frontier = frontier._replace(cached=jnp.minimum(frontier.cached, final))
    return sequence.replace(
        canvas=canvas.with_response(erase(recipe.predictor.mask_id, canvas.response)),
        status=jnp.int32(Status.RUNNING),
        unmask_step=erase(-1, sequence.unmask_step),
        confidence=erase(0, sequence.confidence),
        revision=revision,
        frontier=frontier,
        lead=sequence.lead._replace(active=jnp.bool(True), rewound=jnp.bool(True)),
    )
