"""Traces the user's registered rules on a model of one layer, so that a mistake shows at once."""

from dataclasses import replace

import jax

from jax_slowfast.config.plugins import described
from jax_slowfast.config.settings import Settings, plugins_in
from jax_slowfast.decoding.canvas import lay_out
from jax_slowfast.decoding.loop import sample
from jax_slowfast.decoding.recipe import build_recipe
from jax_slowfast.errors import InputError
from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.interface import Conventions
from jax_slowfast.models.transformer import abstract_model


def rehearse(settings: Settings, conventions: Conventions, architecture: Architecture) -> None:
    """Does nothing if the settings name only built-in rules. JAX remembers a trace that worked."""
    if not (own := plugins_in(settings)):
        return
    model = abstract_model(replace(architecture, layers=architecture.layers[:1]))
    canvas = lay_out([[0]], settings.gen_length, conventions.mask_id)
    try:
        jax.eval_shape(sample, model, build_recipe(settings, conventions), canvas)
    except Exception as error:  # The user's code can raise anything.
        raise InputError(f"cannot run the {' with the '.join(own)}: {described(error)}") from error
