"""The errors for mistakes that a user can put right."""

import difflib
from collections.abc import Iterable

LENGTH_LIMITS = ("max_new_tokens", "max_tokens", "max_completion_tokens", "max_gen_toks")
"""What other libraries call `gen_length`."""
OTHER_NAMES = {
    **dict.fromkeys([*LENGTH_LIMITS, "max_length"], "gen_length"),
    "do_sample": "temperature",
    "guidance_scale": "cfg_scale",
    "block_size": "block_length",
    **dict.fromkeys(["remasking", "alg"], "confidence"),
}


class InputError(ValueError):
    """A bad setting, file, request or checkpoint. The message names the cause."""

    code: str | None = None
    """What a failed result and the server call this kind of error."""

    def __init__(self, message: object = "", field: str | None = None) -> None:
        """`field` is that of a row, config or request which is at fault, if that is known."""
        super().__init__(message)
        self.field = field


class PromptTooLong(InputError):
    code = "context_length_exceeded"

    def __str__(self) -> str:
        return f"the prompt is too long: {super().__str__()}"


class InvalidAnswer(InputError):
    """It kept to the grammar, but not to a part of its schema that only the validator checks."""

    code = "invalid_answer"


class DeadEnd(InputError):
    """An answer has come to where its regex or schema, with the other settings, leaves no token."""

    code = "constraint_dead_end"


class Unsupported(InputError):
    """A setting that would make sense on another kind of model, and not on this one."""


class Conflict(InputError):
    """Settings that could not go together on any model."""

    def __init__(self, message: str, *names: str) -> None:
        super().__init__(message)
        self.names = names


def suggestion(word: str, known: Iterable[str]) -> str:
    """A "did you mean" to end a message with, or nothing where no known word is close."""
    if ours := OTHER_NAMES.get(word.removeprefix("--").replace("-", "_")):
        word = f"--{ours.replace('_', '-')}" if word.startswith("--") else ours
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def is_out_of_memory(error: Exception) -> bool:
    """XLA raises several types for it, so only its words tell."""
    signs = ("RESOURCE_EXHAUSTED", "Out of memory", "std::bad_alloc")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
