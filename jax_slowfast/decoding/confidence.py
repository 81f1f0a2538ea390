"""The measures of confidence that `--confidence` names. Each runs from 0 to 1."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.samplers.base import Distribution


def score(recipe: Recipe, distribution: Distribution, key: PRNGKeyArray) -> Float[Array, ""]:
    """The sampler's score for one candidate, whose confidence is by the recipe's measure."""
    confidence = _measured(recipe.measure, distribution, key)
    return recipe.sampler.score(distribution._replace(confidence=confidence), key)


def _measured(measure: str, distribution: Distribution, key: PRNGKeyArray) -> Float[Array, ""]:
    match measure:
        case "margin":
            p = jnp.where(distribution.allowed, distribution.probabilities, 0)
            return p.max() - jnp.where(jnp.arange(len(p)) == p.argmax(), 0, p).max()
        case "entropy":
            return jnp.exp(-distribution.entropy)
        case "random":
            return jax.random.uniform(key)
    return distribution.confidence
