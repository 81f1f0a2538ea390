"""A JSON Schema as a grammar in llguidance's Lark, which lets the valid answers through.

llguidance's own translation fixes the order of properties, and misreads some numbers and escapes.
This one starts from the validator's canonical form, in which `allOf`, `not` and `if` are mostly
worked out. What a grammar cannot express is let through as well, for the validator to judge.

A model that is kept from its own words takes any way out: it spells a key in escapes, or makes up
properties for ever. So a position that is forced follows a second, *steering* grammar, which has
plain spellings alone, and no unnamed property in an object that names some.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import reduce
from itertools import pairwise
from typing import Any

from jsonschema_rs import CanonicalSchema, canonicalize, is_valid
from jsonschema_rs import canonical as views
from llguidance import LLMatcher

from jax_slowfast.engine.constraints import json_strings as strings
from jax_slowfast.engine.constraints.json_numbers import (
    INFINITY,
    Range,
    any_number,
    any_of,
    integers,
    numbers,
)
from jax_slowfast.engine.constraints.json_objects import WRITTEN, Member, Members, object_rules
from jax_slowfast.errors import InputError

MOST_RULES = 4000
LARGEST_STEP = 10_000
"""Of a `multipleOf` that the automaton follows. It takes a state for each remainder."""
# White space is bounded, since a model that is kept from its own words may write nothing else.
SPACE = r"(?:[ \t]|\r?\n[ \t]{0,32})?"
PUNCTUATION = {
    "AROUND": r"(?:[ \t]|\r?\n){1,2}",
    "COMMA": f"{SPACE},{SPACE}",
    "COLON": f"{SPACE}:{SPACE}",
    "OPEN_ARRAY": rf"\[{SPACE}",
    "CLOSE_ARRAY": rf"{SPACE}\]",
    "OPEN_OBJECT": rf"\{{{SPACE}",
    "CLOSE_OBJECT": rf"{SPACE}\}}",
}
LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
LEAP_DAYS = f"^(({LEAP_YEAR})-|....-([^0]|0[^2]|02-[^2]|02-2[^9]))"
LEAP_SECONDS = r"(:[0-5][0-9][.Zz+-]|23:59:60(\.[0-9]+)?([Zz]|[+-]00:00))"
MAPPED_IPV4 = (
    "^::([fF]{4}:)?" + r"\.".join(["(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"] * 4) + "$"
)
FORMATS = {
    **dict.fromkeys(["duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"]),
    **{"date": LEAP_DAYS, "time": LEAP_SECONDS, "date-time": f"{LEAP_DAYS}.*{LEAP_SECONDS}"},
}
"""Those that llguidance knows, with a pattern for what it leaves unchecked."""


def json_grammar(schema: CanonicalSchema, *, steers: bool = False) -> str:
    return GrammarWriter(schema, steers).grammar()


def for_steering(text: str) -> Iterator[str]:
    """The start of an answer in the forms that the steering grammar may take, the strictest first.

    That grammar lets any key stand if it is marked. The last string may be a key too.
    """
    text = strings.with_plain_escapes(text)
    found = [*re.finditer(r'(\s*,\s*)?("(?:[^"\\]|\\.?)*"?)(\s*:)?', text)]
    keys = [string for string in found if string[3]]
    for marked in (keys, [*keys, *found[-1:]]):
        places = sorted({place for key in marked for place in (key.start(), key.start(2))})
        yield WRITTEN.join(text[a:b] for a, b in pairwise([0, *places, len(text)]))


class GrammarWriter:
    """Gives each schema a rule. They wait in a list, since references may go round."""

    def __init__(self, root: CanonicalSchema, steers: bool) -> None:
        self._steers = steers
        self._root, self._anything = root, canonicalize(True)
        self._lines = [f"{name}: /{pattern}/" for name, pattern in PUNCTUATION.items()]
        self._lines.append(f"CHARACTER: {strings.any_character()}")
        self._rules: dict[CanonicalSchema, str] = {}
        self._waiting: list[CanonicalSchema] = []
        self._defined: dict[str, str] = {}

    def grammar(self, *, padded: bool = True) -> str:
        around = " AROUND?" if padded else ""
        start = f"start:{around} {self._rule(self._root)}{around}"
        for schema in self._waiting:
            ways = " | ".join(self._ways(schema)) or self._terminal(r"/[^\s\S]/")
            self._lines.append(f"{self._rules[schema]}: {ways}")
        return "\n".join([start, *self._lines])

    def _rule(self, schema: CanonicalSchema | None) -> str:
        schema = self._resolved(schema or self._anything)
        if schema not in self._rules:
            if len(self._rules) >= MOST_RULES:
                raise InputError(f"its cases come to over {MOST_RULES:,}")
            self._rules[schema] = f"value{len(self._rules)}"
            self._waiting.append(schema)
        return self._rules[schema]

    def _define(self, kind: str, body: str) -> str:
        if body not in self._defined:
            self._defined[body] = f"{kind}{len(self._defined)}"
            self._lines.append(f"{self._defined[body]}: {body}")
        return self._defined[body]

    def _terminal(self, body: str) -> str:
        return self._define("TERMINAL", body)

    def _resolved(self, schema: CanonicalSchema) -> CanonicalSchema:
        seen = set()
        while isinstance(view := schema.view(), views.ReferenceView) and view.uri not in seen:
            seen.add(view.uri)
            schema = schema.definition(view.uri) or self._anything
        return schema

    def _ways(self, schema: CanonicalSchema) -> Iterator[str]:
        """The alternatives of a schema's rule."""
        match view := schema.view():
            case views.FalseView():
                return
            case views.AnyOfView(cases) | views.OneOfView(cases):
                yield from map(self._rule, cases)
            case views.AllOfView(parts):
                yield from map(self._rule, self._cases_of_all(schema, parts))
            case views.TypedGroupView(_, body):
                yield self._rule(body)
            case views.ConstView() | views.EnumView():
                yield from self._constants(_listed(schema))
            case views.StringView():
                yield self._string(view)
            case views.IntegerView() | views.NumberView():
                yield self._number(view)
            case views.ArrayView():
                yield self._array(
                    view.prefix_items, view.items, view.min_items, reachable(view.max_items)
                )
            case views.ObjectView():
                yield self._object(view)
            case views.MultiTypeView(kinds):
                yield from map(self._any_of_kind, kinds)
            case _:
                kinds = ["null", "boolean", "number", "string", "array", "object"]
                yield from map(self._any_of_kind, kinds)

    def _cases_of_all(
        self, schema: CanonicalSchema, parts: Sequence[CanonicalSchema]
    ) -> list[CanonicalSchema]:
        """The canonical form leaves an `allOf` standing around a reference, `oneOf` or `not`."""
        parts = [self._resolved(part) for part in parts]
        for part in parts:
            if isinstance(view := part.view(), views.OneOfView):
                others = [other for other in parts if other != part]
                return [reduce(_both, others, self._resolved(case)) for case in view.branches]
        parts = [part for part in parts if not isinstance(part.view(), views.NotView)]
        merged = reduce(_both, parts) if parts else self._anything
        return parts[:1] if merged == schema else [merged]

    def _any_of_kind(self, kind: str) -> str:
        if kind == "array":
            return self._array([], None, None, None)
        if kind == "object":
            member = Member(self._terminal(strings.of_length()), self._rule(None))
            return self._members(Members(others=[member]))
        bodies = {
            "null": '"null"',
            "boolean": '"true" | "false"',
            "integer": integers(Range()),
            "number": any_number(),
            "string": strings.of_length(),
        }
        return self._terminal(bodies[kind])

    def _constants(self, values: Sequence[Any]) -> Iterator[str]:
        # Beside 1.5, a 1.0 that was refused at its last digit would become that other number.
        if any(isinstance(value, float) for value in values):
            values = [Decimal(value) if type(value) is int else value for value in values]
        if scalars := [_scalar(v, self._steers) for v in values if not isinstance(v, list | dict)]:
            yield self._terminal(any_of(scalars))
        for value in values:
            if isinstance(value, list):
                items = [canonicalize({"const": item}) for item in value]
                yield self._array(items, None, len(items), len(items))
            elif isinstance(value, dict):
                members = [self._member(k, canonicalize({"const": v})) for k, v in value.items()]
                yield self._members(Members(required=members))

    def _string(self, view: views.StringView) -> str:
        name = next((name for name in view.formats if name in FORMATS), None)
        if not name:
            return self._terminal(_text(view, self._steers))
        patterns = [{"pattern": p} for p in filter(None, [FORMATS[name], *view.patterns])]
        lengths = {"minLength": view.min_length, "maxLength": reachable(view.max_length)}
        usual = self._by_llguidance(type="string", format=name, allOf=patterns or None, **lengths)
        if usual is None:
            return self._terminal(_text(view, self._steers))
        if name == "ipv6":  # llguidance lacks this form.
            return f"{usual} | {self._terminal(f'{_text(view)} & {strings.matching(MAPPED_IPV4)}')}"
        return usual

    def _number(self, view: views.IntegerView | views.NumberView) -> str:
        low = -INFINITY if view.minimum is None else Decimal(str(view.minimum))
        high = INFINITY if view.maximum is None else Decimal(str(view.maximum))
        steps = [Decimal(str(step)) for step in view.multiple_of]
        if isinstance(view, views.NumberView):
            values = Range(low, high, view.exclusive_minimum, view.exclusive_maximum)
            return self._terminal(numbers(values, max(steps, default=None)))
        step = math.lcm(*(step.as_integer_ratio()[0] for step in steps))
        fits_a_float = max(abs(view.minimum or 0), abs(view.maximum or 0)) <= 2**53
        limits = {"minimum": view.minimum, "maximum": view.maximum}
        is_small = 1 < step <= LARGEST_STEP and fits_a_float
        multiples = is_small and self._by_llguidance(type="integer", multipleOf=step, **limits)
        return multiples or self._terminal(integers(Range(low, high)))

    def _by_llguidance(self, **keywords: Any) -> str | None:
        """A rule for a schema of one string or number, unless llguidance refuses it."""
        schema = {name: value for name, value in keywords.items() if value is not None}
        body = f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"
        is_refused = body not in self._defined and LLMatcher.validate_grammar(f"start: {body}")
        return None if is_refused else self._define("simple", body)

    def _array(
        self,
        first: Sequence[CanonicalSchema],
        others: CanonicalSchema | None,
        least: int | None,
        most: int | None,
    ) -> str:
        if most == 0:
            return "OPEN_ARRAY CLOSE_ARRAY"
        least, items = least or 0, [*map(self._rule, first[:most])] or [self._rule(others)]
        rest = ""
        if most is None or most > len(items):
            counts = f"{max(0, least - len(items))},{'' if most is None else most - len(items)}"
            rest = f"(COMMA {self._rule(others)}){{{counts}}}"
        for place, item in reversed([*enumerate(items)]):
            rest = self._define("items", f"{'COMMA ' if place else ''}{item} {rest}")
            rest += "?" if place >= least else ""
        return f"OPEN_ARRAY {rest} CLOSE_ARRAY"

    def _object(self, view: views.ObjectView) -> str:
        keys = self._names(view)
        listed, patterns = _listed(keys) if keys else [], view.pattern_properties

        def value_of(name: str) -> CanonicalSchema | None:
            matched = (patterns[p] for p in patterns if is_valid({"pattern": p}, name))
            return view.properties.get(name) or next(matched, view.additional_properties)

        values = {name: value_of(name) for name in [*view.required, *view.properties, *listed]}
        named = {name: self._member(name, v) for name, v in values.items() if _can_be(v)}
        required = [named.pop(name) for name in view.required if name in named]
        others = [] if listed else self._others(view, [*values])
        counts = view.min_properties or 0, view.max_properties
        return self._members(Members(required, [*named.values()], others, *counts))

    def _names(self, view: views.ObjectView) -> CanonicalSchema | None:
        """Its `propertyNames`. The canonical form puts a reference there inside an `allOf`."""
        keys = view.property_names and self._resolved(view.property_names)
        if keys and isinstance(both := keys.view(), views.AllOfView):
            return reduce(_both, map(self._resolved, both.branches))
        return keys

    def _others(self, view: views.ObjectView, names: Sequence[str]) -> list[Member]:
        """The kinds of property that an object may have besides those with these names."""
        keys, patterns = self._names(view), view.pattern_properties
        if not _can_be(keys):
            return []
        unnamed = " & ".join([_keys(keys), *(f"~{strings.exactly(name)}" for name in names)])
        found = {pattern: strings.matching(pattern) for pattern in patterns}
        kinds = [(f" & {found[p]}" if found[p] else "", patterns[p]) for p in patterns]
        unmatched = "".join(f" & ~{key}" for key in found.values() if key)
        return [
            Member(self._terminal(unnamed + key), self._rule(value))
            for key, value in [*kinds, (unmatched, view.additional_properties)]
            if _can_be(value)
        ]

    def _member(self, name: str, value: CanonicalSchema | None) -> Member:
        return Member(self._terminal(strings.exactly(name, self._steers)), self._rule(value))

    def _members(self, members: Members) -> str:
        self._lines += object_rules(name := f"object{len(self._lines)}", members, self._steers)
        return name


