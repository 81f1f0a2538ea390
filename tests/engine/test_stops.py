"""Where an answer ends, and where a continuation starts."""

import pytest
from support import generator

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.engine.request import Continuation
from jax_slowfast.engine.text.encoder import Encoder
from jax_slowfast.engine.text.stops import Stops
from jax_slowfast.errors import InputError

SPECIAL = "<|mdm_mask|>"


@pytest.mark.parametrize(
    ("stop", "stopped", "text"),
    [
        (SPECIAL, True, "Tom has."),
        (f".{SPECIAL}Mia", True, "Tom has"),
        (f"{SPECIAL}Ben", False, "Tom has.Mia"),
        (".Mia", True, "Tom has"),
        ("mask", False, "Tom has.Mia"),
    ],
)
def test_a_stop_may_spell_a_special_token(stop, stopped, text):
    tokenizer = generator("demo").checkpoint.tokenizer
    ids, stops = tokenizer.backend.encode(f"Tom has.{SPECIAL}Mia"), Stops(tokenizer, [stop])
    assert (stops.are_in(ids), stops.text(ids)) == (stopped, text)
    assert all(text.startswith(stops.text(ids[:n], partial=True)) for n in range(len(ids)))


@pytest.mark.parametrize(
    ("context", "text", "scored"),
    [
        ("Tom has 9 app", "les", " apples"),
        ("Tom has 9 app", "les now", " apples now"),
        ("Tom has ", "9", " 9"),
        ("Tom has", " 9", " 9"),
    ],
)
def test_all_of_a_continuation_is_scored(context, text, scored):
    model = generator("demo")
    _, ids, _ = model.encoder.continuation(Continuation(context, text=text, draws=1))
    assert model.checkpoint.tokenizer.decode(ids) == scored


def test_a_continuation_that_the_tokenizer_drops_is_an_error():
    with pytest.raises(InputError, match="no tokens to score"):
        generator("llada-tiny").encoder.continuation(Continuation("w1", text=" ", draws=1))


@pytest.mark.external
def test_a_continuation_that_merges_under_dreams_tokenizer(shared):
    checkpoint = Checkpoint(str(shared / "published/Dream-v0-Instruct-7B"))
    for context, text, scored in (("Ans", "wer", "Answer"), ("Answer:\n", "yes", "yes")):
        _, ids, _ = Encoder(checkpoint, 99).continuation(Continuation(context, text=text, draws=1))
        assert checkpoint.tokenizer.decode(ids) == scored
