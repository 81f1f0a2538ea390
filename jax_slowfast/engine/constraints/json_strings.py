"""JSON strings as terminals of llguidance's Lark, with each character in any of its spellings.

With `plain`, a character is escaped only if it must be.
"""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import zip_longest

import numpy as np
from jaxtyping import Bool
from jsonschema_rs import ValidationError, validator_for

SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
SURROGATES = range(0xD800, 0xE000)
PLANE = 0x10000
"""Beyond the first plane, a character is escaped as a pair of surrogates."""
BEYOND_PLANE = r"[\x{10000}-\x{10ffff}]|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"

_PIECES = re.compile(
    r"""(?P<beyond> \(\?(?!:|P?<\w) | \\[1-9bBkAZz] | \\u[dD][89a-fA-F] )
      | (?P<group> \((?:\?:|\?P?<\w+>)? )
      | (?P<operator> [)|] )
      | (?P<repeat> [*+?] | \{\d+,?\d*\} ) \??
      | (?P<anchor> [$^] )
      | (?P<character> \[\^?(?:\\.|[^\]\\])*\] | \\[pP](?:\{[^}]*\}|\w)
                     | \\u\w{4} | \\x\w{2} | \\?. )""",
    re.VERBOSE | re.DOTALL,
)
"""Of a schema's pattern. No automaton follows look-around and the others that are `beyond`."""


def any_character() -> str:
    return "/" + _one_of(r"[\s\S]", plain=False) + "/"


def exactly(text: str, plain: bool = False) -> str:
    return f'/"{"".join(_spellings(character, plain) for character in text)}"/'


def of_length(least: int | None = None, most: int | None = None) -> str:
    """The grammar must define CHARACTER, as `any_character`."""
    repeat = f"{{{least or 0},{most or ''}}}" if least or most else "*"
    return '/""/' if most == 0 else f'(/"/ CHARACTER{repeat} /"/)'


def matching(pattern: str, plain: bool = False) -> str | None:
    """The strings in which the pattern is found, or None if no automaton can tell.

    The two quotes are the only ones that are not escaped, so they stand for the anchors.
    """
    parts, ignores_case, pattern = [], pattern.startswith("(?i)"), pattern.removeprefix("(?i)")
    # A quote can be matched only once, so ^(^a$)$ loses its outer anchors.
    pieces = [*_PIECES.finditer(re.sub(r"^\^(?=\((\?:)?\^)|(?<=\$\))\$$", "", pattern))]
    if any(piece["beyond"] for piece in pieces) or _repeats_an_anchor(pieces):
        return None
    for piece in pieces:
        if characters := piece["character"]:
            try:
                parts.append(_one_of(f"(?i:{characters})" if ignores_case else characters, plain))
            except ValidationError:
                return None
        else:
            parts.append(piece["operator"] or piece["repeat"] or ("(?:" if piece["group"] else '"'))
    return f'({of_length()} & ((/"/ CHARACTER*)? /(?:{"".join(parts)})/ (CHARACTER* /"/)?))'


def _repeats_an_anchor(pieces: Sequence[re.Match[str]]) -> bool:
    """Whether one way through a pattern may pass the same anchor twice."""
    passed: frozenset[str] = frozenset()
    groups = [(passed, passed)]  # What was passed before each open one, and in its earlier ways.
    for piece, following in zip_longest(pieces, pieces[1:]):
        before, earlier = groups[-1]
        if piece["anchor"] in passed:
            return True
        if piece["anchor"]:
            passed |= {piece["anchor"]}
        elif piece["group"]:
            groups.append((passed, passed))
        elif piece["operator"] == "|":
            passed, groups[-1] = before, (before, earlier | passed)
        elif piece["operator"] and groups[1:]:
            passed |= groups.pop()[1]
            if passed > before and following and following[0].startswith("{"):
                return True
    return False


def with_plain_escapes(text: str) -> str:
    """For JSON that may be cut off anywhere."""
    escapes = r"(\\u[0-9a-fA-F]{4})+|\\[^u]"
    return re.sub(escapes, lambda found: _plainly(json.loads(f'"{found[0]}"')), text)


def _plainly(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _spellings(character: str, plain: bool) -> str:
    if plain:
        return f"(?:{''.join(_literal(ord(c)) for c in _plainly(character))})"
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    ways = ["".join(rf"\\u(?i:{unit})" for unit in units)]
    if character in SHORT_ESCAPES:
        ways.append(rf"\\{_literal(ord(SHORT_ESCAPES[character]))}")
    if character >= " " and character not in '"\\':
        ways.append(_literal(ord(character)))
    return f"(?:{'|'.join(ways)})"


@lru_cache(maxsize=1024)
def _one_of(characters: str, plain: bool) -> str:
    """For a piece of a pattern that matches one character. Beyond the plane, it is all or none."""
    if len(characters) == 1 and characters != ".":
        return _spellings(characters, plain)
    allowed, goes_beyond = _members(characters)
    escaped = allowed & (np.arange(PLANE) < ord(" ")) if plain else allowed
    ways = [rf"\\u(?i:{_hexadecimal(escaped)})"] if escaped.any() else []
    ways += [rf"\\{_literal(ord(k))}" for c, k in SHORT_ESCAPES.items() if allowed[ord(c)]]
    allowed[[*range(ord(" ")), *b'"\\']] = False
    if allowed.any():
        ways.append(f"[{''.join(_ranges(allowed))}]")
    if goes_beyond:
        ways.append(BEYOND_PLANE)
    return f"(?:{'|'.join(ways)})" if ways else r"[^\s\S]"


def _members(characters: str) -> tuple[Bool[np.ndarray, " codes"], bool]:
    """A class's characters in the first plane, and whether it has any beyond.

    Dialects differ on those, so the validator is asked, about whole runs where it can be.
    """
    has_any = validator_for({"pattern": characters}).is_valid
    has_only = validator_for({"pattern": f"^(?:{characters})+$"}).is_valid
    allowed, runs = np.zeros(PLANE, bool), [(0, SURROGATES.start), (SURROGATES.stop, PLANE)]
    for start, stop in runs:
        if has_only(run := _code_points(0, PLANE)[start:stop]):
            allowed[start:stop] = True
        elif has_any(run) and len(run) > 1:
            runs += [(start, middle := (start + stop) // 2), (middle, stop)]
    return allowed, has_any(_code_points(PLANE, 17 * PLANE))


def _ranges(allowed: Bool[np.ndarray, " codes"]) -> Iterator[str]:
    edges = np.flatnonzero(np.diff(allowed, prepend=False, append=False))
    for start, end in edges.reshape(-1, 2).tolist():
        yield f"{_literal(start)}-{_literal(end - 1)}"


def _hexadecimal(allowed: Bool[np.ndarray, " codes"]) -> str:
    """The allowed indices, each with as many digits as the last index has."""
    if allowed.all():
        return "[0-9a-f]" * (len(allowed).bit_length() // 4)
    digits: dict[str, str] = {}
    for digit, part in enumerate(allowed.reshape(16, -1)):
        if part.any():
            rest = _hexadecimal(part)
            digits[rest] = f"{digits.get(rest, '')}{digit:x}"
    return f"(?:{'|'.join(f'[{first}]{rest}' for rest, first in digits.items())})"


def _literal(code: int) -> str:
    return rf"\x{{{code:x}}}"


@cache
def _code_points(start: int, stop: int) -> str:
    return "".join(map(chr, range(start, stop)))
