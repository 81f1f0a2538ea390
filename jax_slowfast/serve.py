"""`python -m jax_slowfast.serve`, which is also `slowfast serve`."""

from jax_slowfast.cli import shell
from jax_slowfast.cli.serve import main

if __name__ == "__main__":
    shell.exit_process(main())
