"""The command: comparisons, resuming, and refusals."""

import itertools
import json
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from evaluating import (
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
from scipy.stats import binom, binomtest
from support import SCRIPT, without_compiling

from jax_slowfast import evaluate
from jax_slowfast.engine.generator import Generator
from jax_slowfast.evaluation import report
from jax_slowfast.evaluation.configs import Prompting, read_candidates
from jax_slowfast.evaluation.paired import paired_difference
from jax_slowfast.evaluation.tasks import built_in
from jax_slowfast.evaluation.tasks.benchmarks import BENCHMARKS
from jax_slowfast.io import progress

DEMO = ["--tasks", "demo", "--gen-length", "64", "--mesh", "data=1", "--limit", "8"]


@pytest.mark.slow
def test_a_comparison_loads_the_model_once_and_writes_everything(tmp_path, capsys):
    found = results(tmp_path, *DEMO, "--config", "baseline", "--config", "fast", plot=True)
    slow, fast = found["tasks"]["demo"], found["compared"]["fast"]["demo"]
    assert slow["load_seconds"] > 0 == fast["load_seconds"]
    assert slow["score"] >= 0.75 and slow["rows"] == 8 and slow["canvas_tokens"] == 512
    assert fast["difference"]["mean"] == fast["score"] - slow["score"]
    assert fast["tokens_per_step"] > 1 >= slow["tokens_per_step"]
    assert capsys.readouterr().out == (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
    samples = read_rows(tmp_path / "demo.fast.samples.jsonl")
    assert np.mean([row["metrics"]["exact_match,none"] for row in samples]) == fast["score"]

    # The settings in the results are a config that repeats the run.
    (tmp_path / "again.json").write_text(json.dumps(fast["settings"]))
    results(tmp_path, *DEMO, "--config", tmp_path / "again.json")
    assert read_rows(tmp_path / "demo.again.samples.jsonl") == samples


@pytest.mark.slow
def test_an_interrupted_run_computes_only_the_rest(tmp_path, monkeypatch, capsys):
    flags, answers = [*DEMO, "--config", "fast"], tmp_path / "demo.fast.answers.jsonl"
    real, asked = Generator.generate_many, []

    def interrupted(*arguments, **options):
        yield from itertools.islice(real(*arguments, **options), 3)
        raise KeyboardInterrupt

    def counted(self, requests, *arguments, **options):
        asked.extend(requests)
        return real(self, asked, *arguments, **options)

    monkeypatch.setattr(Generator, "generate_many", interrupted)
    assert evaluate.main([*flags, "--output", str(tmp_path)]) == 130
    answers.write_text(answers.read_text() + '{"id": "demo/')
    monkeypatch.setattr(Generator, "generate_many", counted)
    figures = results(tmp_path, *flags)["tasks"]["demo"]
    assert (len(asked), figures["resumed_rows"], figures["rows"]) == (5, 3, 8)
    rows = read_rows(answers)
    assert figures["tokens"] == sum(row["tokens"] for row in rows)
    assert figures["generate_seconds"] == pytest.approx(sum(row["seconds"] for row in rows))

    for change in (["--entropy-bound", "1"], ["--shots", "1"], ["--dtype", "bfloat16"], TINY):
        assert evaluate.main([*flags, *change, "--output", str(tmp_path)]) == 2
        assert "cannot resume" in capsys.readouterr().err
    assert read_rows(answers) == rows


@pytest.mark.slow
def test_empty_answers_and_long_prompts_are_counted(tmp_path, capsys):
    rows = [{"question": text, "answer": "#### 1"} for text in ("w1", "w1 " * 20)]
    flags = ["--tasks", "gsm8k", "--data", f"gsm8k={write_rows(tmp_path / 'in.jsonl', rows)}"]
    flags += [*SHORT, "--shots", 0, "--context-length", 24]
    figures = results(tmp_path / "out", *TINY, *flags, status=1)["tasks"]["gsm8k"]
    assert (figures["rows"], figures["too_long"], figures["canvas_tokens"]) == (2, 1, 8)
    assert "| too long |" in capsys.readouterr().out
    longer = results(tmp_path / "out", *TINY, *flags, "--context-length", 48)["tasks"]["gsm8k"]
    assert (longer["resumed_rows"], longer["errors"], longer["requests"]) == (1, 0, 2)
    with pytest.MonkeyPatch.context() as patch:
        answer_with(patch, [" \n", "#### 1"])
        figures = results(tmp_path / "blank", *TINY, *flags)["tasks"]["gsm8k"]
    assert (figures["empty_answers"], figures["score"], figures["stderr"]) == (1, 0.5, 0.5)


@pytest.mark.slow
def test_the_table_says_when_speeds_do_not_compare(tmp_path, capsys):
    flags = [*TINY, *SHORT, "--tasks", "demo", "--limit", 1, "--config", "baseline"]
    (tmp_path / "whole.json").write_text('{"early_stop": false}')
    results(tmp_path, *flags)
    assert "**" not in capsys.readouterr().out
    found = results(tmp_path, *flags, "--config", tmp_path / "whole.json", "--batch-size", 2)
    assert found["compared"]["whole"]["demo"]["tokens_per_step"] == 1
    table = capsys.readouterr().out
    assert report.MIXED_SETUPS in table and report.MIXED_STOPS in table


def test_a_task_whose_rows_all_failed_has_no_speed_up(tmp_path, capsys):
    flags = [*DEMO, "--config", "slowfast", "--config", "fast", "--context-length", 70]
    found = results(tmp_path, *flags, status=1, plot=True)["compared"]["fast"]["demo"]
    assert (found["too_long"], found["speed_up"]) == (8, None)
    table = capsys.readouterr().out
    assert report.NO_SPEED_UP in table and report.LIKELIHOOD not in table and "×" not in table

    # Earlier releases stored no error_code.
    rows = read_rows(answers := tmp_path / "demo.fast.answers.jsonl")
    assert {row.pop("error_code") for row in rows} == {"context_length_exceeded"}
    write_rows(answers, rows)
    assert results(tmp_path, *flags, status=1)["compared"]["fast"]["demo"]["too_long"] == 8


def test_gold_answers_are_read_alike_and_hopeless_ones_are_named(tmp_path, monkeypatch, capsys):
    golds = ["#### 11\n", "11 ", "####11", 11, 11.0, "So.\r\n####  11", "eleven"]
    file = write_rows(tmp_path / "in.jsonl", [{"question": "w1", "answer": a} for a in golds])
    answer_with(monkeypatch, itertools.repeat("It is 11."))
    flags = ["--tasks", "gsm8k", "--data", f"gsm8k={file}", "--shots", 0]
    assert results(tmp_path / "out", *TINY, *flags)["tasks"]["gsm8k"]["score"] == 6 / 7
    table, notes = capsys.readouterr()
    assert "the answer of 1 rows" in notes and "first on line 7" in notes
    assert "| exact match | flexible-extract | 85.71 ± 14.29 | strict-match 0.00 |" in table


def test_rows_that_are_all_right_do_not_make_the_score_certain(tmp_path, monkeypatch, capsys):
    file = write_rows(tmp_path / "in.jsonl", [{"question": "w1", "answer": "#### 11"}] * 10)
    answer_with(monkeypatch, itertools.repeat("#### 11"))
    flags = ["--tasks", "gsm8k", "--data", f"gsm8k={file}", "--shots", 0]
    assert results(tmp_path / "out", *TINY, *flags, plot=True)["tasks"]["gsm8k"]["stderr"] == 0
    table = capsys.readouterr().out
    assert "| flexible-extract | 100.00 (72.25 to 100.00) |" in table
    assert "other filters" not in table


@pytest.mark.filterwarnings("error:Glyph")
def test_configs_keep_names_in_any_script_and_resume_from_their_old_ones(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    for name in ("快速", "慢速"):
        Path(f"{name}.json").write_text("{}")
    flags = [*DEMO, "--config", "快速.json", "--config", "慢速.json"]
    answer_with(monkeypatch, ["#### 1"] * 16)
    results(Path("out"), *flags, plot=True)
    assert "| demo | 快速 |" in capsys.readouterr().out
    Path("out/demo.慢速.answers.jsonl").rename("out/demo.--_.answers.jsonl")
    assert results(Path("out"), *flags)["compared"]["慢速"]["demo"]["resumed_rows"] == 8

    assert evaluate.main([*flags, "--limit", "4", "--output", "out"]) == 2
    assert "the higher --limit" in capsys.readouterr().err


def test_no_named_benchmark_needs_the_index_of_all_tasks():
    for benchmark in BENCHMARKS.values():
        assert (
            benchmark.extract
            or benchmark.task in built_in.task_manager(benchmark.folders).task_index
        )


def test_a_scorer_that_fails_costs_one_row(tmp_path, monkeypatch):
    answer_with(monkeypatch, ["#### 1", "#### " + "1" * 5000])  # Python refuses so long a number.
    figures = results(tmp_path, *DEMO, "--limit", 2, status=1)["tasks"]["demo"]
    assert (figures["rows"], figures["errors"]) == (2, 1)


def test_a_log_gets_lines_with_the_time_left(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_SECONDS", 1e-9)
    answer_with(monkeypatch, itertools.repeat(""))
    results(tmp_path, *DEMO)
    assert re.search(r"demo, default \d/8 in \S+, \S+ left\n", capsys.readouterr().err)


def test_the_output_may_be_a_bucket(bucket, monkeypatch):
    for resumed in (0, 8):
        answer_with(monkeypatch, ["#### 1"] * (8 - resumed))
        assert evaluate.main([*DEMO, "--output", "gs://b/run"]) == 0
        found = json.loads((bucket / "b/run/results.json").read_text())
        assert found["tasks"]["demo"]["resumed_rows"] == resumed
    assert len(list((bucket / "b/run").iterdir())) == 5


@pytest.mark.slow
def test_prompts_and_answers_do_not_pile_up_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(built_in, "DEMO_PROBLEMS", 400)
    answer_with(monkeypatch, (str(number).ljust(8000, "x") for number in itertools.count()))

    def peak(rows):
        tracemalloc.start()
        try:
            results(tmp_path / str(rows), *DEMO, "--limit", rows)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    results(tmp_path, *DEMO)
    assert peak(400) - peak(100) < 300 * 1000  # Each answer is 8000 bytes.


def test_the_paired_interval_covers_the_truth():
    rng = np.random.default_rng(0)
    outcomes = np.array([(1, 1), (1, 0), (0, 1), (0, 0)])
    draws = rng.choice(outcomes, (2000, 100), p=[0.7, 0.01, 0.04, 0.25])
    intervals = [paired_difference(*draw.T.tolist()) for draw in draws]
    assert 0.94 <= np.mean([ends["low"] <= -0.03 <= ends["high"] for ends in intervals]) <= 0.99


@pytest.mark.parametrize(("lost", "rows"), [(0, 2), (0, 200), (3, 200), (7, 8)])
def test_where_rows_only_lose_the_interval_ends_as_wilsons_does(lost, rows):
    ways = "wilson", "wilsoncc"
    plain, corrected = (binomtest(lost, rows).proportion_ci(method=m) for m in ways)
    worse = [0] * lost + [1] * (rows - lost)
    high = paired_difference([1] * rows, worse)["high"]
    assert plain.high < high < corrected.high
    assert paired_difference(worse, [1] * rows)["low"] == -high


@pytest.mark.parametrize("rows", [100, 200, 400, 1000])
def test_a_loss_of_a_point_is_seldom_ruled_out(rows):
    ends = [paired_difference([1] * n + [0] * (rows - n), [0] * rows)["high"] for n in range(12)]
    assert sum(binom.pmf(n, rows, 0.01) for n, end in enumerate(ends) if end < 0.01) < 0.03


def test_the_measure_of_confidence_goes_to_every_config():
    flags = {"confidence": "margin"}
    _, found = read_candidates(["baseline", "fast"], "demo", flags, Prompting(), SCRIPT)
    assert [candidate.settings.confidence for candidate in found] == ["margin", "margin"]


def test_a_flag_goes_to_the_configs_that_it_applies_to(tmp_path, monkeypatch):
    answer_with(monkeypatch, itertools.repeat(""))
    found = results(
        tmp_path, *DEMO, "--config", "baseline", "--config", "fast", "--entropy-bound", 1
    )
    assert found["compared"]["fast"]["demo"]["settings"]["entropy_bound"] == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tasks humaneval", "add --run-code"),
        ("--tasks gsm8", "did you mean gsm8k"),
        ("--tasks mbpp_instruct --run-code", "without limits"),
        ("--tasks wikitext", "rolling likelihood"),
        ("--tasks demo --limit 0", "--limit must be"),
        ("--tasks demo --shots -1", "shots must be"),
        ("--tasks demo --threshold 0.5", "no effect"),
        ("--tasks demo --config authors/llada", "none for demo"),
        ("--tasks gsm8k --config authors/llada --config authors/dream", "the same prompts"),
        ("--tasks gsm8k --data gsm=rows.jsonl", "did you mean gsm8k"),
        ("--tasks gsm8k --data rows.jsonl", "must look like gsm8k=FILE"),
        ("--tasks gsm8k --data gsm8k=missing.jsonl", "cannot read missing.jsonl"),
        ("--tasks gsm8k --data gsm8k=rows.jsonl", "--data gsm8k.train=FILE"),
        ("--tasks gsm8k --data gsm8k=rows.jsonl --data gsm8k.train=one.jsonl", "has 1 solved"),
        ("--tasks math --data math=rows.jsonl", "line 1: no problem in a row that has question"),
        ("--tasks bbh --data bbh=bbh.jsonl", "no subject"),
    ],
)
def test_a_mistake_is_told_in_one_line_and_nothing_is_written(
    tmp_path, monkeypatch, capsys, flags, cause
):
    monkeypatch.chdir(tmp_path)
    with_few_harness_tasks(monkeypatch)
    write_rows("rows.jsonl", ROWS["gsm8k"])
    write_rows("one.jsonl", [{"question": "One?", "answer": "#### 1"}])
    write_rows("bbh.jsonl", [{"input": "1 + 1", "target": "2"}])
    assert evaluate.main([*TINY, *flags.split(), "--output", "out"]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        (3, "demo must be an object, not 3"),
        ({"shot": 1}, "unknown setting 'shot'; did you mean shots?"),
        ({"shots": True}, "shots must be a whole number from 0 to 1024, not True"),
        ({"task": 1}, "task must be text, not 1"),
        ({"released": "yes"}, "released must be true or false, not 'yes'"),
        ({"published": {"model": "a", "score": 1}}, "published.tokens_per_second is missing"),
        ({"published": {"scor": 1}}, "unknown key 'scor'; did you mean score?"),
    ],
)
def test_a_mistake_in_a_config_is_named_before_the_model_is_opened(
    tmp_path, capsys, section, cause
):
    (config := tmp_path / "mine.json").write_text(json.dumps({"benchmarks": {"demo": section}}))
    assert evaluate.main([*DEMO, "--config", str(config), "--output", str(tmp_path)]) == 2
    assert capsys.readouterr().err == f"error: {config}: {cause}\n"


@pytest.mark.slow
def test_without_the_extra_the_commands_give_help_and_ask_for_it():
    program = """
import contextlib, sys
sys.modules.update(dict.fromkeys(["lm_eval", "datasets", "matplotlib", "optuna"]))
from jax_slowfast import bench, evaluate, tune
for command in bench, evaluate, tune:
    with contextlib.suppress(SystemExit):
        command.main(["--help"])
for command in evaluate, tune:
    assert command.main(["--tasks", "demo", "--output", "out"]) == 2
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout.count("usage:"), done.stderr.count("needs the eval extra")) == (3, 2)


def test_another_program_s_results_are_left_alone(tmp_path):
    (tmp_path / "results.json").write_text("{}")
    assert evaluate.main([*DEMO, "--output", str(tmp_path)]) == 2
    assert (tmp_path / "results.json").read_text() == "{}"


@pytest.mark.slow
def test_the_command_runs_as_a_module(tmp_path):
    flags = [*TINY, *data_flags("humaneval", tmp_path), *SHORT]
    command = [sys.executable, "-m", "jax_slowfast.evaluate", *flags, "--output", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, without_compiling(done.stderr)) == (0, "")
    assert "| humaneval | default | 1 | pass@1 | program | 0.00 (0.00 to 79.35) |" in done.stdout
