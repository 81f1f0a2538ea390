"""An object whose properties come in any order, as rules of llguidance's Lark.

A rule may carry a word of 64 bits. Here each named property has a bit that says it was written,
and the top byte counts the properties that are not required.
"""

from collections.abc import Sequence
from typing import NamedTuple

COUNT, MOST_COUNTED = "[56:64]", 255
MOST_TRACKED = 55
"""Named properties beyond these may come at any time. Bit 0 is always set, so no range is empty."""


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


def object_rules(name: str, allowed: Members) -> list[str]:
    required, optional, others, least, most = allowed
    tracked = [*required, *optional][:MOST_TRACKED]
    others = [*[*required, *optional][MOST_TRACKED:], *others]
    needed = min(len(required), MOST_TRACKED)
    has_required = f"is_ones([0:{needed + 1}])"
    limits = [*([] if others else [len(optional)]), *([] if most is None else [most - needed])]
    room = min(limits, default=MOST_COUNTED)
    has_room = f"lt({COUNT}, {room})" if room < MOST_COUNTED else "true"
    is_enough = f"ge({COUNT}, {min(max(0, least - needed), MOST_COUNTED)})"

    members = [f"{key} COLON {value} {name}_counted::_ %if {has_room}" for key, value in others]
    for bit, (key, value) in enumerate(tracked, 1):
        then, condition = "rest", f"bit_clear({bit})"
        if bit > needed:
            then, condition = "counted", f"and({condition}, {has_room})"
        members.append(f"{key} COLON {value} {name}_{then}::set_bit({bit}) %if {condition}")
    ends = f"CLOSE_OBJECT %if and({has_required}, {is_enough})"
    goes_on = f"COMMA {name}_member::_ %if or(not({has_required}), {has_room})"
    # llguidance would inline a rule that has one alternative, and lose the count.
    counts = f"{name}_rest::incr({COUNT}) %if lt({COUNT}, {MOST_COUNTED})"
    counts += f" | {name}_rest::_ %if is_ones({COUNT})"
    if not members:
        return [f"{name}: OPEN_OBJECT CLOSE_OBJECT"]
    return [
        f"{name}: OPEN_OBJECT {name}_first::0x1",
        f"{name}_first::_: {ends} | {name}_member::_",
        f"{name}_member::_: {' | '.join(members)}",
        f"{name}_counted::_: {counts}",
        f"{name}_rest::_: {ends} | {goes_on}",
    ]
