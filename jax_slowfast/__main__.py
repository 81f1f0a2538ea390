"""The `slowfast` command."""

from jax_slowfast.cli.dispatch import main

if __name__ == "__main__":
    main()
