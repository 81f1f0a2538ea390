"""`python -m jax_slowfast.generate`, which is also `slowfast generate`."""

from jax_slowfast.cli import shell
from jax_slowfast.cli.generate import main

if __name__ == "__main__":
    shell.exit_process(main())
