"""The public names, which the package itself offers."""

from jax_slowfast.config.presets import load_settings
from jax_slowfast.config.settings import Settings
from jax_slowfast.decoding.canvas import Canvas, lay_out
from jax_slowfast.decoding.loop import init, init_store, run, sample, step
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.decoding.state import State
from jax_slowfast.engine.request import Frame, Request, Result
from jax_slowfast.engine.text_model import TextModel, load
from jax_slowfast.errors import InputError
from jax_slowfast.models.functions import HostModel, JaxModel
from jax_slowfast.models.interface import Conventions
from jax_slowfast.samplers.base import Block, Sampler, confident, surest

__all__ = [
    "Block",
    "Canvas",
    "Conventions",
    "Frame",
    "HostModel",
    "InputError",
    "JaxModel",
    "Recipe",
    "Request",
    "Result",
    "Sampler",
    "Settings",
    "State",
    "TextModel",
    "confident",
    "init",
    "init_store",
    "lay_out",
    "load",
    "load_settings",
    "run",
    "sample",
    "step",
    "surest",
]
