"""A setting as a flag, for the commands and for a config's name that has flags after it."""

import argparse
import shlex
from typing import Any

from jax_slowfast.config.registry import OPTIONS, Names
from jax_slowfast.config.values import Values
from jax_slowfast.errors import InputError, suggestion


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def how_to_parse(values: Values) -> dict[str, Any]:
    """The keywords for argparse's `add_argument`."""
    if isinstance(values, Names):
        names = values.registry.classes
        return {"metavar": f"{{{','.join(names)}}}" if names else "NAME"}
    if values.metavar:
        return {"metavar": values.metavar}
    if values.item:
        return {"action": "append", "metavar": values.item}
    if values.kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if values.kind is None:
        return {"choices": values.words}
    return {"type": values.parse, "metavar": "N" if values.kind is int else "X"}


def settings_in(flags: str) -> dict[str, Any]:
    """Reads text such as "--threshold 0.5 --no-early-stop", with a shell's quotes."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name, option in OPTIONS.items():
        parser.add_argument(
            flag_for(name), default=argparse.SUPPRESS, **how_to_parse(option.values)
        )
    try:
        found, unknown = parser.parse_known_args(shlex.split(flags))
    except (argparse.ArgumentError, ValueError) as error:
        raise InputError(str(error)) from None
    if unknown:
        hint = suggestion(unknown[0].partition("=")[0], map(flag_for, OPTIONS))
        raise InputError(f"{unknown[0]} is no setting's flag{hint}")
    if not vars(found).get("json_schema", "{").lstrip().startswith("{"):
        raise InputError("--json-schema takes a file only as a flag of its own")
    return vars(found)
