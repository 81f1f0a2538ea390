"""Sweeps, and configs that have flags after their names."""

import csv
import statistics

import pytest
from evaluating import results
from support import SCRIPT, generator

import jax_slowfast as sf
from jax_slowfast import evaluate
from jax_slowfast.engine.batch import program
from jax_slowfast.engine.generator import Generator
from jax_slowfast.evaluation.configs import Prompting, as_baselines, read_candidates
from jax_slowfast.evaluation.sweep import read_sweep
from jax_slowfast.evaluation.sweep_report import SweepReport
from jax_slowfast.serving.presets import served_settings


def labels(configs, *flags, **given):
    sweep = read_sweep(flags, {"gen_length": 8})
    _, candidates = read_candidates(configs, "demo", given, Prompting(), SCRIPT, sweep)
    return [candidate.label for candidate in candidates]


def test_each_combination_runs_under_each_config_that_it_applies_to():
    assert labels(["balanced", "fast --entropy-bound 1"], "threshold=0.5, .9,0.50", "seed=1") == [
        "balanced.threshold-0.5.seed-1",
        "balanced.threshold-0.9.seed-1",
        "fast.entropy_bound-1.0.seed-1",
    ]
    assert labels(["fast"], "temperature=0,1", "top-k=2,3") == [
        "fast.temperature-0.0",
        "fast.temperature-1.0.top_k-2",
        "fast.temperature-1.0.top_k-3",
    ]
    assert labels(["fast"], "sampler=entropy,klass", "history=1") == [
        "fast.sampler-entropy",
        "fast.sampler-klass.history-1",
    ]


def test_a_label_never_names_a_value_that_did_not_run():
    assert labels(
        ["balanced --threshold 0.9", "slowfast --sampler local-leap"], "threshold=0.5,0.8"
    ) == [
        "balanced.threshold-0.9",
        "slowfast.sampler-local-leap.threshold-0.8",
    ]
    assert len({*labels(["balanced", "balanced --threshold 0.9"], "threshold=0.5,0.9")}) == 3
    assert len(labels(["balanced"], "temperature=0,1", top_p=0.9)) == 2
    assert len(labels(["fast"], "sampler=threshold,klass", threshold=0.8)) == 2
    with pytest.raises(sf.InputError, match="threshold is given twice"):
        labels(["balanced --threshold 0.9"], threshold=0.7)
    sweep = read_sweep(["threshold=0.5,0.8", "seed=1,2"], {})
    baselines = as_baselines(
        read_candidates(["balanced"], "demo", {}, Prompting(), SCRIPT, sweep)[1]
    )
    assert [(c.label, c.settings.seed) for c in baselines] == [
        (f"autoregressive.seed-{n}", n) for n in (1, 2)
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["treshold=1"], "did you mean threshold"),
        (["threshold=0.5"], "threshold would have no effect"),
        (["seed=1,x"], "seed must be"),
        (["seed"], "has no values"),
        (["seed=1", "seed=2"], "given twice"),
        (["gen_length=4,8"], "given twice"),
        (["regex=a,b"], "cannot be swept"),
        (
            [f"{name}={','.join(map(str, range(1, 40)))}" for name in ("seed", "top_k")],
            "1,521 comb",
        ),
    ],
)
def test_a_bad_sweep_is_named(flags, cause):
    with pytest.raises(sf.InputError, match=cause):
        labels(["fast"], *flags)


def test_a_config_takes_flags_wherever_it_is_named(tmp_path):
    name, balanced = "balanced  --threshold 0.5 --no-early-stop", sf.load_settings("balanced")
    assert sf.load_settings(name) == balanced.override({"threshold": 0.5, "early_stop": False})
    assert sf.load_settings("balanced --sampler entropy --ban 'a b'").ban == ("a b",)
    served = served_settings(generator("demo"), ["balanced", name], {})
    assert [*served] == ["balanced", "balanced.threshold-0.5.early_stop-False"]
    (path := tmp_path / "my --config.json").write_text('{"seed": 3}')
    assert sf.load_settings(str(path)).seed == 3
    (path := tmp_path / "my config.json").write_text('{"seed": 3}')
    assert sf.load_settings(f"{path} --seed=4").seed == 4
    for flags, cause in [("--treshold 1", "did you mean --threshold"), ("--seed", "one argument")]:
        with pytest.raises(sf.InputError, match=cause):
            sf.load_settings(f"balanced {flags}")


