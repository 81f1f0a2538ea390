"""Repeats and equal answers, which a score can hide."""

import pytest
from evaluating import answer_with, results

from jax_slowfast.demo.problems import unseen_chats
from jax_slowfast.evaluation.wording import Wording, has_repeat

ROWS = 40
SOLUTIONS = [problem.solution for _, problem in unseen_chats(ROWS, shots=0)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#### 9 9", False),
        ("1 1/2 cups", False),
        ("0, 0, 0, 0, 0, 0", False),
        ("She has 3 pens. " * 10, True),
        ("First this.\n" + "Then she adds 4.\n" * 3, True),
        ("他很好。" * 5, True),
        ("in the in the park", True),
        ("Yes. Yes. Yes. Yes.", True),
        ("very, very good", False),
        ("x + x + x", False),
        ("She has 3 pens. She has 4 pens.", False),
        ("Eiffel Tower is is in Paris", True),
        ("The the end", True),
        ("дом  дом.", True),
        ("this is his", False),
        ("the theory", False),
        ("= 9\n9 pens", False),
        ("9 + 9", False),
        ("", False),
    ],
)
def test_a_repeat_is_a_word_or_a_phrase_twice_in_a_row(text, expected):
    assert has_repeat(text) == expected


def test_failed_requests_are_left_out():
    first, ours = Wording(["a", None, "b", "c"]), Wording(["a\n", "x x", None, "c c"])
    assert (first.repeats, ours.repeats) == (0, pytest.approx(2 / 3))
    compared = ours.compared_with(first)
    assert (compared["same_answers"], compared["repeats_difference"]["mean"]) == (0.5, 0.5)
    assert Wording([None]).repeats is None


@pytest.mark.parametrize(
    ("task", "garbled", "score", "warns"),
    [("demo", 10, 1, True), ("demo", 1, 1, False), ("demo_exact", 10, 0.75, False)],
)
def test_evaluate_warns_when_the_score_hides_repeats(
    tmp_path, monkeypatch, capsys, task, garbled, score, warns
):
    doubled = [f"{text.split()[0]} {text}" for text in SOLUTIONS[:garbled]]
    answer_with(monkeypatch, SOLUTIONS + doubled + SOLUTIONS[garbled:])
    flags = ["--tasks", task, "--limit", ROWS, "--config", "baseline", "--config", "fast"]
    found = results(tmp_path, *flags)
    first, fast = found["tasks"][task], found["compared"]["fast"][task]
    assert (first["score"], first["repeats"], first["same_answers"]) == (1, 0, None)
    assert (fast["score"], fast["repeats"]) == (score, garbled / ROWS)
    assert fast["same_answers"] == 1 - garbled / ROWS
    table = capsys.readouterr().out
    assert "| repeats | same answers |" in table
    assert ("the score of fast hides worse text" in table) == warns
