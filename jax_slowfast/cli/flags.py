"""The flags for the input, the model and the settings, which every sampling command takes."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from jax_slowfast.checkpoint.source import DEMO
from jax_slowfast.cli.runtime import prepare_jax
from jax_slowfast.cli.shell import Parser
from jax_slowfast.config.flags import flag_for, how_to_parse
from jax_slowfast.config.plugins import load_plugin
from jax_slowfast.config.presets import ConfigName, chosen_settings, presets
from jax_slowfast.config.registry import OPTIONS
from jax_slowfast.config.settings import Settings
from jax_slowfast.decoding.resolve import Resolved
from jax_slowfast.errors import InputError
from jax_slowfast.io.files import readable
from jax_slowfast.io.text import expanded, read_json_object
from jax_slowfast.jobs.inputs import InputFile
from jax_slowfast.models.families import VARIANTS
from jax_slowfast.models.narrow.formats import ROUNDINGS

WHICH_DEFAULTS = (
    "With neither --config nor --sampler, a bidirectional model runs the preset named default, and "
    "flags go on top of it. The defaults below hold once either is given."
)
REPEATING_CONFIG = {
    "one": "",
    "many": "; repeat it to compare",
    "served": "; repeat it for requests to choose from "
    "(default: the model's own, with balanced and fast)",
}


def parse(build_parser: Callable[[], Parser], argv: Sequence[str] | None) -> argparse.Namespace:
    """Imports the plugins first, since their settings are flags too."""
    parser = build_parser()
    if not (plugins := parser.peek("--plugin", argv)):
        return parser.parse(argv)

    prepare_jax()  # A plugin may make an array, after which it would be too late.
    for plugin in dict.fromkeys(plugins):
        load_plugin(plugin)
    return build_parser().parse(argv)


def add_model_flags(
    parser: argparse.ArgumentParser, *, many_hosts: bool = True, many_models: bool = False
) -> None:
    group = parser.add_argument_group("model")
    add = group.add_argument
    parser.set_defaults(versus=[])
    add(
        "--model",
        default=DEMO,
        help="a hub id, a folder or gs:// path (published or converted), or demo (default: demo)",
    )
    if many_models:
        add(
            "--versus", action="append", metavar="MODEL", help="a model to compare with; repeatable"
        )
    add_variant_flag(group)
    add("--adapter", help="a PEFT LoRA adapter to merge in: a hub id, a folder or gs:// path")
    add("--chat", action="store_true", help="use a chat template whose markers are plain text")
    add(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="(default: bfloat16 on accelerators; on a CPU, float32 where it fits)",
    )
    add("--quantize", choices=ROUNDINGS, help="keep the layers' matrices in 8 or 4 bits")
    add(
        "--context-length",
        type=int,
        metavar="N",
        help="most tokens in a prompt with its response (default: the model's own)",
    )

    add = parser.add_argument_group("devices").add_argument
    add(
        "--batch-size",
        type=int,
        metavar="N",
        help="sequences in each replica (default: as many as fit, up to 32, or 8 on a CPU)",
    )
    add(
        "--mesh",
        metavar="data=N,model=M",
        help="N replicas of M devices each (default: as many replicas as fit)",
    )
    if not many_hosts:
        parser.set_defaults(distributed=False, coordinator=None, hosts=None, host_index=None)
        return
    add("--distributed", action="store_true", help="run on many hosts, with this command on each")
    add("--coordinator", metavar="ADDRESS:PORT", help="host 0 (default: ask the cluster)")
    add("--hosts", type=int, metavar="N", help="how many hosts there are, with --coordinator")
    add("--host-index", type=int, metavar="I", help="which host this is, with --coordinator")


def add_variant_flag(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--variant",
        choices=VARIANTS,
        help="which of two siblings with the same files this is (default: by its name)",
    )


def add_prompt_limit_flag(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--max-prompt-tokens",
        type=int,
        metavar="N",
        help="the longest prompt (default: as much of the context as memory allows)",
    )


def add_settings_flags(
    parser: argparse.ArgumentParser, *, configs: Literal["none", "one", "many", "served"] = "one"
) -> None:
    """One flag for each field of `Settings`, grouped by the sampler or cache that it belongs to."""
    about = None if configs == "none" else WHICH_DEFAULTS
    groups: dict[Any, Any] = {None: parser.add_argument_group("sampling", about)}
    groups[None].add_argument(
        "--plugin",
        action="append",
        metavar="FILE_OR_MODULE",
        help="Python code of yours to import, which registers samplers or processors; repeatable",
    )
    if configs != "none":
        groups[None].add_argument(
            "--config",
            type=ConfigName,
            action="store" if configs == "one" else "append",
            help=f"a JSON file of settings, or {', '.join(presets())}; flags override it, "
            'and may follow it in quotes, as in "balanced --threshold 0.5"'
            + REPEATING_CONFIG[configs],
        )
    for name, option in OPTIONS.items():
        if option.kind and not option.owners:
            continue
        flag = flag_for(name)
        title = f"with --{option.kind} {' or '.join(option.owners)}" if option.kind else None
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        default = "" if option.default is None else f" (default: {option.default})"
        text = option.help + default + ("; repeatable" if option.values.item else "")
        try:
            groups[title].add_argument(
                flag, help=text.replace("%", "%%"), **how_to_parse(option.values)
            )
        except argparse.ArgumentError:
            raise InputError(f"{flag} is taken: {option.owners[0]} needs another name") from None


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    # Only a flag may name a file: a row or a request never can. It is read once, as a config is.
    schema = vars(arguments).get("json_schema")
    if isinstance(schema, str) and not schema.lstrip().startswith("{"):
        arguments.json_schema = read_json_object(expanded(schema))
    return {name: value for name in OPTIONS if (value := vars(arguments).get(name)) is not None}


def settings_from(arguments: argparse.Namespace) -> Settings:
    return chosen_settings(arguments.config, given_settings(arguments))


def check_prompt_field(arguments: argparse.Namespace) -> None:
    if arguments.prompt_field and arguments.input is None:
        raise InputError("--prompt-field needs --input")


def input_file(
    arguments: argparse.Namespace,
    scratch: Path,
    stops: Sequence[str] | None = None,
    settings: Resolved | None = None,
) -> InputFile:
    """With `settings`, each row's own go on top of them."""
    name = "standard input" if arguments.input == "-" else arguments.input
    return InputFile(
        readable(arguments.input, scratch), name, arguments.prompt_field, stops, settings
    )
