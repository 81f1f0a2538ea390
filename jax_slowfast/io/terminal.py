"""Text on its way to a terminal."""

import re
import sys


def printable(text: str) -> str:
    """Spells out control characters, so that a terminal shows them and does not obey them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def notice(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def print_utf8(text: str) -> None:
    """To standard output, whatever the locale's encoding."""
    sys.stdout.buffer.write(text.encode(errors="replace"))
    sys.stdout.buffer.flush()
