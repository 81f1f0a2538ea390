"""`python -m jax_slowfast.chat`, which is also `slowfast chat`."""

from jax_slowfast.cli import shell
from jax_slowfast.cli.chat import main

if __name__ == "__main__":
    shell.exit_process(main())
