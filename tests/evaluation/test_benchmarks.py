"""Each benchmark, from its rows to its score."""

import itertools
import json
import runpy
import sys
from unittest import mock

import datasets
import numpy as np
import pytest
from evaluating import (
    RIGHT_ANSWERS,
    ROWS,
    SHORT,
    TINY,
    answer_with,
    data_flags,
    read_rows,
    results,
    with_few_harness_tasks,
    write_rows,
)
from support import SCRIPT, save_adapter, thinned

from jax_slowfast import evaluate
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.config.presets import presets
from jax_slowfast.evaluation.configs import Prompting, read_candidates
from jax_slowfast.evaluation.tasks.benchmarks import BENCHMARKS
from jax_slowfast.evaluation.tasks.built_in import HARNESS_TASKS, MBPP_EXAMPLES

WRONG = "    pass  # So the answer is unknown.\n"


def right_then_wrong(folder, monkeypatch, task, flags, right=None):
    """The figures of a model that gives the reference answers. One that gives others scores 0."""
    samples = folder / f"{task}.baseline.samples.jsonl"
    samples.unlink(missing_ok=True)

    def answers():
        # Two configs share one set of prompts. The first one's samples hold the rows.
        while not samples.exists():
            yield WRONG
        yield from map(right or RIGHT_ANSWERS[task], (row["doc"] for row in read_rows(samples)))

    answer_with(monkeypatch, answers())
    found = results(folder, *TINY, *flags, *["--config", "baseline"] * 2, "--overwrite")
    assert found["tasks"][task]["score"] == 0
    return found["compared"]["baseline_"][task]


@pytest.mark.parametrize("task", thinned(ROWS, 3))
@pytest.mark.slow
def test_each_benchmark_runs_and_tells_right_from_wrong(tmp_path, monkeypatch, task):
    flags = [*data_flags(task, tmp_path), *SHORT]
    real = results(tmp_path / "out", *TINY, *flags)["tasks"][task]
    assert (real["rows"], real["shots"]) == (len(ROWS[task]), BENCHMARKS[task].shots)
    assert real["steps"] > 0
    assert right_then_wrong(tmp_path / "out", monkeypatch, task, flags)["score"] == 1


def test_the_mbpp_examples_are_the_harness_s(monkeypatch):
    monkeypatch.setitem(sys.modules, "evaluate", mock.Mock())  # It would download a metric.
    theirs = runpy.run_path(str(HARNESS_TASKS / "mbpp" / "utils.py"))["list_fewshot_samples"]()
    assert json.loads(MBPP_EXAMPLES.read_text())["examples"] == theirs


def fenced(doc):
    code = doc.get("code") or doc["prompt"] + doc["canonical_solution"]
    return f"Here it is:\n\n```python\n{code}\n```\n\nIt passes the tests."


@pytest.mark.parametrize("task", ["mbpp", "humaneval"])
def test_chat_answers_with_fenced_code(tmp_path, monkeypatch, task):
    flags = [*data_flags(task, tmp_path), "--model", "demo"]
    figures = right_then_wrong(tmp_path / "out", monkeypatch, task, flags, fenced)
    assert figures["score"] == 1 and figures["chat_template"]


@pytest.mark.external
@pytest.mark.parametrize(("task", "rows"), [("gsm8k", 1319), ("humaneval", 164), ("bbh", 1250)])
def test_the_real_rows(shared, tmp_path, monkeypatch, task, rows):
    data = shared / "data"
    files = {
        "gsm8k": [f"gsm8k={data}/gsm8k-test.jsonl", f"gsm8k.train={data}/gsm8k-train-200.jsonl"],
        "humaneval": [f"humaneval={data}/humaneval.jsonl"],
        "bbh": [f"bbh={path}" for path in data.glob("bbh-*.jsonl")],
    }
    flags = ["--tasks", task, "--run-code", *(f"--data={file}" for file in files[task])]
    real = results(tmp_path, *TINY, *flags, *SHORT, "--limit", 2)["tasks"][task]
    assert real["steps"] > 0
    figures = right_then_wrong(tmp_path, monkeypatch, task, [*flags, *SHORT])
    assert (figures["score"], figures["rows"]) == (1, rows)
    if task == "humaneval":
        chat = right_then_wrong(tmp_path, monkeypatch, task, [*flags, "--model", "demo"], fenced)
        assert chat["score"] == 1


@pytest.mark.slow
def test_a_gpqa_question_is_never_among_its_own_examples(tmp_path, monkeypatch):
    answer_with(monkeypatch, itertools.repeat(""))
    runs = []
    for folder in (tmp_path / "a", tmp_path / "b"):
        results(folder, *TINY, *data_flags("gpqa", tmp_path), *SHORT)
        runs.append(read_rows(folder / "gpqa.default.samples.jsonl"))
    assert runs[0] == runs[1]
    for sample in runs[0]:
        assert sample["prompt"].count("Question: ") == 6
        assert sample["prompt"].count(sample["doc"]["Question"]) == 1


@pytest.mark.slow
def test_without_a_file_the_rows_come_from_the_hub(tmp_path, monkeypatch, capsys):
    def load_dataset(path, name):
        assert (path, name) == ("openai/gsm8k", "main")
        return dict.fromkeys(["train", "test"], datasets.Dataset.from_list(ROWS["gsm8k"]))

    flags = ["--tasks", "gsm8k", *SHORT]
    assert evaluate.main([*flags, "--output", str(tmp_path)]) == 2
    assert "give --data gsm8k=FILE" in capsys.readouterr().err
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    figures = right_then_wrong(tmp_path, monkeypatch, "gsm8k", flags)
    assert (figures["score"], figures["data"]) == (1, "openai/gsm8k")


