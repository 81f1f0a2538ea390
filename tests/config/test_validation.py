"""The messages for data that a pydantic model refuses."""

from typing import Annotated

import pytest

from jax_slowfast.config.validation import Fields, expecting, validate, within
from jax_slowfast.config.values import COUNT
from jax_slowfast.errors import InputError


class Paper(Fields):
    score: float


class Entry(Fields):
    shots: Annotated[int, within(COUNT)] | None = None
    id: Annotated[str | int, expecting("text or a whole number")] = 0
    paper: Paper | None = None


def test_valid_data_becomes_the_model():
    entry = validate(Entry, {"shots": None, "id": "a", "paper": {"score": 1}})
    assert (entry.shots, entry.id, entry.paper.score) == (None, "a", 1.0)


@pytest.mark.parametrize(
    ("data", "field", "message"),
    [
        ([], None, "an entry must be an object, not []"),
        ({"shots": 0}, "shots", "shots must be a whole number from 1 to 1048576, not 0"),
        ({"id": True}, "id", "id must be text or a whole number, not True"),
        ({"shot": 1}, "shot", "unknown key 'shot'; did you mean shots?"),
        ({"paper": {}}, "paper", "paper.score is missing"),
        ({"paper": {"score": "1"}}, "paper", "paper.score must be a number, not '1'"),
        ({"paper": {"scor": 1}}, "paper", "unknown key 'scor'; did you mean score?"),
    ],
)
def test_the_first_mistake_is_named(data, field, message):
    with pytest.raises(InputError) as refusal:
        validate(Entry, data, "an entry")
    assert (refusal.value.field, str(refusal.value)) == (field, message)
