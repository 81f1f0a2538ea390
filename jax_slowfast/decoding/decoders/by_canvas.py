"""Decoding of DiffusionGemma, whose noise is random tokens and whose block is called a canvas.

Each step draws a token for every position of the block, keeps those of least entropy, and makes
the rest noise again. The next step also reads a signal: each position's mean embedding under this
one's predictions. Once those are sure and stable, the likeliest tokens are final.

The state holds a mask wherever there is noise, as it does for any model. Only the pass sees it.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jax_slowfast.config.registry import Context, register, setting
from jax_slowfast.config.values import NON_NEGATIVE, Values
from jax_slowfast.decoding.canvas import Canvas
from jax_slowfast.decoding.decoders.by_block import ByBlock
from jax_slowfast.decoding.forward.plan import Plan
from jax_slowfast.decoding.head.logits import Predictor
from jax_slowfast.decoding.policies import Changes
from jax_slowfast.decoding.state import Predictions, State
from jax_slowfast.models.causality import Causality
from jax_slowfast.models.interface import Conventions, MaskPredictor
from jax_slowfast.models.transformer import Transformer
from jax_slowfast.pytrees import static
from jax_slowfast.samplers.base import (
    Block,
    Distribution,
    Sampler,
    SamplerSettings,
    Targets,
    key_at,
)
from jax_slowfast.samplers.entropy import bound_setting, within_bound

if TYPE_CHECKING:
    from jax_slowfast.decoding.recipe import Recipe

MOST_STEPS = 1024
TEMPERATURE = Values(float, 0.01, 100)
NOISE = 2**31 - 2
"""Stands for a position in the noise's key. No position lies so far."""


class Feedback(NamedTuple):
    """What a step predicted for each position of the block, beside the draw."""

    likeliest: Int[Array, "*B C"]
    probability: Float[Array, "*B C"]
    entropy: Float[Array, "*B C"]
    signal: Float[Array, "*B C D"]


class Denoising(NamedTuple):
    cached: Int[Array, "*B"]
    """As a `Frontier`'s."""
    taken: Int[Array, "*B"]
    """Steps since the block was all noise, or was rewound."""
    signal: Float[Array, "*B C D"]
    likeliest: Int[Array, "*B C"]
    stable: Int[Array, "*B"]
    """For how many steps in a row the likeliest tokens have been the last step's."""


