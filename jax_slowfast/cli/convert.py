"""Writes a checkpoint as a self-contained folder, with its config and tokenizer."""

import logging
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import current_thread, main_thread

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.checkpoint.writer import check_free, write
from jax_slowfast.cli import shell
from jax_slowfast.cli.flags import add_variant_flag
from jax_slowfast.io.terminal import notice


def main(argv: Sequence[str] | None = None) -> int:
    return shell.exit_status(_convert, argv)


def _convert(argv: Sequence[str] | None) -> int:
    parser = shell.Parser("convert", __doc__)
    add = parser.add_argument
    add("source", help="a hub id, a folder or gs:// path (published or converted), or demo")
    add("output", help="the folder to make, which may be a gs:// path")
    add(
        "--format",
        choices=["orbax", "safetensors"],
        default="orbax",
        help="safetensors is the family's published layout, for PyTorch too (default: orbax)",
    )
    add(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="(default: as the source stores them, and float32 where an adapter changes them)",
    )
    add("--quantize", choices=["int8"], help="store the layers' matrices in half the bytes")
    add("--adapter", help="a PEFT LoRA adapter to merge in: a hub id, a folder or gs:// path")
    add_variant_flag(parser)
    arguments = parser.parse(argv)

    check_free(arguments.output)  # Before any download.
    options = {name: getattr(arguments, name) for name in ("quantize", "adapter", "variant")}
    checkpoint = Checkpoint(arguments.source, **options)
    published = arguments.format == "safetensors"
    # Orbax logs the traceback of each write that fails, and then raises the error as well.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    with _sigterm_as_interrupt():
        write(checkpoint, arguments.output, dtype=arguments.dtype, published=published)
    notice(f"wrote {arguments.output}")
    return 0


@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """So that the half-written folder is removed. Only the main thread may handle signals."""
    if current_thread() is not main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
