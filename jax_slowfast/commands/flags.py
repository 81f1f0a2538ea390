"""The flags for the model and the settings, which every sampling command takes."""

from __future__ import annotations

import argparse
from functools import partial
from typing import TYPE_CHECKING, Any

from jax_slowfast.commands.shell import notice
from jax_slowfast.presets import load_settings, presets
from jax_slowfast.settings import OPTIONS, Settings, Values

if TYPE_CHECKING:
    from jax_slowfast.engine.generator import Generator

DEMO_NOTICE = (
    "note: the demo model is a toy that only does small word problems; "
    "name a real one with --model GSAI-ML/LLaDA-8B-Instruct"
)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        default="demo",
        help="a hub id, a published folder, a converted checkpoint, or demo (default: demo)",
    )
    add(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="(default: bfloat16 on accelerators; on a CPU, float32 where it fits)",
    )
    add("--batch-size", type=int, metavar="N", help="rows on the device at once (default: 8)")
    add(
        "--context-length",
        type=int,
        metavar="N",
        help="most tokens in a prompt with its response (default: the model's own)",
    )


def add_settings_flags(parser: argparse.ArgumentParser) -> None:
    """One flag for each field of `Settings`, grouped by the sampler or cache that it belongs to."""
    groups = {None: parser.add_argument_group("sampling")}
    groups[None].add_argument(
        "--config", help=f"a JSON file of settings, or {', '.join(presets())}; flags override it"
    )
    for name, option in OPTIONS.items():
        needs: Any = option.needs
        if needs not in groups:
            groups[needs] = parser.add_argument_group("with --{} {}".format(*needs))
        values = option.values
        how: dict[str, Any]
        if values.kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif values.kind is None:
            how = {"choices": values.words}
        else:
            how = {"type": partial(_parse, values), "metavar": "N" if values.kind is int else "X"}
        default = "" if option.default is None else f" (default: {option.default})"
        flag = "--" + name.replace("_", "-")
        groups[needs].add_argument(flag, help=option.help + default, **how)


def settings_from(arguments: argparse.Namespace) -> Settings:
    given = {name: value for name in OPTIONS if (value := getattr(arguments, name)) is not None}
    return (load_settings(arguments.config) if arguments.config else Settings()).override(given)


def generator_from(arguments: argparse.Namespace) -> Generator:
    """Opens the model, but loads no weights. JAX is imported here, after the cheap checks."""
    from jax_slowfast.checkpoint.reader import Checkpoint
    from jax_slowfast.commands.runtime import prepare_jax
    from jax_slowfast.engine.generator import Generator

    prepare_jax()
    if arguments.model == "demo":
        notice(DEMO_NOTICE)
    return Generator(
        Checkpoint(arguments.model),
        dtype=arguments.dtype,
        batch_size=arguments.batch_size,
        context_length=arguments.context_length,
    )


def _parse(values: Values, text: str) -> Any:
    """A number if it is one. Anything else is left for `Settings` to accept or refuse."""
    try:
        return values.kind(text) if values.kind else text
    except ValueError:
        return text
