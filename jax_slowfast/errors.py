"""The error for mistakes that a user can put right."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A bad setting, file, request or checkpoint. The message names the cause."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A "did you mean" to end a message with, or nothing where no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""
