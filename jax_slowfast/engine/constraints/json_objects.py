"""An object whose properties come in any order, as rules of llguidance's Lark.

A rule may carry a word of 64 bits. Here each named property has a bit that says it was written,
and the top byte counts the properties that are not required.
"""

from collections.abc import Sequence
from typing import NamedTuple

COUNT, MOST_COUNTED = "[56:64]", 255
MOST_TRACKED = 55
"""Named properties beyond these may come at any time. Bit 0 is always set, so no range is empty."""
WRITTEN = "~"
"""For the steering grammar, this marks a key or its comma as one that the answer has already."""


class Member(NamedTuple):
    key: str
    value: str


class Members(NamedTuple):
    required: Sequence[Member] = ()
    optional: Sequence[Member] = ()
    others: Sequence[Member] = ()
    """Kinds of property, of which an object may have any number."""
    least: int = 0
    most: int | None = None


def object_rules(name: str, allowed: Members, steers: bool) -> list[str]:
    required, optional, others, least, most = allowed
    tracked = [*required, *optional][:MOST_TRACKED]
    others = [*[*required, *optional][MOST_TRACKED:], *others]
    needed = min(len(required), MOST_TRACKED)
    has_required = f"is_ones([0:{needed + 1}])"
    limits = [*([] if others else [len(optional)]), *([] if most is None else [most - needed])]
    room = min(limits, default=MOST_COUNTED)
    has_room = f"lt({COUNT}, {room})" if room < MOST_COUNTED else "true"
    is_enough = f"ge({COUNT}, {min(max(0, least - needed), MOST_COUNTED)})"

    named = []
    for bit, (key, value) in enumerate(tracked, 1):
        then, condition = "rest", f"bit_clear({bit})"
        if bit > needed:
            then, condition = "counted", f"and({condition}, {has_room})"
        named.append(f"{key} COLON {value} {name}_{then}::set_bit({bit}) %if {condition}")
    unnamed = [f"{key} COLON {value} {name}_counted::_ %if {has_room}" for key, value in others]
    if not (named or unnamed):
        return [f"{name}: OPEN_OBJECT CLOSE_OBJECT"]

    ends = f"CLOSE_OBJECT %if and({has_required}, {is_enough})"
    has_next = f"or(not({has_required}), {has_room})"
    # All cycles go through the rule for a member: llguidance fails where one that it is still
    # building is given another word than the caller's own.
    members, goes_on = [*named, *unnamed], f"COMMA {name}_member::_"
    rest = [f"{goes_on} %if {has_next}"]
    if steers:
        marked = [f'"{WRITTEN}" {member}' for member in members]
        if named and len(required) + len(optional) == len(named) and least <= needed:
            members, has_next = named, f"and({has_next}, not(is_ones([0:{len(named) + 1}])))"
        members, rest = [*members, *marked], [f"{goes_on} %if {has_next}", f'"{WRITTEN}" {rest[0]}']
    rules = {"first": [ends, f"{name}_member::_"], "member": members, "rest": [ends, *rest]}
    # llguidance would inline a rule that has one alternative, and lose the count.
    rules["counted"] = [
        f"{name}_rest::incr({COUNT}) %if lt({COUNT}, {MOST_COUNTED})",
        f"{name}_rest::_ %if is_ones({COUNT})",
    ]
    lines = (f"{name}_{rule}::_: {' | '.join(ways)}" for rule, ways in rules.items())
    return [f"{name}: OPEN_OBJECT {name}_first::0x1", *lines]
