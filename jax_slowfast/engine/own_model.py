"""Gives a user's own function text: `text_model`, and `register_model` for the commands."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jax_slowfast.checkpoint.own import OWN_MODELS, OwnCheckpoint
from jax_slowfast.checkpoint.source import DEMO
from jax_slowfast.config.plugins import code_digest, described
from jax_slowfast.config.registry import check_name
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.text_model import TextModel
from jax_slowfast.errors import InputError
from jax_slowfast.models.functions import HostModel, JaxModel

Maker = TypeVar("Maker", bound=Callable[[], TextModel])


def text_model(
    network: JaxModel | HostModel,
    tokenizer: Any,
    *,
    context_length: int,
    mask_id: int | None = None,
    end_ids: Sequence[int] = (),
    shifted: bool = False,
    mesh: str | None = None,
    batch_size: int | None = None,
) -> TextModel:
    """By default, the mask and the end token are those of the tokenizer, which is transformers'."""
    said: dict[str, Any] = {"mask_id": mask_id, "end_ids": end_ids, "shifted": shifted}
    said |= {"context_length": context_length, "mesh": mesh, "batch_size": batch_size}
    return TextModel(Generator(OwnCheckpoint(network, tokenizer, **said)))


def register_model(name: str) -> Callable[[Maker], Maker]:
    """Names a function that makes a `text_model`, for `--model` and `load`. It is called then."""
    check_name(name)
    if name == DEMO:
        raise InputError(f"there is already a model named {DEMO}")

    def add(make: Maker) -> Maker:
        digest = code_digest(make, make.__module__)

        def checkpoint() -> OwnCheckpoint:
            try:
                model = make()
            except Exception as error:  # The user's code can raise anything.
                raise InputError(f"cannot make the model {name}: {described(error)}") from error
            made = isinstance(model, TextModel) and copy.copy(model._generator.checkpoint)
            if not isinstance(made, OwnCheckpoint):
                raise InputError(f"the function for the model {name} must give a text_model")
            made.name, made.code_digest = name, digest
            return made

        OWN_MODELS[name] = checkpoint
        return make

    return add
