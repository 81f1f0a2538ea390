import random

import pytest
from support import generator

from jax_slowfast import generate
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.checkpoint.source import DEMO_FOLDER
from jax_slowfast.cli.generate import SAMPLE_QUESTION
from jax_slowfast.config.settings import Settings
from jax_slowfast.demo.problems import draw_problem, final_number, is_wholly_right, unseen_chats
from scripts.demo import train_demo
from scripts.demo.compare_presets import settings_of, solve


def test_the_demo_answers_its_sample_question_and_says_that_it_is_a_toy(capsys):
    assert generate.main([]) == 0
    out, err = capsys.readouterr()
    assert out.endswith("#### 9\n")
    (notice,) = (line for line in err.splitlines() if "toy" in line)
    assert "--model" in notice


@pytest.mark.exhaustive
def test_slowfast_keeps_the_score_in_a_third_of_the_steps():
    fixed, slowfast = (
        solve(generator("demo", 8), Settings(sampler=sampler, gen_length=64), unseen_chats(50, 0))
        for sampler in ("fixed", "slowfast")
    )
    assert float(fixed["right number (%)"]) >= 80
    assert float(slowfast["right number (%)"]) >= float(fixed["right number (%)"]) - 2
    assert float(slowfast["steps"]) <= float(fixed["steps"]) / 3


@pytest.mark.slow
def test_the_recommended_presets_write_whole_answers():
    fast, balanced, slowfast, cached = (
        solve(generator("demo", 8), settings_of(name, 128), unseen_chats(100))
        for name in ("fast", "balanced", "slowfast", "slowfast-prompt-cache")
    )
    right, work = "wholly right (%)", "positions computed"
    assert float(balanced[right]) >= 99 > 90 > float(fast[right])
    assert balanced[work] <= 1.25 * fast[work]
    assert float(cached[right]) >= float(slowfast[right]) - 2
    assert cached[work] < 0.7 * slowfast[work]


@pytest.mark.slow
def test_the_default_writes_whole_answers_for_less_work_than_plain_slowfast():
    demo, chats = generator("demo", 8), unseen_chats(200)
    default = solve(demo, Settings(gen_length=128), chats)
    slowfast = solve(demo, settings_of("slowfast", 128), chats)
    assert float(default["wholly right (%)"]) >= 99
    assert default["positions computed"] <= slowfast["positions computed"]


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
