"""The `slowfast` command, which runs the subcommand that its first argument names."""

import importlib
import sys
from collections.abc import Sequence

import jax_slowfast
from jax_slowfast.cli import shell
from jax_slowfast.errors import InputError, suggestion

COMMANDS = {
    "generate": "answer a prompt, or a file of prompts",
    "chat": "hold a conversation in the terminal",
    "serve": "answer the OpenAI API, and show a chat page",
    "evaluate": "score benchmarks, and compare settings on them",
    "tune": "find the fastest settings within an accuracy budget",
    "bench": "time settings side by side",
    "convert": "write a checkpoint as a self-contained folder, in Orbax or safetensors",
}


def main() -> None:
    shell.exit_process(shell.exit_status(_dispatch, sys.argv[1:]))


def _dispatch(argv: Sequence[str]) -> int:
    name = argv[0] if argv else "--help"
    if name == "--version":
        print(jax_slowfast.__version__)
    elif name in ("-h", "--help"):
        print(f"usage: slowfast COMMAND [--help]\n\n{jax_slowfast.__doc__}\n")
        print("\n".join(f"  {command:10}{purpose}" for command, purpose in COMMANDS.items()))
    elif name in COMMANDS:
        return importlib.import_module(f"jax_slowfast.cli.{name}").main(argv[1:])
    else:
        raise InputError(
            f"{name!r} is not one of {', '.join(COMMANDS)}{suggestion(name, COMMANDS)}"
        )
    return 0


if __name__ == "__main__":
    main()
