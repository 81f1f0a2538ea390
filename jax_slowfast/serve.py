"""`python -m jax_slowfast.serve`, which is also `slowfast serve`."""

from jax_slowfast.cli import shell
from jax_slowfast.cli.serve import build_parser, main

__all__ = ["build_parser", "main"]

if __name__ == "__main__":
    shell.exit_process(main())
