"""What the loop asks of a way of decoding, so that it need not know the kind of model.

A decoder lays out the blocks, plans each pass, and keeps whatever it needs between passes in
`State.decoding`. Like a sampler, it is written for one sequence, and positions count from the
response's start. Only `plan` has no default.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jax_slowfast.decoding.canvas import Canvas
from jax_slowfast.decoding.forward.plan import Plan
from jax_slowfast.decoding.head.logits import Predictor
from jax_slowfast.decoding.policies import Changes
from jax_slowfast.decoding.state import Predictions, State
from jax_slowfast.errors import InputError
from jax_slowfast.models.causality import Causality
from jax_slowfast.models.interface import Conventions, MaskPredictor
from jax_slowfast.pytrees import PyTree, static
from jax_slowfast.samplers.base import Block, Distribution, Targets

if TYPE_CHECKING:
    from jax_slowfast.decoding.recipe import Recipe

NARROW_TOKENS = 64
"""The most tokens that a typical cached step recomputes for each sequence."""


class Decoder(PyTree):
    causality: Causality | None = static(default=None, kw_only=True)
    shifted: bool = static(default=False, kw_only=True)
    """Whether, outside a causal pass, each position is predicted by the output before it."""
    always_draws: ClassVar[bool] = False
    """Whether it draws tokens without a temperature too."""

    # On the host: shapes and checks.

    def of_model(self, conventions: Conventions) -> Self:
        """For a decoder that is named as a sampler, and so was made from settings alone."""
        return self

    def overhang(self, gen_length: int, block_length: int) -> int:
        """The room that the canvas needs after the response."""
        return 0

    def typical_tokens(self, block_length: int, sequences: int) -> int:
        """In the pass of most steps, which is then compiled in just that size."""
        return sequences * min(block_length, NARROW_TOKENS)

    def most_steps(self, gen_length: int, block_length: int) -> int:
        return gen_length

    def most_passes(self, steps: int) -> int:
        return steps

    def check_context(self, *, has_prompt: bool, has_suffix: bool) -> None:
        if self.causality and has_suffix:
            raise InputError(
                "a suffix is refused: a causal model cannot see text that follows its answer",
                "suffix",
            )
        if (self.shifted or self.causality is Causality.TOKENS) and not has_prompt:
            raise InputError("the prompt is empty, and this model predicts from the token before")

    # Before step 0.

    def begin(self, recipe: Recipe, canvas: Canvas) -> tuple[Canvas, Any]:
        """The canvas as it will be filled, and the first `State.decoding`."""
        return canvas, None

    # In each step, in the order of these methods.

    def block_start(self, recipe: Recipe, canvas: Canvas, position: Array) -> Int[Array, ""]:
        """Of the block that holds a position. It is negative if the prompt shares that block."""
        return position // recipe.block_length * recipe.block_length

    def targets(self, recipe: Recipe, sequence: State, block: Block, wished: Targets) -> Targets:
        """What the pass sees and predicts, given what the sampler wishes."""
        return wished

    def plan(self, recipe: Recipe, sequence: State, block: Block, view: Int[Array, ""]) -> Plan:
        """What the pass computes. For a sequence that is not running, that is no tokens."""
        raise NotImplementedError

    def limits(
        self, recipe: Recipe, plan: Plan, sequences: Int[Array, " T"], offsets: Int[Array, " T"]
    ) -> Int[Array, " T"]:
        """Each of a whole pass's tokens attends to the offsets below this."""
        return plan.view[sequences]

    def predict(
        self,
        model: MaskPredictor,
        predictor: Predictor,
        logits: Float[Array, "W V"],
        keys: PRNGKeyArray,
        state: State,
        sequences: Int[Array, " W"],
    ) -> tuple[Distribution, Any]:
        """For a tile of the batch's candidates: their distributions, and `Block.feedback`."""
        return predictor(logits, keys, real=sequences < len(state.steps)), None

    def no_feedback(self, batch: int, recipe: Recipe) -> Any:
        """What a batch's `Block.feedback` holds for the positions that are not predicted."""
        return None

    def outcome(self, sequence: State, block: Block, predictions: Predictions) -> Predictions:
        """The predictions that the pass may write."""
        return predictions

    def changes(
        self,
        recipe: Recipe,
        sequence: State,
        block: Block,
        candidates: Bool[Array, " G"],
        predictions: Predictions,
    ) -> Changes:
        """What the pass does to the canvas."""
        return recipe.policy.changes(sequence, block, candidates, predictions)

    def finished(
        self, recipe: Recipe, sequence: State, block: Block, changes: Changes
    ) -> Bool[Array, " G"]:
        """The positions that can no longer change after this pass."""
        return recipe.policy.finished(sequence, block, changes)

    def advance(
        self, recipe: Recipe, before: State, after: State, block: Block, predictions: Predictions
    ) -> Any:
        """The next `State.decoding`, once the pass's tokens are written."""
        return before.decoding

    def may_end(self, block: Block, following: Block) -> Bool[Array, ""]:
        """Whether an end token stops the sequence after this step."""
        return jnp.bool(True)

    # After a grammar has refused a token.

    def rewind(self, recipe: Recipe, sequence: State, valid: Int[Array, ""]) -> Any:
        """`State.decoding` once all but the first `valid` tokens are erased."""
        return sequence.decoding
