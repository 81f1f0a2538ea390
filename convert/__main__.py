"""In a clone, `python -m convert` is `slowfast convert`."""

from jax_slowfast.cli import shell
from jax_slowfast.cli.convert import main

shell.exit_process(main())
