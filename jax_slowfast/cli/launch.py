"""Starts a sampling command, on one host or on many."""

import argparse
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

from jax_slowfast.checkpoint.own import open_checkpoint
from jax_slowfast.checkpoint.source import DEMO_FOLDER
from jax_slowfast.cli.runtime import note_idle_accelerator, prepare_jax
from jax_slowfast.cli.shell import INTERRUPTED, NOTHING_RAN
from jax_slowfast.engine.devices.hosts import Hosts, Leader, follow
from jax_slowfast.engine.generator import Generator
from jax_slowfast.errors import InputError
from jax_slowfast.io.terminal import notice

DEMO_NOTICE = (
    "note: the demo model is a toy that only does small word problems; "
    "name a real one with --model GSAI-ML/LLaDA-8B-Instruct"
)


class OpenModel(Protocol):
    def __call__(self, name: str | None = None) -> Generator:
        """Checks the model of that name, or else --model with its adapter, and loads no weights."""


Command = Callable[[argparse.Namespace, Path, OpenModel], int]
"""Takes the flags, a scratch folder and a function that opens the model. Gives an exit status."""


def launch(arguments: argparse.Namespace, command: Command) -> int:
    """Runs `command` on host 0, while any other hosts answer requests for it."""
    _check_host_flags(arguments)
    if arguments.chat and getattr(arguments, "raw", False):
        raise InputError("--chat asks for the chat template, which --raw turns off")
    if arguments.versus and arguments.distributed:
        raise InputError("--versus cannot go with --distributed, whose hosts hold one model")

    def run(hosts: Hosts | None = None) -> int:
        with tempfile.TemporaryDirectory() as scratch:
            return command(arguments, Path(scratch), cache(partial(open_model, arguments, hosts)))

    if not arguments.distributed:
        return run()

    prepare_jax()
    hosts = Hosts(arguments.coordinator, arguments.hosts, arguments.host_index)
    if hosts.index:
        return follow(hosts, partial(open_model, arguments))
    status = NOTHING_RAN
    try:
        status = run(hosts)
    except KeyboardInterrupt:
        status = INTERRUPTED
        raise
    finally:
        hosts.dismiss(status)
    return status


def _check_host_flags(arguments: argparse.Namespace) -> None:
    place = address, count, index = arguments.coordinator, arguments.hosts, arguments.host_index
    if place == (None, None, None):
        return
    if None in place or not arguments.distributed:
        raise InputError("--coordinator, --hosts and --host-index go together, with --distributed")
    if not 0 <= index < count:
        raise InputError(f"--host-index {index} must be from 0 to below --hosts {count}")
    name, _, port = address.rpartition(":")
    if not (name and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"--coordinator must look like 10.0.0.1:8476, not {address!r}")


def open_model(
    arguments: argparse.Namespace, leading: Hosts | None = None, name: str | None = None
) -> Generator:
    prepare_jax()
    note_idle_accelerator()

    def given(*flags: str) -> dict[str, Any]:
        return {flag: getattr(arguments, flag) for flag in flags}

    of_the_first = {} if name else given("adapter", "chat", "variant")
    checkpoint = open_checkpoint(
        name or arguments.model, quantize=arguments.quantize, **of_the_first
    )
    if checkpoint.source.folder == DEMO_FOLDER:
        notice(DEMO_NOTICE)
    options = given("dtype", "mesh", "batch_size", "context_length")
    return Leader(checkpoint, leading, **options) if leading else Generator(checkpoint, **options)
