"""The loop's part in keeping an answer to a regex or a schema.

Tokens are committed out of order, so no position can be judged until all before it are known.
The sampler therefore runs freely, and after each pass the host's grammar matcher reads the run of
final tokens from the left (`engine/constraints/`). An answer that matches is never touched.

At the first token that leaves no way to a match, the sequence is *rewound*: that token and all
after it become masks again. From then on its grammar is *enforced*. Each step commits the first
open position, from among the tokens in the matcher's bitmask, as well as whatever the sampler picks
further on. So the run that is known to be valid grows in every step, and the loop ends.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from jax_slowfast.decoding.commit import current_block
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.decoding.state import Grammar, State, Status

WORD = 32
"""Tokens in each word of a token bitmask."""


class GrammarOutput(NamedTuple):
    """What the host's matchers tell the loop between passes."""

    rewinds: Bool[Any, "*B"]
    valid: Int[Any, "*B"]
    """How many tokens stand, where it rewinds."""
    bitmask: UInt32[Any, "*B words"]

    @classmethod
    def blank(cls, slots: int, words: int) -> GrammarOutput:
        bitmask = np.zeros((slots, words), np.uint32)
        return cls(np.zeros(slots, bool), np.zeros(slots, np.int32), bitmask)


def follow(recipe: Recipe, sequence: State, output: GrammarOutput) -> State:
    """Takes the new bitmask, and rewinds if the matcher has refused a token."""
    assert sequence.grammar
    back = jax.tree.map(
        partial(jnp.where, output.rewinds), _rewound(recipe, sequence, output.valid), sequence
    )
    return back.replace(grammar=Grammar(sequence.grammar.enforced | output.rewinds, output.bitmask))


def restricted(
    state: State,
    logits: Float[Array, "W V"],
    sequences: Int[Array, " W"],
    positions: Int[Array, " W"],
) -> Float[Array, "W V"]:
    """At a forced position, only the tokens in the bitmask."""
    if state.grammar is None:
        return logits
    shifts = jnp.arange(WORD, dtype=jnp.uint32)[None, None]
    bits = state.grammar.bitmask[sequences, :, None] >> shifts
    allowed = (bits & 1).reshape(len(logits), -1)[:, : logits.shape[1]] == 1
    return jnp.where(allowed | ~state.forced[sequences, positions, None], logits, -jnp.inf)


def _rewound(recipe: Recipe, sequence: State, valid: Int[Array, ""]) -> State:
    """With masks after its first `valid` tokens, which all lie in the latest step's block."""
    canvas = sequence.canvas
    erased = canvas.to_write & (jnp.arange(canvas.gen_length) >= valid)

    def erase(blank: ArrayLike, values: Array) -> Array:
        return jnp.where(erased, blank, values)

    back = sequence.replace(
        canvas=canvas.with_response(erase(recipe.predictor.mask_id, canvas.response)),
        status=jnp.int32(Status.RUNNING),
        unmask_step=erase(-1, sequence.unmask_step),
        final_step=erase(-1, sequence.final_step),
        revised=sequence.revised | erased,
        confidence=erase(0, sequence.confidence),
        decoding=recipe.decoder.rewind(recipe, sequence, valid),
    )
    return back.replace(memory=recipe.sampler.begin(current_block(recipe, back)))
