"""The passes that settings would ask for on a real model, which commits about three tokens a step.

The product's own samplers, cache rules and packing run here, with a script for a network.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_slowfast.decoding import loop
from jax_slowfast.decoding.canvas import lay_out
from jax_slowfast.decoding.commit import choose_targets, commit, plan_pass
from jax_slowfast.decoding.forward.passes import next_pass
from jax_slowfast.decoding.head import predict as head
from jax_slowfast.decoding.state import State, choose
from jax_slowfast.models.functions import JaxModel

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from jaxtyping import Array, Float, Int

    from jax_slowfast.config.settings import Settings
    from jax_slowfast.decoding.forward.passes import PassShape
    from jax_slowfast.decoding.forward.plan import Plan
    from jax_slowfast.decoding.recipe import Recipe

TOKENS_A_STEP, VOCABULARY, WORD = 3, 64, 2
SURE, NEAR, FAR = 20.0, 4.0, 1.0
"""The logits of the word at the next few masks, at as many again, and at the rest."""


class Pass(NamedTuple):
    """Each array has an entry for each sequence in the pass."""

    shape: int
    """Its index among the compiled ones."""
    tokens: Int[np.ndarray, " n"]
    recomputed: Int[np.ndarray, " n"]
    keys: Int[np.ndarray, " n"]


class Step(NamedTuple):
    passes: list[Pass]
    candidates: int


def at_a_real_pace(settings: Settings) -> Settings:
    """The fixed sampler heeds no confidence, and so is given the steps."""
    if settings.sampler != "fixed" or settings.steps:
        return settings
    return settings.override({"steps": settings.gen_length // TOKENS_A_STEP})


def steps_of(
    recipe: Recipe, shapes: Sequence[PassShape], width: int, prompts: Sequence[int]
) -> Iterator[Step]:
    """Of one batch of prompts of these lengths, which start together in a context of `width`."""
    mask_id = recipe.predictor.mask_id
    canvas = lay_out([[WORD] * n for n in prompts], recipe.gen_length, mask_id, context_width=width)
    state, pick = jax.jit(loop.init)(recipe, canvas), jax.jit(next_pass, static_argnums=2)
    while state.running.any():
        state, plan, candidates = _step(recipe, state)
        found = jax.device_get(plan)
        passes, waiting = [], found.tokens > 0
        while waiting.any():
            members, shape = jax.device_get(pick(plan, waiting, tuple(shapes)))
            sizes = found.tokens, found.recomputed, np.add(prompts, found.view)
            passes.append(Pass(int(shape), *(size[members] for size in sizes)))
            waiting = waiting & ~members
        yield Step(passes, int(candidates))


@jax.jit
def _step(recipe: Recipe, state: State) -> tuple[State, Plan, Int[Array, ""]]:
    """`loop.step`, with the script in the forward pass's place."""
    blocks, targets = recipe.vmap(choose_targets)(state)
    plan = recipe.vmap(plan_pass)(state, blocks, targets)
    candidates = targets.candidates & state.running[:, None]
    key = jax.random.fold_in(jax.random.key(0), state.steps.sum())
    sure = TOKENS_A_STEP + jax.random.randint(key, (len(candidates), 1), -1, 2)
    rank = jnp.cumsum(state.masked, 1)
    logits = jnp.select([rank <= sure, rank <= 2 * sure], [SURE, NEAR], FAR)

    def features(sequences: Int[Array, " W"], positions: Int[Array, " W"]) -> Float[Array, "W V"]:
        return jnp.where(
            jnp.arange(VOCABULARY)[None] == WORD, logits[sequences, positions, None], 0
        )

    running = targets._replace(candidates=candidates)
    predictions, *_ = head.predict(
        JaxModel(features), recipe, state, features, blocks, running, None
    )
    after = recipe.vmap(commit)(state, blocks, targets, predictions, plan.recomputed)
    return choose(state.running, after, state), plan, candidates.sum()
