"""`python -m jax_slowfast.chat`, which is also `slowfast chat`."""

from jax_slowfast.cli import shell
from jax_slowfast.cli.chat import build_parser, main

__all__ = ["build_parser", "main"]

if __name__ == "__main__":
    shell.exit_process(main())