@register("renoising")
class Renoising(ByBlock, SamplerSettings):
    causality: Causality = static(default=Causality.CANVASES, kw_only=True)
    width: int = static(default=0, kw_only=True)
    always_draws: ClassVar[bool] = True

    denoising_steps: int = setting(
        48, Values(int, 1, MOST_STEPS), "the most steps that a block takes", static=True
    )
    first_temperature: float = setting(0.8, TEMPERATURE, "temperature of a block's first step")
    last_temperature: float = setting(0.4, TEMPERATURE, "what it falls to, in even steps")
    entropy_bound: float = bound_setting()
    stable_steps: int = setting(
        1,
        Values(int, 0, MOST_STEPS),
        "earlier steps with the same tokens, to finish a block",
        search=(0, 1),
    )
    mean_entropy: float = setting(
        0.005,
        NON_NEGATIVE,
        "a block can finish once it is below this",
        search=(0.005, 0.02, 0.05, 0.2),
    )

    def build(self, context: Context) -> Sampler:
        """The plain sampler scores the predictions, and is never asked to select."""
        return Sampler()

    def of_model(self, conventions: Conventions) -> Self:
        return self.replace(width=conventions.signal_width)

    def overhang(self, gen_length: int, block_length: int) -> int:
        return -gen_length % block_length

    def most_steps(self, gen_length: int, block_length: int) -> int:
        return gen_length // block_length * self.denoising_steps

    def typical_tokens(self, block_length: int, sequences: int) -> int:
        return sequences * block_length

    def begin(self, recipe: Recipe, canvas: Canvas) -> tuple[Canvas, Denoising]:
        canvas, frontier = super().begin(recipe, canvas)
        return canvas, self._fresh(recipe, frontier.cached)

    def targets(self, recipe: Recipe, sequence: State, block: Block, wished: Targets) -> Targets:
        return Targets(block.hi, _open(sequence, block))

    def plan(self, recipe: Recipe, sequence: State, block: Block, view: Int[Array, ""]) -> Plan:
        key, size = key_at(sequence.keys, sequence.steps, NOISE), recipe.block_length
        # The mask of a model without one is one past its vocabulary.
        noise = jax.random.randint(key, (size,), 0, recipe.predictor.mask_id, jnp.int32)
        response = jnp.where(block.masked, _each_block(noise, block), sequence.response)
        plan = super().plan(recipe, sequence, block, view)
        return plan._replace(
            canvas=plan.canvas.with_response(response), signal=sequence.decoding.signal
        )

    def predict(
        self,
        model: MaskPredictor,
        predictor: Predictor,
        logits: Float[Array, "W V"],
        keys: PRNGKeyArray,
        state: State,
        sequences: Int[Array, " W"],
    ) -> tuple[Distribution, Feedback]:
        assert isinstance(model, Transformer)
        left = 1 - state.decoding.taken[sequences].astype(jnp.float32) / self.denoising_steps
        scheduled = self.last_temperature + (self.first_temperature - self.last_temperature) * left
        temperature = scheduled * predictor.temperature
        found, _ = super().predict(
            model,
            predictor.replace(temperature=1.0),
            logits / temperature[:, None],
            keys,
            state,
            sequences,
        )
        return found, Feedback(
            likeliest=found.logits.argmax(1),
            probability=found.probabilities.max(1),
            entropy=jax.vmap(lambda one: one.entropy)(found),
            signal=model.mean_embedding(found.probabilities).astype(jnp.float32),
        )

    def no_feedback(self, batch: int, recipe: Recipe) -> Feedback:
        zeros = jnp.zeros((batch, recipe.block_length), jnp.float32)
        signal = jnp.zeros((*zeros.shape, self.width), jnp.float32)
        return Feedback(zeros.astype(jnp.int32), zeros, zeros, signal)

    def outcome(self, sequence: State, block: Block, predictions: Predictions) -> Predictions:
        """What becomes final is the likeliest token, and not the draw."""
        pair = block.feedback.likeliest, block.feedback.probability
        tokens, confidence = (_each_block(array, block) for array in pair)
        final = self._final(sequence, block) & ~jnp.isnan(predictions.confidence)
        likeliest = Predictions(tokens, confidence, confidence)
        return jax.tree.map(partial(jnp.where, final), likeliest, predictions)

    def changes(
        self,
        recipe: Recipe,
        sequence: State,
        block: Block,
        candidates: Bool[Array, " G"],
        predictions: Predictions,
    ) -> Changes:
        scores = jnp.where(candidates, -_each_block(block.feedback.entropy, block), -jnp.inf)
        accepted = candidates & block.apply(within_bound, scores, self.entropy_bound)
        accepted |= self._final(sequence, block)
        # A token that is drawn again keeps the step that first wrote it.
        commit = accepted & (block.masked | (predictions.tokens != sequence.response))
        changes = Changes.committing(commit, sequence.memory, block.phase)
        return changes._replace(remask=candidates & block.written & ~accepted)

    def finished(
        self, recipe: Recipe, sequence: State, block: Block, changes: Changes
    ) -> Bool[Array, " G"]:
        return self._final(sequence, block)

    def advance(
        self, recipe: Recipe, before: State, after: State, block: Block, predictions: Predictions
    ) -> Denoising:
        """A block's keys are final only once the next block's first pass has computed them."""
        signal, likeliest = block.feedback.signal, block.feedback.likeliest
        taken = before.decoding.taken + 1
        going_on = Denoising(block.lo, taken, signal, likeliest, _stable(before, block))
        choose = partial(jnp.where, self._leaves(before, block))
        return jax.tree.map(choose, self._fresh(recipe, block.lo), going_on)

    def rewind(self, recipe: Recipe, sequence: State, valid: Int[Array, ""]) -> Denoising:
        return self._fresh(recipe, super().rewind(recipe, sequence, valid).cached)

    def _final(self, sequence: State, block: Block) -> Bool[Array, " G"]:
        """The whole block as it is left, and until then the position that a grammar forces."""
        return (_open(sequence, block) & self._leaves(sequence, block)) | sequence.forced

    def _fresh(self, recipe: Recipe, cached: Int[Array, ""]) -> Denoising:
        signal = jnp.zeros((recipe.block_length, self.width), jnp.float32)
        none, zero = jnp.full(len(signal), -1, jnp.int32), jnp.int32(0)
        return Denoising(cached, zero, signal, none, zero)

    def _leaves(self, sequence: State, block: Block) -> Bool[Array, ""]:
        count = _open(sequence, block).sum().astype(jnp.float32)
        is_sure = block.feedback.entropy.sum() / count < self.mean_entropy
        is_stable = _stable(sequence, block) >= self.stable_steps
        return (is_sure & is_stable) | (sequence.decoding.taken + 1 >= self.denoising_steps)


def _open(sequence: State, block: Block) -> Bool[Array, " G"]:
    return (block.masked | block.written) & sequence.open


def _stable(sequence: State, block: Block) -> Int[Array, ""]:
    same = _each_block(block.feedback.likeliest == sequence.decoding.likeliest, block)
    is_same = same.all(where=_open(sequence, block))
    return jnp.where(is_same, sequence.decoding.stable + 1, 0)


def _each_block(array: Array, block: Block) -> Array:
    """From a block's C positions to the response's G, which are whole blocks."""
    return jnp.tile(array, len(block.masked) // block.length)
