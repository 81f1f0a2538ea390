"""Writes a checkpoint as a self-contained Orbax folder, with its config and tokenizer."""

from collections.abc import Sequence

from jax_slowfast.cli import shell
from jax_slowfast.io.terminal import notice


def main(argv: Sequence[str] | None = None) -> int:
    return shell.exit_status(_convert, argv)


def _convert(argv: Sequence[str] | None) -> int:
    parser = shell.Parser("convert", __doc__)
    add = parser.add_argument
    add("source", help="a hub id, a folder or gs:// path (published or converted), or demo")
    add("output", help="the folder to make, which may be a gs:// path")
    add(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="(default: as the source stores them, and float32 where an adapter changes them)",
    )
    add("--quantize", choices=["int8"], help="store the layers' matrices in half the bytes")
    add("--adapter", help="a PEFT LoRA adapter to merge in: a hub id, a folder or gs:// path")
    arguments = parser.parse(argv)

    from jax_slowfast.checkpoint.writer import convert

    options = {name: getattr(arguments, name) for name in ("dtype", "quantize", "adapter")}
    convert(arguments.source, arguments.output, **options)
    notice(f"wrote {arguments.output}")
    return 0
