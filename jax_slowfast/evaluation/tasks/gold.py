"""Reads a local row's gold answer as the hub would spell it, and tells if it could ever match."""

import re
from collections.abc import Callable, Mapping
from string import ascii_uppercase
from typing import Any, NamedTuple


class Gold(NamedTuple):
    field: str
    tidy: Callable[[str], str]
    can_match: Callable[[str, Mapping[str, Any]], object]
    """Takes the tidied answer and its row."""
    form: str


def _spaced(answer: str) -> str:
    """A spreadsheet may also have saved 11 as 11.0 or 011."""
    spaced = re.sub(r"####\s*", "#### ", answer.strip())
    return re.sub(r"(^|#### )(-?)0*([0-9][0-9,]*)(\.0+)?$", r"\1\2\3", spaced)


def _marked(answer: str) -> str:
    return f"#### {tidy}" if (tidy := _spaced(answer)).isdecimal() else tidy


def _ends_in_a_number(answer: str, _: object) -> object:
    return re.fullmatch(r"-?[$0-9.,]*[0-9][$0-9.,]*", answer.rpartition("#### ")[2])


def _is_an_option(answer: str, row: Mapping[str, Any]) -> bool:
    return answer in list(ascii_uppercase[: len(row["options"])])


NUMBER = Gold("answer", _spaced, _ends_in_a_number, "a number, alone or after ####")
MARKED = Gold("answer", _marked, lambda text, _: re.search(r"#### \d", text), "#### and a number")
SOLUTION = Gold(
    "answer", _marked, lambda text, _: re.search(r"\S\s+#### \d+$", text), "a whole solution"
)
BOXED = Gold("solution", str, lambda text, _: re.search(r"\\(boxed|fbox)", text), "in \\boxed{}")
LETTER = Gold("answer", lambda text: text.strip().upper(), _is_an_option, "an option's letter")
LINE = Gold("target", str.strip, lambda text, _: text and "\n" not in text, "one line of text")
