"""`python -m jax_slowfast.generate`, which is also `slowfast generate`."""

from jax_slowfast.cli import shell
from jax_slowfast.cli.generate import build_parser, main

__all__ = ["build_parser", "main"]

if __name__ == "__main__":
    shell.exit_process(main())
