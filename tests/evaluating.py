"""Short cuts for the tests of `evaluate`, and a few made-up rows in each benchmark's schema."""

import json
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from support import REFERENCE

from jax_slowfast import evaluate
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Result
from jax_slowfast.evaluation import report
from jax_slowfast.evaluation.tasks import built_in

TINY = ["--model", str(REFERENCE / "llada-tiny"), "--context-length", "4096", "--mesh", "data=1"]
SHORT = ["--gen-length", "8", "--sampler", "fixed", "--batch-size", "1", "--raw"]
NUMBERS = range(2, 9)


def options(n):
    return [str(2 * n + shift - n % 4) for shift in range(4)]


ROWS = {
    "gsm8k": [{"question": f"Double {n}.", "answer": f"Twice.\n#### {2 * n}"} for n in NUMBERS],
    "gpqa": [
        {"Question": f"Double {n}.", "Correct Answer": str(2 * n)}
        | {f"Incorrect Answer {k}": str(100 * k + n) for k in (1, 2, 3)}
        for n in NUMBERS
    ],
    "math": [
        {"problem": f"Halve {n}.", "level": "Level 1", "type": kind}
        | {"solution": rf"It is $\boxed{{\frac{{{n}}}{{2}}}}$."}
        for n, kind in ((3, "Algebra"), (5, "Counting & Probability"))
    ],
    "mmlu": [
        {"question": f"Double {n}.", "subject": subject, "choices": options(n), "answer": n % 4}
        for subject in ("anatomy", "abstract_algebra")
        for n in NUMBERS
    ],
    "mmlu_pro": [
        {"question": f"Double {n}.", "options": options(n), "answer": "ABCD"[n % 4]}
        | {"answer_index": n % 4, "cot_content": "", "category": "computer science"}
        for n in NUMBERS
    ],
    "bbh": [{"input": "Sort: pear fig", "target": "fig pear", "subject": "word_sorting"}],
    "mbpp": [
        {"task_id": 11, "text": "Double a number.", "code": "def twice(n):\r\n\treturn 2 * n"}
        | {"test_list": [f"assert twice({n}) == {n} * two" for n in (1, 2, 3)]}
        | {"test_setup_code": "two = 2", "challenge_test_list": []}
    ],
    "humaneval": [
        {
            "task_id": "Made/0",
            "prompt": 'def twice(n):\n    """Doubles."""\n',
            "entry_point": "twice",
        }
        | {"canonical_solution": "    return 2 * n\n"}
        | {"test": "def check(candidate):\n    assert candidate(4) == 8\n"}
    ],
}
RIGHT_ANSWERS = {
    "gsm8k": lambda doc: f" {doc['answer']}\n\nQuestion: And 1000?",
    "gpqa": lambda doc: f" {doc['answer']}",
    "math": lambda doc: f" {doc['solution']}",
    "mmlu": lambda doc: f" {'ABCD'[doc['answer']]}\nNext",
    "mmlu_pro": lambda doc: f" So the answer is ({doc['answer']}).",
    "bbh": lambda doc: f"So the answer is {doc['target']}.\n\nQ: More?",
    "mbpp": lambda doc: f"{doc['code']}\n[DONE]\nMore prose",
    "humaneval": lambda doc: f"{doc['canonical_solution']}\nprint(",
}


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def data_flags(task, folder):
    file = write_rows(folder / f"{task}.jsonl", ROWS[task])
    examples = ["--data", f"{task}.train={file}"] if task in ("gsm8k", "mmlu") else []
    return ["--tasks", task, "--data", f"{task}={file}", *examples, "--run-code"]


def results(folder, *flags, status=0, plot=False):
    """The plot takes a third of a short run's time, so it is drawn only if asked for."""
    with nullcontext() if plot else mock.patch.object(report, "plot"):
        assert evaluate.main([*map(str, flags), "--output", str(folder)]) == status
    return json.loads((folder / "results.json").read_text())


def with_few_harness_tasks(monkeypatch):
    """Lets a few folders stand for all of the harness's, whose 14,000 files take long to index."""
    real, few = built_in.task_manager, "arc gsm8k mbpp wikitext"
    monkeypatch.setattr(built_in, "task_manager", lambda folders: real(folders or few))


def answer_with(monkeypatch, answers):
    """Has the model give these texts in turn, each cut at its request's stop strings."""

    def generate_many(self, requests, settings, *, raw, longest=0):
        for index, request in enumerate(requests):
            text = next(answers)
            for stop in request.stops:
                text = text.partition(stop)[0]
            yield Result(index=index, id=request.id, text=text, finish_reason="eos", tokens=1)

    answers = iter(answers)
    monkeypatch.setattr(Generator, "generate_many", generate_many)
