import random

import pytest
from support import generator

from jax_slowfast import generate
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.checkpoint.source import DEMO_FOLDER
from jax_slowfast.cli.generate import SAMPLE_QUESTION
from jax_slowfast.config.settings import Settings
from jax_slowfast.demo.problems import draw_problem, final_number, is_wholly_right, unseen_chats
from jax_slowfast.engine.batch import program
from scripts.demo import train_demo
from scripts.demo.compare_presets import settings_of, solve

OPTIMISED = {"xla_backend_optimization_level": 2, "xla_llvm_disable_expensive_passes": True}


def test_the_demo_answers_its_sample_question_and_says_that_it_is_a_toy(capsys):
    assert generate.main([]) == 0
    out, err = capsys.readouterr()
    assert out.endswith("#### 9\n")
    (notice,) = (line for line in err.splitlines() if "toy" in line)
    assert "--model" in notice


@pytest.fixture
def demo(monkeypatch):
    """With optimised programs, since these tests run for longer than they compile."""
    monkeypatch.setattr(program, "compiler_options", lambda _: OPTIMISED)
    return generator("demo", 8)


@pytest.mark.slow
def test_slowfast_keeps_the_score_in_a_third_of_the_steps(demo):
    fixed, slowfast = (
        solve(demo, Settings(sampler=sampler, gen_length=64), unseen_chats(50, 0))
        for sampler in ("fixed", "slowfast")
    )
    assert float(fixed["right number (%)"]) >= 80
    assert float(slowfast["right number (%)"]) >= float(fixed["right number (%)"]) - 2
    assert float(slowfast["steps"]) <= float(fixed["steps"]) / 3


@pytest.mark.slow
def test_the_recommended_presets_write_whole_answers_for_less_work(demo):
    """One test, since plain SlowFast is the yardstick for two presets, and the slowest to run."""
    chats, right, work = unseen_chats(200), "wholly right (%)", "positions computed"
    balanced, slowfast, cached = (
        solve(demo, settings_of(name, 128), chats[:100])
        for name in ("balanced", "slowfast", "slowfast-prompt-cache")
    )
    assert float(balanced[right]) >= 99
    assert balanced[work] <= 500
    assert float(cached[right]) >= float(slowfast[right]) - 2
    assert cached[work] < 0.7 * slowfast[work]

    default = solve(demo, Settings(gen_length=128), chats)
    assert float(default[right]) >= 99
    assert default[work] <= slowfast[work]


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("Then add: 4 + 5 = 9. So Mia has 9 pens.\n#### 9", True),
        (" Then add: 4 + 5 = 9. That leaves Mia with 9 pens.\n#### 9\n", True),
        ("Then add: 4 + 5 = 9. So Mia has 9 pens.\n#### 9 9", False),
        ("Then add: 4 + 5 = 9. So Mia with 9 pens.\n#### 9", False),
        ("Then add: 4 + 5 = 9. That leaves Tom with 9 pens.\n#### 9", False),
        ("Then add: 4 + 5 = 8. So Mia has 9 pens.\n#### 9", False),
        ("#### 9", False),
    ],
)
def test_a_wholly_right_answer_may_have_either_ending(text, right):
    for ending in ("So Mia has 9 pens.", "That leaves Mia with 9 pens."):
        assert is_wholly_right(text, f"Then add: 4 + 5 = 9. {ending}\n#### 9") == right


def test_solutions_are_right_and_the_splits_share_no_arithmetic():
    rng, seen = random.Random(0), {"train": set(), "test": set()}
    for split, chains in seen.items():
        for _ in range(2000):
            problem = draw_problem(rng, split)
            sums = [part.split(".")[0] for part in problem.solution.split(": ")[1:]]
            for a, sign, b, _, total in map(str.split, sums):
                assert int(a) + int(sign + b) == int(total)
            assert final_number(problem.solution) == problem.answer == int(total)
            chains.add(tuple(sums))
    assert not seen["train"] & seen["test"]


def test_the_demo_is_small():
    assert sum(path.stat().st_size for path in DEMO_FOLDER.iterdir()) < 10**7


@pytest.mark.slow
def test_training_writes_a_checkpoint_like_the_shipped_one(tmp_path):
    train_demo.save(*train_demo.train(seed=0, steps=1), tmp_path)
    trained, shipped = Checkpoint(str(tmp_path)), Checkpoint("demo")
    assert trained.description == shipped.description
    assert trained.tensors.shapes == shipped.tensors.shapes
    assert trained.tokenizer.encode(SAMPLE_QUESTION) == (shipped.tokenizer.encode(SAMPLE_QUESTION))