@pytest.mark.slow
def test_another_harness_task_by_likelihood(tmp_path, monkeypatch):
    with_few_harness_tasks(monkeypatch)
    rows = [
        {"question": "w1 w2", "choices": {"text": ["w3", "w4 w5"], "label": ["A", "B"]}}
        | {"answerKey": key}
        for key in "AB"
    ]
    data = f"arc_easy={write_rows(tmp_path / 'arc.jsonl', rows)}"
    flags = ["--tasks", "arc_easy", "--data", data, "--raw"]
    figures = results(tmp_path / "out", *TINY, *flags)["tasks"]["arc_easy"]
    assert (figures["score"], figures["metric"], figures["requests"]) == (0.5, "acc,none", 4)
    assert results(tmp_path / "out", *TINY, *flags)["tasks"]["arc_easy"]["resumed_rows"] == 4


@pytest.mark.parametrize("config", presets("authors"))
def test_the_authors_configs_load(config):
    for task in ["gpqa"] if "1024" in config else ROWS:
        prompting, (candidate,) = read_candidates([config], task, {}, Prompting(), SCRIPT)
        assert prompting.raw and candidate.settings.seed == 1234
        scripted = config.endswith(("llada-slowfast-cache", "dream-slowfast"))
        assert candidate.released == (scripted and not ("dream" in config and task == "gpqa"))


@pytest.mark.slow
def test_a_published_figure_stands_only_beside_its_own_model_and_settings(
    tmp_path, dream_copy, monkeypatch, capsys
):
    answer_with(monkeypatch, itertools.repeat(" The answer is 4."))
    model = dream_copy.rename(tmp_path / "Dream-v0-Base-7B")
    flags = [*TINY, *data_flags("gsm8k", tmp_path), "--overwrite"]
    flags += ["--config", "authors/dream-slowfast", "--config", "authors/dream"]
    figures = results(tmp_path / "out", *flags, "--model", model)["tasks"]["gsm8k"]
    assert (figures["shots"], list(figures["subtasks"])) == (8, ["gsm8k_cot"])
    table = capsys.readouterr().out
    assert "published score" in table and "| 76.50 | 17.15 |" in table and "dream †" in table
    early = results(tmp_path / "out", *flags, "--model", model, "--early-stop")["tasks"]["gsm8k"]
    assert (early["published"]["score"], early["published"]["tokens_per_second"]) == (76.5, None)
    for change in (["--shots", 2], ["--quantize", "int8"], TINY):
        changed = results(tmp_path / "out", *flags, "--model", model, *change)
        assert changed["tasks"]["gsm8k"]["published"] is None
        assert changed["compared"]["dream"]["gsm8k"]["released"] is False
    adapter = save_adapter(tmp_path / "lora", {"model.norm.weight": np.ones(112, np.float32)})
    tuned = results(tmp_path / "out", *flags, "--model", model, "--adapter", adapter)
    assert (tuned["adapter"], tuned["tasks"]["gsm8k"]["published"]) == (str(adapter), None)


@pytest.mark.parametrize(
    ("flags", "prompting", "stands"),
    [
        ({}, {}, True),
        ({"temperature": 1}, {}, False),
        ({}, {"shots": 2}, False),
        ({}, {"bos": True}, False),
    ],
)
def test_a_published_figure_goes_when_a_flag_changes_the_answers(flags, prompting, stands):
    configs = ["authors/dream-slowfast"]
    _, (candidate,) = read_candidates(configs, "gsm8k", flags, Prompting(**prompting), SCRIPT)
    assert (candidate.published is not None) == stands


def test_the_authors_intervals_and_bos():
    def column(config, read):
        return [
            read(*read_candidates([f"authors/{config}"], task, {}, Prompting(), SCRIPT))
            for task in ROWS
        ]

    def intervals(_, found):
        return "{prompt_interval}/{response_interval}/{refresh_ratio:g}".format(
            **found[0].settings.given
        )

    llada = "15/1/0 15/5/0.25 15/1/0 15/1/0 15/1/0 5/1/0 5/1/0 10/1/0"
    assert " ".join(column("llada-slowfast-cache", intervals)) == llada
    dream = ["100/8", "100/8", "100/4", "100/2", "25/2", "25/4", "25/8", "5/1"]
    assert column("dream-slowfast-cache", intervals) == [f"{pair}/0.25" for pair in dream]
    assert column("dream-slowfast", lambda prompting, _: prompting.bos) == [0, 0, 1, 1, 1, 0, 0, 0]


def test_no_local_row_is_dropped_for_its_spelling_or_its_file_s_layout(tmp_path, monkeypatch):
    answer_with(monkeypatch, itertools.repeat(""))
    rows = [ROWS["mmlu_pro"][0] | {"category": c} for c in ("computer science", "Computer Science")]
    official = {"canary": "", "examples": [{"input": "b a", "target": "a b"}] * 3}
    flags = ["--data", f"mmlu_pro={write_rows(tmp_path / 'pro.jsonl', rows)}"]
    flags += ["--data", f"bbh={write_rows(tmp_path / 'word_sorting.json', [official])}"]
    found = results(tmp_path, *TINY, "--tasks", "mmlu_pro", "--tasks", "bbh", *flags)["tasks"]
    assert [figures["rows"] for figures in found.values()] == [2, 3]


@pytest.mark.external
def test_dream_has_its_bos_token(shared):
    tokenizer = Checkpoint(str(shared / "published" / "Dream-v0-Instruct-7B")).tokenizer
    assert tokenizer.encode(tokenizer.with_bos("Hi")) == [151665, *tokenizer.encode("Hi")]
