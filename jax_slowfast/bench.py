"""`python -m jax_slowfast.bench`, which is also `slowfast bench`."""

from jax_slowfast.cli import shell
from jax_slowfast.cli.bench import main

if __name__ == "__main__":
    shell.exit_process(main())
