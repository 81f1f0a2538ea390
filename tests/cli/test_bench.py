"""The `bench` command's counts and files. No test here depends on a time."""

import json

import pytest
from support import REFERENCE, TRACES

from jax_slowfast import bench
from jax_slowfast.benchmark.floor import Rates

TINY = ["--model", str(REFERENCE / "llada-tiny"), "--gen-length", "64", "--mesh", "data=1"]


@pytest.mark.slow
def test_a_comparison_with_a_profile(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Rates, "measure", lambda model: Rates(1e9, 1e15))
    trace = TRACES[0]
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt_ids": trace["prompt_ids"]}))
    flags = "--config slowfast --config fast-dllm --no-early-stop --rounds 2 --input in.jsonl"
    assert bench.main([*TINY, *flags.split(), "--output", "b.json", "--profile", "profile"]) == 0
    figures = json.loads((tmp_path / "b.json").read_text())["configs"]
    plain, rows = figures["slowfast"], len(trace["prompt_ids"]) + 64
    assert (plain["passes"], plain["rows_computed"]) == (trace["steps"], trace["steps"] * rows)
    assert len(plain["seconds"]) == 2
    assert [(group["rows"], group["passes"]) for group in plain["passes_by_width"]] == [(rows, 14)]
    assert [group["rows"] for group in figures["fast-dllm"]["passes_by_width"]] == [rows, 32]
    assert f"| slowfast | {rows} | 14 | " in capsys.readouterr().out
    (profile,) = tmp_path.glob("profile/**/*.xplane.pb")
    assert all(scope in profile.read_bytes() for scope in (b"tiled_pass", b"/mlp/", b"/head/"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rounds 0", "--rounds must be"),
        ("--config authors/llada", "only evaluate reads"),
        ("--config slowfast --threshold 0.5", "no effect"),
        ("--distributed", "unknown argument"),
        ("--context-length 70", "too long"),
        (f"--output {__file__}", "holds no timings"),
    ],
)
def test_mistakes_are_named(capsys, flags, cause):
    assert bench.main([*TINY, *flags.split()]) == 2
    assert cause in capsys.readouterr().err
