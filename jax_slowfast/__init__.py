"""Fast sampling of masked diffusion language models in JAX."""

from jax_slowfast import caches, samplers  # noqa: F401 (they register the built-in rules)
from jax_slowfast.config.presets import load_settings
from jax_slowfast.config.registry import register, setting
from jax_slowfast.config.settings import Settings
from jax_slowfast.config.values import Values
from jax_slowfast.decoding.canvas import Canvas, lay_out
from jax_slowfast.decoding.head.steering import LogitsProcessor
from jax_slowfast.decoding.loop import init, init_store, run, sample, step
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.decoding.state import State
from jax_slowfast.engine.own_model import register_model, text_model
from jax_slowfast.engine.request import Frame, Request, Result
from jax_slowfast.engine.text_model import TextModel, load
from jax_slowfast.errors import InputError
from jax_slowfast.models.functions import HostModel, JaxModel
from jax_slowfast.models.interface import Conventions
from jax_slowfast.models.intermediates import intermediates
from jax_slowfast.samplers.base import Block, Distribution, Sampler, confident, surest
from jax_slowfast.samplers.revising import RevisingSampler
from jax_slowfast.training.losses import diffusion_loss, elbo, token_log_probs

# isort: split
# These two use the names above and no others, as a plugin would.
from jax_slowfast.samplers import klass, local_leap  # noqa: F401

__version__ = "0.3.0"

__all__ = [
    "Block",
    "Canvas",
    "Conventions",
    "Distribution",
    "Frame",
    "HostModel",
    "InputError",
    "JaxModel",
    "LogitsProcessor",
    "Recipe",
    "Request",
    "Result",
    "RevisingSampler",
    "Sampler",
    "Settings",
    "State",
    "TextModel",
    "Values",
    "confident",
    "diffusion_loss",
    "elbo",
    "init",
    "init_store",
    "intermediates",
    "lay_out",
    "load",
    "load_settings",
    "register",
    "register_model",
    "run",
    "sample",
    "setting",
    "step",
    "surest",
    "text_model",
    "token_log_probs",
]
