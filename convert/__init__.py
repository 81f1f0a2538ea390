"""Writes a checkpoint as a self-contained Orbax folder, with its config and tokenizer."""

from collections.abc import Sequence
from pathlib import Path

from jax_slowfast.commands import shell


def main(argv: Sequence[str] | None = None) -> int:
    return shell.exit_status(_convert, argv)


def _convert(argv: Sequence[str] | None) -> int:
    parser = shell.Parser("convert", __doc__)
    add = parser.add_argument
    add("source", help="a hub id, a published folder, a converted checkpoint, or demo")
    add("output", type=Path, help="the folder to make")
    add("--dtype", choices=["float32", "bfloat16"], help="(default: as the source stores them)")
    arguments = parser.parse(argv)

    from jax_slowfast.checkpoint.writer import convert

    convert(arguments.source, arguments.output, dtype=arguments.dtype)
    shell.notice(f"wrote {arguments.output}")
    return 0
