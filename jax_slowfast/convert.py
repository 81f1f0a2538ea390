"""`python -m jax_slowfast.convert`, which is also `slowfast convert`."""

from jax_slowfast.cli import shell
from jax_slowfast.cli.convert import main

if __name__ == "__main__":
    shell.exit_process(main())
