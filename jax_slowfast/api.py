"""The public names, which the package itself offers."""

from jax_slowfast.canvas import Canvas, lay_out
from jax_slowfast.engine.request import Frame, Request, Result
from jax_slowfast.errors import InputError
from jax_slowfast.library import TextModel, load
from jax_slowfast.loop import init, init_store, run, sample, step
from jax_slowfast.models.functions import HostModel, JaxModel
from jax_slowfast.models.interface import Conventions
from jax_slowfast.presets import load_settings
from jax_slowfast.recipe import Recipe
from jax_slowfast.samplers.base import Block, Sampler, confident, surest
from jax_slowfast.settings import Settings
from jax_slowfast.state import State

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