def test_a_repeated_flag_points_to_sweep(capsys):
    flags = (
        "--tasks demo --output . --model no/such/ --threshold 0.5 --threshold=0.9 --ban a --ban b"
    )
    assert evaluate.main(flags.split()) == 2
    notes = [line for line in capsys.readouterr().err.splitlines() if "only the last" in line]
    assert notes == [
        "note: only the last --threshold counts; --sweep threshold=A,B runs each value"
    ]


@pytest.mark.parametrize(
    ("figures", "shown"),
    [
        ({"score": 1.0, "stderr": 0.0, "interval": (0.72, 1.0)}, "| 72.00 to 100.00 | flexible"),
        ({"score": 0.133, "stderr": 0.01}, "| 12.30 to 14.30 | flexible 82.70 | 25.0 |"),
    ],
)
def test_seeds_that_agree_claim_no_certainty_and_every_filter_is_shown(figures, shown):
    run = {"metric": "exact_match,strict", "is_share": True, "rows": 10, "errors": 0, **figures}
    run |= {"steps_per_answer": 4, "rows_computed_per_answer": 9, "repeats": 0.25}
    run["metrics"] = {"exact_match,strict": run["score"], "exact_match,flexible": 0.827}
    runs = [run | {"sweep": {"config": "fast", "values": {"seed": seed}}} for seed in (1, 2)]
    table = SweepReport({"gsm8k": runs}).markdown()
    assert shown in table and "± 0" not in table and "filters disagree" in table


@pytest.mark.slow
def test_a_sweep_compiles_once_resumes_and_gives_its_table_and_figure(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(program, "_programs", programs := program.OrderedDict())
    flags = ["--tasks", "demo_exact", "--limit", 8, "--gen-length", 48, "--mesh", "data=1"]
    flags += ["--config", "balanced --temperature 1.5", "--sweep", "threshold=0.3,0.99"]
    found = results(tmp_path, *flags, "--sweep", "seed=1,2,3")
    assert len(programs) == 1
    runs = [
        found["tasks"]["demo_exact"],
        *(run["demo_exact"] for run in found["compared"].values()),
    ]
    rows = [*csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines())]
    assert [(row["threshold"], row["config"], row["task"]) for row in rows] == [
        (threshold, "balanced.temperature-1.5", "demo_exact") for threshold in ("0.3", "0.99")
    ]
    table = capsys.readouterr().out
    for row, three in zip(rows, (runs[:3], runs[3:]), strict=True):
        scores = [run["score"] for run in three]
        mean, deviation = statistics.fmean(scores), statistics.stdev(scores)
        assert (float(row["score"]), float(row["score_std"])) == (mean, deviation)
        for cost in ("steps", "rows_computed"):
            assert float(row[cost]) == pytest.approx(sum(run[cost] for run in three) / 24)
        spread = f" ± {100 * deviation:.2f}" if deviation else ""
        assert f"| {100 * mean:.2f}{spread} | {float(row['steps']):.1f} |" in table
    assert float(rows[0]["steps"]) < float(rows[1]["steps"])
    assert (tmp_path / "sweep.png").read_bytes()[1:4] == b"PNG"
    assert b"/Type3" not in (pdf := (tmp_path / "sweep.pdf").read_bytes()) and pdf[:4] == b"%PDF"

    def nothing_is_left(self, requests, *_, **__):
        assert not list(requests)
        return iter(())

    monkeypatch.setattr(Generator, "generate_many", nothing_is_left)
    results(tmp_path, *flags, "--sweep", "seed=1,2,3")
    assert capsys.readouterr().out == table
