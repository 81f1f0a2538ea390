"""Answers the OpenAI API with a model, and shows a chat page."""

import argparse
import logging
import os
import re
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec

from jax_slowfast.cli import flags, shell
from jax_slowfast.cli.launch import open_model
from jax_slowfast.config.values import COUNT, Values
from jax_slowfast.errors import InputError
from jax_slowfast.serving.model import ServedModel
from jax_slowfast.serving.presets import DEFAULT, extra_settings, served_settings

KEY_VARIABLE = "SLOWFAST_API_KEY"


def build_parser() -> shell.Parser:
    parser = shell.Parser("serve", __doc__)
    group = parser.add_argument_group("server")
    add = group.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8000, help="0 takes any that is free (default: 8000)")
    add("--api-key", metavar="KEY", help=f"what requests must send (default: ${KEY_VARIABLE})")
    add("--served-model-name", metavar="NAME", help="its name in the API (default: --model)")
    add(
        "--max-queue",
        type=int,
        default=1024,
        metavar="N",
        help="most answers that are running or waiting (default: 1024)",
    )
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="a web site whose pages may call the API, or * for any; repeatable (default: none)",
    )
    add(
        "--log-level",
        choices=["debug", "info", "warning", "error"],
        default="info",
        help="info has a line for each request, and debug adds the probes (default: info)",
    )
    flags.add_prompt_limit_flag(group)
    flags.add_model_flags(parser, many_hosts=False)
    flags.add_settings_flags(parser, configs="served")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return shell.exit_status(_serve, argv)


def _serve(argv: Sequence[str] | None) -> int:
    arguments = flags.parse(build_parser, argv)
    if not all(map(find_spec, ("starlette", "uvicorn", "prometheus_client"))):
        raise InputError("serve needs the serve extra: in the clone, run pip install '.[serve]'")
    Values(int, 0, 2**16 - 1).check("--port", arguments.port)
    COUNT.check("--max-queue", arguments.max_queue)
    origins = [origin.rstrip("/").lower() for origin in arguments.allow_origin]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            example = "such as https://example.com or http://localhost:3000"
            raise InputError(f"--allow-origin must be * or an origin {example}, not {origin!r}")
    logging.getLogger("jax_slowfast").setLevel(arguments.log_level.upper())
    if arguments.api_key is None:
        arguments.api_key = os.environ.get(KEY_VARIABLE)
    # An empty key is most likely a variable that was never set, and must not mean no key.
    if arguments.api_key is not None and not re.fullmatch(r"[!-~]+", arguments.api_key):
        raise InputError(f"--api-key or {KEY_VARIABLE} must be ASCII with no spaces, and not empty")

    from jax_slowfast.serving.server import serve  # It needs the serve extra.

    serve(
        partial(_load, arguments),
        host=arguments.host,
        port=arguments.port,
        api_key=arguments.api_key,
        max_queue=arguments.max_queue,
        origins=origins,
    )
    return 0


def _load(arguments: argparse.Namespace) -> ServedModel:
    generator = open_model(arguments)
    chosen = served_settings(generator, arguments.config or [], flags.given_settings(arguments))
    return ServedModel(
        generator,
        chosen,
        {} if arguments.config else extra_settings(generator, chosen[DEFAULT]),
        name=arguments.served_model_name,
        max_prompt_tokens=arguments.max_prompt_tokens,
    )
