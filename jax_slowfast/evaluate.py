"""`python -m jax_slowfast.evaluate`, which is also `slowfast evaluate`."""

from jax_slowfast.cli import shell
from jax_slowfast.cli.evaluate import build_parser, main

__all__ = ["build_parser", "main"]

if __name__ == "__main__":
    shell.exit_process(main())
