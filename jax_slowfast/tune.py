"""`python -m jax_slowfast.tune`, which is also `slowfast tune`."""

from jax_slowfast.cli import shell
from jax_slowfast.cli.tune import main

if __name__ == "__main__":
    shell.exit_process(main())
