"""The commands on causal models, and on several models in one run."""

import json
import os

import pytest
from evaluating import ROWS, answer_with, data_flags, read_rows, results, write_rows
from support import A2D_SIZES, BLOCK_TRACES, REFERENCE, publish

import jax_slowfast as sf
from jax_slowfast import bench, generate, tune
from jax_slowfast.benchmark.floor import Rates
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.cli.flags import settings_from
from jax_slowfast.cli.generate import build_parser
from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.generator import Generator
from jax_slowfast.evaluation.configs import Candidate, as_baselines

LLADA, SDAR = (str(REFERENCE / name) for name in ("llada-tiny", "sdar-tiny"))
SMALL = ["--gen-length", "8", "--mesh", "data=1"]


@pytest.fixture
def baseline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt_ids": BLOCK_TRACES[0]["prompt_ids"]}))
    return str(publish(tmp_path / "qwen", "qwen3", A2D_SIZES | {"max_position_embeddings": 4096}))


def test_flags_go_on_top_of_the_models_own_defaults(baseline, tmp_path):
    flags = ["--model", SDAR, *SMALL, "--input", "in.jsonl", "--stats", "stats.json"]
    for more, threshold in (([], 0.85), (["--threshold", "0.5"], 0.5)):
        assert generate.main(flags + more) == 0
        found = json.loads((tmp_path / "stats.json").read_text())["settings"]
        wanted = {"sampler": "threshold", "threshold": threshold, "block_length": 4}
        assert found.items() >= (wanted | {"cache": "exact"}).items()


def test_a_row_that_the_model_cannot_follow_fails_alone(baseline, tmp_path):
    write_rows("in.jsonl", [{"prompt": "w1", "cfg_scale": 1}, {"prompt": "w1"}])
    flags = ["--model", SDAR, *SMALL, "--input", "in.jsonl", "--output", "out.jsonl"]
    assert generate.main([*flags, "--row-settings"]) == 1
    bad, good = read_rows("out.jsonl")
    assert "cfg_scale is refused" in bad["error"] and good["tokens"]


@pytest.mark.parametrize("flag", ["--config", "--json-schema"])
def test_a_file_that_is_read_twice_may_be_a_pipe(flag):
    out, into = os.pipe()
    with os.fdopen(out), os.fdopen(into, "w") as pipe:
        pipe.write('{"seed": 7}')
        pipe.close()
        arguments = build_parser().parse([flag, f"/dev/fd/{out}"])
        first, second = (settings_from(arguments) for _ in range(2))
    assert first == second != Settings()


def test_the_baseline_keeps_a_processor_and_its_settings(registries):
    @sf.register("shift")
    class Shift(sf.LogitsProcessor):
        shift: float = sf.setting(1.0, sf.Values(float), "added to every logit")

        def __call__(self, logits, position, canvas):
            return logits + self.shift

    steering = {"processor": "shift", "shift": 3, "regex": "a"}
    found = as_baselines([Candidate("a", Settings(cache="dllm", **steering))])[0].settings
    assert found == Settings(sampler="autoregressive", **steering)


@pytest.mark.slow
def test_bench_holds_one_model_at_a_time(baseline, tmp_path, monkeypatch):
    monkeypatch.setattr(Rates, "measure", lambda model: Rates(1e9, 1e15))
    events = []
    for owner, name in ((Checkpoint, "load"), (Generator, "unload")):

        def noted(*arguments, name=name, real=getattr(owner, name), **options):  # noqa: B008
            events.append(name)
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, noted)
    flags = ["--model", baseline, "--versus", LLADA, "--config", "slowfast", "--no-early-stop"]
    flags += ["--input", "in.jsonl", "--rounds", "1", "--output", "b.json"]
    assert bench.main(flags + SMALL) == 0
    figures = json.loads((tmp_path / "b.json").read_text())["configs"]
    assert list(figures) == ["qwen.autoregressive", "llada-tiny.slowfast"]
    assert figures["qwen.autoregressive"]["passes"] == 8
    assert events == ["load", "unload"] * 2


def test_evaluate_gives_the_baseline_the_first_configs_prompts_and_length(
    baseline, tmp_path, monkeypatch
):
    config = {"cache": "dllm", "gen_length": 40, "raw": True, "benchmarks": {"gsm8k": {"shots": 1}}}
    (tmp_path / "mine.json").write_text(json.dumps(config))
    answer_with(monkeypatch, [row["answer"] for row in ROWS["gsm8k"]] + ["#### 4"] * 7)
    flags = ["--model", baseline, "--versus", LLADA, "--config", "mine.json", "--mesh", "data=1"]
    found = results(tmp_path / "out", *flags, *data_flags("gsm8k", tmp_path))
    first, other = found["tasks"]["gsm8k"], found["compared"]["llada-tiny.mine"]["gsm8k"]
    assert (first["settings"]["sampler"], first["settings"]["gen_length"]) == ("autoregressive", 40)
    assert (first["shots"], first["score"], other["shots"]) == (1, 1, 1)
    assert other["difference"]["mean"] == pytest.approx(-6 / 7)


def test_a_config_that_one_model_cannot_follow_is_refused_with_its_name(baseline, capsys):
    assert bench.main(["--model", LLADA, "--versus", SDAR, "--config", "fast-dllm"]) == 2
    assert "sdar-tiny: cache dual is refused" in capsys.readouterr().err


@pytest.mark.slow
def test_tune_searches_only_what_a_block_causal_model_can_follow(baseline, tmp_path, capsys):
    (tmp_path / "p.txt").write_text("\n".join(f"w{n} w{n + 1}" for n in range(12)))
    flags = ["--input", "p.txt", "--output", "t.json", "--max-loss", "99", "--trials", "2"]
    sdar = ["--model", SDAR, *SMALL, "--batch-size", "1"]
    assert tune.main([*sdar, *flags]) == 0
    assert generate.main([*sdar, "--config", "t.json", "--input", "p.txt"]) == 0
    assert tune.main(["--model", baseline, *SMALL, *flags, "--overwrite"]) == 2
    assert "autoregressive" in capsys.readouterr().err
