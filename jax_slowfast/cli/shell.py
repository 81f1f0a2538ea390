"""What every command does alike: parse flags, print the log, and exit with a status."""

import argparse
import gc
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

from tqdm import tqdm

from jax_slowfast.errors import InputError, is_out_of_memory, suggestion
from jax_slowfast.io import locks
from jax_slowfast.io.terminal import notice

SOME_ROWS_FAILED, NOTHING_RAN, INTERRUPTED, BROKEN_PIPE = 1, 2, 130, 141
OUT_OF_MEMORY = (
    "close other programs that use the device, or try a smaller --batch-size or --gen-length, "
    "--dtype bfloat16, or --quantize int8 or int4"
)


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, with a suggestion for a misspelt flag."""

    def __init__(self, command: str, description: str | None, **options: Any) -> None:
        super().__init__(
            f"slowfast {command}", description=description, allow_abbrev=False, **options
        )

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        arguments, unknown = self.parse_known_args(argv)
        if unknown:
            hint = suggestion(unknown[0].partition("=")[0], self._option_string_actions)
            self.error(f"unknown argument {unknown[0]}{hint}")
        return arguments

    def peek(self, flag: str, argv: Sequence[str] | None) -> list[str]:
        """A repeatable flag's values, before the flags that depend on them are known."""
        lenient = Parser("", None, add_help=False)
        # It knows the other flags too, so that the value of one is never taken for this flag.
        for name, action in self._option_string_actions.items():
            if action.nargs != 0:
                lenient.add_argument(name, action="append", dest=name, default=[])
        return getattr(lenient.parse_known_args(argv)[0], flag)

    def error(self, message: str) -> NoReturn:
        if message.endswith("expected one argument"):  # argparse gives only its message.
            message += "; join a value that starts with - to its flag with ="
        raise InputError(message)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A terminal's progress bar moves down, and is not cut in two.
        with tqdm.external_write_mode(sys.stderr) if sys.stderr.isatty() else nullcontext():
            notice(f"note: {record.getMessage()}")


def _show_log() -> None:
    """Prints what the library logs, such as that it is compiling, as notices."""
    log = logging.getLogger("jax_slowfast")
    log.handlers, log.propagate = [_Notices()], False
    log.setLevel(logging.INFO)


def exit_status(command: Callable[..., int], *arguments: Any) -> int:
    """Runs a command, and turns a user's mistake or interruption into one line and a status."""
    # transformers would warn that PyTorch is missing, and that it does not know these models.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # The hub's client would warn of each optional file that a checkpoint lacks.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # At its default threshold, the garbage collector takes a fifth of the start-up time.
    gc.set_threshold(100_000)
    _show_log()
    try:
        with locks.HELD:
            return command(*arguments)
    except InputError as error:
        notice(f"error: {error}")
        return NOTHING_RAN
    except BrokenPipeError:
        return BROKEN_PIPE
    except OSError as error:
        notice(f"error: {error}")
        return NOTHING_RAN
    except KeyboardInterrupt:
        notice("interrupted")
        return INTERRUPTED
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0][:200] or "on the host"
        notice(f"error: out of memory ({cause}): {OUT_OF_MEMORY}")
        return NOTHING_RAN


def exit_process(status: int) -> NoReturn:
    """Ends the process, without waiting for a compiled loop or a write that was interrupted."""
    if status in (INTERRUPTED, BROKEN_PIPE):
        os._exit(status)
    gc.freeze()  # Skips the last garbage collection, which would visit every object.
    sys.exit(status)
