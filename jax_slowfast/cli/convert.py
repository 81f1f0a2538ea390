"""Writes a checkpoint as a self-contained folder, with its config and tokenizer."""

import logging
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import current_thread, main_thread

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.checkpoint.to_diffusion import to_diffusion
from jax_slowfast.checkpoint.writer import check_free, write
from jax_slowfast.cli import shell
from jax_slowfast.cli.flags import add_variant_flag
from jax_slowfast.errors import InputError
from jax_slowfast.io.terminal import notice
from jax_slowfast.models.narrow.formats import ROUNDINGS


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
    add("--quantize", choices=ROUNDINGS, help="store the layers' matrices in 8 or 4 bits")
    add("--adapter", help="a PEFT LoRA adapter to merge in: a hub id, a folder or gs:// path")
    add_variant_flag(parser)
    add(
        "--to-diffusion",
        action="store_true",
        help="make an autoregressive model bidirectional, with a new mask token, for you to train",
    )
    add("--shifted", action="store_true", help="keep its logits one position ahead, as Dream does")
    arguments = parser.parse(argv)
    if arguments.shifted and not arguments.to_diffusion:
        raise InputError("--shifted needs --to-diffusion")

    check_free(arguments.output)  # Before any download.
    options = {"adapter": arguments.adapter, "variant": arguments.variant}
    published = arguments.format == "safetensors"
    # Orbax logs the traceback of each write that fails, and then raises the error as well.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    with _sigterm_as_interrupt(), tempfile.TemporaryDirectory() as scratch:
        if arguments.to_diffusion:
            source, shifted = Checkpoint(arguments.source, **options), arguments.shifted
            checkpoint = to_diffusion(
                source, Path(scratch), shifted=shifted, quantize=arguments.quantize
            )
        else:
            checkpoint = Checkpoint(arguments.source, quantize=arguments.quantize, **options)
        write(checkpoint, arguments.output, dtype=arguments.dtype, published=published)
    notice(f"wrote {arguments.output}")
    if arguments.to_diffusion:
        notice("note: it has never seen a mask, so train it first, as examples/finetune.py does")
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
