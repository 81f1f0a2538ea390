"""The benchmark on real weights."""

import math

import pytest
from evaluating import write_rows
from support import generator

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.engine.generator import Generator
from scripts.benchmarks import compare_text

QUESTIONS = [
    f"{name} bakes twelve loaves of bread every morning, and sells each of them at the market for "
    "three dollars. How much money does the bakery take in over a whole week of seven days?"
    for name in ("Mary", "John", "Alice")
]


def test_the_measures():
    assert compare_text.entropy([7] * 4) == 0
    assert compare_text.entropy([1, 2, 3, 4]) == pytest.approx(math.log(4))
    assert compare_text.paired_ratio([2, 3], [1, 2]) == "2.72 (2.72–2.72)"
    assert compare_text.paired_ratio([1.1, 1.9], [1, 2]) == "1.00 (0.82–1.22)"


def test_the_hole_is_in_the_middle_and_short_passages_are_left_out(tmp_path):
    tokenizer, text = generator("demo").checkpoint.tokenizer, "Tom has 9 coins. " * 7
    write_rows(tmp_path / "in.jsonl", [{"question": "Tom has 9 coins."}, {"question": text}])
    ((before, hole, after),) = compare_text.read_passages(tmp_path / "in.jsonl", tokenizer, 5)
    assert before + tokenizer.decode(hole) + after == text.strip()
    assert [len(tokenizer.encode(before)), len(hole), len(tokenizer.encode(after))] == [15, 5, 16]


@pytest.mark.external
def test_the_judge_prefers_real_text_to_a_stammer(tmp_path):
    pytest.importorskip("torch")
    model = Generator(Checkpoint("answerdotai/ModernBERT-base"), dtype="float32", mesh="data=1")
    write_rows(tmp_path / "in.jsonl", [{"question": text} for text in QUESTIONS])
    passages = list(
        compare_text.read_passages(tmp_path / "in.jsonl", model.checkpoint.tokenizer, 4)
    )
    judge = compare_text.Judge(model.checkpoint.tokenizer, passages)
    real = judge([passage.hole for passage in passages])
    assert real.texts == QUESTIONS
    stammer = compare_text.figures(judge([passage.hole[1:2] * 4 for passage in passages]), real)
    assert (stammer["repeats (%)"], stammer["entropy"]) == ("100.0", 0)
    assert float(stammer["perplexity"]) > float(compare_text.figures(real, real)["perplexity"])

    _, plain = compare_text.compare(model, passages, [])
    assert (plain["steps"], plain["same fills (%)"]) == ("4.0", "100.0")
