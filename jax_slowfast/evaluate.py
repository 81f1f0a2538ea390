"""`python -m jax_slowfast.evaluate`, which is also `slowfast evaluate`."""

from jax_slowfast.cli import shell
from jax_slowfast.cli.evaluate import main

if __name__ == "__main__":
    shell.exit_process(main())