def _both(first: CanonicalSchema, second: CanonicalSchema) -> CanonicalSchema:
    with suppress(views.CanonicalizationError):
        return first.intersect(second)
    return first


def reachable(most: int | None) -> int | None:
    """Some tools write "no limit" as the largest integer, which is too large for llguidance."""
    return most if most is not None and most < 2**31 else None


def _can_be(schema: CanonicalSchema | None) -> bool:
    return not (schema and isinstance(schema.view(), views.FalseView))


def _listed(schema: CanonicalSchema) -> list[Any]:
    """The values of a `const` or an `enum`."""
    match schema.view():
        case views.ConstView(value):
            return [value]
        case views.EnumView(values):
            return values
    return []


def _scalar(value: Any, plain: bool = False) -> str:
    if isinstance(value, str):
        return strings.exactly(value, plain)
    if value is None or isinstance(value, bool):
        return f'"{json.dumps(value)}"'
    if isinstance(value, int):
        return f'"{value}"'
    return numbers(Range(Decimal(str(value)), Decimal(str(value))))


def _text(view: views.StringView, plain: bool = False) -> str:
    parts = [strings.of_length(view.min_length, reachable(view.max_length))]
    parts += filter(None, (strings.matching(pattern, plain) for pattern in view.patterns))
    return f"({' & '.join([*parts, *(f'~{strings.exactly(text)}' for text in view.excluded)])})"


def _keys(schema: CanonicalSchema | None) -> str:
    """The names that `propertyNames` allows."""
    match view := schema and schema.view():
        case views.StringView():
            return _text(view)
        case views.AnyOfView(cases):
            return any_of(map(_keys, cases))
    listed = _listed(schema) if schema else []
    return any_of(map(_scalar, listed)) if listed else strings.of_length()
