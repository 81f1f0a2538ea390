"""The JSON numbers within a range, as terminals of llguidance's Lark.

A terminal may join regexes with `&` and `~`, so a range is "above this, and not above that".
"""

from collections.abc import Iterable, Iterator
from decimal import Context, Decimal
from fractions import Fraction
from typing import NamedTuple

MOST_WHOLE, MOST_DECIMALS = 80, 24
"""Digits on each side of the point. Without a limit, a model could add zeros for ever."""
MOST_FRACTIONS = 1000
"""Up to so many, the fractions that a `multipleOf` allows are listed."""
WHOLE = "/0|[1-9][0-9]*/"
DECIMAL = r"/(0|[1-9][0-9]*)(\.[0-9]+)?/"
INFINITY = Decimal("inf")
_EXACT = Context(prec=10_000)


class Range(NamedTuple):
    low: Decimal = -INFINITY
    high: Decimal = INFINITY
    excludes_low: bool = False
    excludes_high: bool = False

    @property
    def is_empty(self) -> bool:
        is_open = self.excludes_low or self.excludes_high
        return self.low > self.high or (self.low == self.high and is_open)

    def within(self, other: "Range") -> "Range":
        low, excludes_low = max((r.low, r.excludes_low) for r in (self, other))
        high, includes_high = min((r.high, not r.excludes_high) for r in (self, other))
        return Range(low, high, excludes_low, not includes_high)

    def shifted(self, places: int) -> "Range":
        low, high = (bound.scaleb(places, _EXACT) for bound in (self.low, self.high))
        return self._replace(low=low, high=high)

    def sides(self) -> Iterator[tuple[str, "Range"]]:
        """Each sign that it has, with the range of the sizes under that sign."""
        low, high = self.high.copy_negate(), self.low.copy_negate()
        mirrored = Range(low, high, self.excludes_high, self.excludes_low)
        if not (sizes := self.within(Range(Decimal(0)))).is_empty:
            yield "", sizes
        # Once its minus sign stands, a -0.0 that was refused would become another number.
        if self.low < 0 and not (sizes := mirrored.within(Range(Decimal(0)))).is_empty:
            yield "-", sizes


def integers(values: Range) -> str:
    """In digits alone, since many programs refuse 3.0 for an integer."""
    return any_of(_signed(sign, _between(WHOLE, sizes)) for sign, sizes in values.sides())


def numbers(values: Range, step: Decimal | None = None) -> str:
    """With a `step`, only those whose fraction a multiple of it can have."""

    def spellings(sizes: Range) -> list[str]:
        if step:
            return [f"({_between(DECIMAL, sizes)} & /[0-9]+{_fractions(step)}/)"]
        return [_between(DECIMAL, sizes), *_with_exponents(sizes)]

    return any_of(_signed(sign, any_of(spellings(sizes))) for sign, sizes in values.sides())


def any_number() -> str:
    """Only here may an exponent follow any digits."""
    return f"/-?/ {_between(DECIMAL, Range(Decimal(0)))} /([eE][+-]?([0-2]?[0-9]{{1,2}}|30[0-8]))?/"


def any_of(terminals: Iterable[str]) -> str:
    return f"({' | '.join(terminals)})"


def _signed(sign: str, digits: str) -> str:
    return f'"{sign}" {digits}' if sign else digits


def _between(form: str, sizes: Range) -> str:
    """The numbers of this form, which has no sign, that lie in the range."""
    whole, _, fraction = _digits(sizes.low).partition(".")
    digits, decimals = max(MOST_WHOLE, len(whole) + 1), max(MOST_DECIMALS, len(fraction) + 1)
    parts = [form, rf"/[0-9]{{1,{digits}}}(\.[0-9]{{1,{decimals}}})?/"]
    if sizes.low or sizes.excludes_low:
        parts.append(_above(sizes.low, or_equal=not sizes.excludes_low))
    if sizes.high < 10**digits:
        parts.append(f"~{_above(sizes.high, or_equal=sizes.excludes_high)}")
    return f"({' & '.join(parts)})"


def _above(bound: Decimal, *, or_equal: bool) -> str:
    """It is only right for texts that are numbers without a sign or leading zeros."""
    whole, _, fraction = _digits(bound).partition(".")
    text = f"{whole}.{fraction}"
    ways = [f"[0-9]{{{len(whole) + 1}}}.*", f"{text}0*[1-9].*"]
    for place, digit in enumerate(text):
        if digit not in ".9":  # The first digit that differs is higher.
            rest = f"[0-9]{{{len(whole) - place - 1}}}" if place < len(whole) else ""
            ways.append(f"{text[:place]}[{int(digit) + 1}-9]{rest}.*")
    if or_equal:
        ways += [f"{text}0*"] if fraction else [whole, f"{text}0*"]
    return "/" + "|".join(way.replace(".", r"\.").replace(r"\.*", ".*") for way in ways) + "/"


def _digits(bound: Decimal) -> str:
    return f"{bound.copy_abs().normalize(_EXACT):f}"


def _with_exponents(sizes: Range) -> Iterator[str]:
    """One digit before the point, as in 1e-05. Otherwise any digits could begin any number."""
    sizes = sizes.within(Range(Decimal("1e-308"), Decimal("1.7976931348623157e308")))
    if sizes.is_empty:
        return
    first, last = sizes.low.adjusted(), sizes.high.adjusted()
    leading = Range(Decimal(1), Decimal(10), excludes_high=True)
    for low, high in dict.fromkeys([(first, first), (first + 1, last - 1), (last, last)]):
        # Between the first power of ten and the last, every mantissa is in the range.
        if low <= high and not (mantissas := sizes.shifted(-low).within(leading)).is_empty:
            exponents = (
                f"/{sign or '[+]?'}0?/ {_between(WHOLE, powers)}"
                for sign, powers in Range(Decimal(low), Decimal(high)).sides()
            )
            yield f"{_between(DECIMAL, mantissas)} /[eE]/ {any_of(exponents)}"


def _fractions(step: Decimal) -> str:
    """A regex for all that follows the whole part of a multiple."""
    count, places = Fraction(step).denominator, len(_digits(step).partition(".")[2])
    if count > MOST_FRACTIONS or count == 10**places:
        return rf"(\.[0-9]{{1,{places}}}0*)?"
    endings = (f"{n * 10**places // count:0{places}}".rstrip("0") for n in range(count))
    return rf"(\.({'|'.join(ending or '0' for ending in endings)})0*)?"
