"""The `bench` command's counts and files. No test here depends on a time."""

import json

import jax
import pytest
from support import REFERENCE, TRACES, tiny

from jax_slowfast import bench
from jax_slowfast.timing.floor import Pass, Rates
from jax_slowfast.timing.rounds import interleaved

TINY = ["--model", str(REFERENCE / "llada-tiny"), "--gen-length", "64", "--mesh", "data=1"]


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
    assert [(each["rows"], each["passes"]) for each in plain["passes_by_width"]] == [(rows, 14)]
    assert [each["rows"] for each in figures["fast-dllm"]["passes_by_width"]] == [rows, 32]
    assert f"| slowfast | {rows} | 14 | " in capsys.readouterr().out
    (profile,) = tmp_path.glob("profile/**/*.xplane.pb")
    assert all(scope in profile.read_bytes() for scope in (b"tiled_pass", b"/mlp/", b"/head/"))


@pytest.mark.parametrize("name", ["dream-tiny", "a2d-qwen3"])
def test_the_arithmetic_is_what_the_compiler_counts(name):
    model, _ = tiny(name)
    text = jax.make_jaxpr(type(model).__call__)(model, jax.numpy.zeros((1, 200), int))

    def products(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "dot_general":
                (((inner,), _), _) = equation.params["dimension_numbers"]
                yield 2 * equation.outvars[0].aval.size * equation.invars[0].aval.shape[inner]
            elif "jaxpr" in equation.params:
                yield from products(equation.params["jaxpr"])

    assert Pass(200, 200, 200).operations(model.architecture) == sum(products(text))


def test_a_floor_counts_the_weights_that_a_pass_reads():
    model, _ = tiny("llada-tiny")
    weights = 4 * (176_576 - 200 * 64)
    assert Rates(2, 8).floors(model, 10) == {"arithmetic": 5, "bandwidth": weights / 8}
    assert min(vars(Rates.measure(model)).values()) > 0


def test_runs_take_turns():
    calls = []
    runs = {name: lambda number, name=name: calls.append(f"{name}{number}") for name in "ab"}
    assert [len(times) for times in interleaved(runs, 3).values()] == [3, 3]
    assert calls == ["a0", "b0", "b1", "a1", "a2", "b2"]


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
