"""`python -m jax_slowfast.bench`, which is also `slowfast bench`."""

from jax_slowfast.cli import shell
from jax_slowfast.cli.bench import build_parser, main

__all__ = ["build_parser", "main"]

if __name__ == "__main__":
    shell.exit_process(main())
