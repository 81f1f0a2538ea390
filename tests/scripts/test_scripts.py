import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from scripts.benchmarks.race import break_even
from scripts.benchmarks.random_weights import RandomCheckpoint
from scripts.benchmarks.shapes import SHAPES
from scripts.check_device import Stage, main
from scripts.device_check import denoising

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.mark.external
def test_the_device_check_runs_on_a_cpu_beside_pytorch(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"].replace("level=0", "level=2"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # On busy cores, PyTorch's threads only spin.
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    report = tmp_path / "report.md"
    flags = ["--traces", "1", "--rounds", "1", "--cpu-layers", "1", "--slack", "5"]
    subprocess.run(
        [sys.executable, SCRIPTS / "check_device.py", *flags, "--output", report], check=True
    )
    for line in (
        "runs that differ, of 3 | 0 |",
        "| answers that differ from PyTorch's | 0 |",
        "| a 32-token pass over its floor | ",
        "| batch 8 over PyTorch | ",
        "| default | streamed | ",
        "gemma-tiny: answers that differ, of 20 | 0 |",
        "Every stage passed",
    ):
        assert line in report.read_text()


@pytest.mark.slow
def test_the_denoising_stage_has_the_published_sizes_and_can_time_a_step(tmp_path):
    like = {"quantize": "int4", "like": str(denoising.TINY)}
    full = RandomCheckpoint(tmp_path / "full", denoising.FULL_SIZE, **like)
    assert replace(full.description.architecture, formats=()) == SHAPES["diffusion-gemma"]
    row = denoising.time_step(RandomCheckpoint(tmp_path / "tiny", {}, **like), 24)
    assert float(row["found"]) > 0


def test_a_stage_that_aborts_hangs_or_disagrees_fails_alone(tmp_path):
    (program := tmp_path / "stages.py").write_text(
        "import os, sys, time\n"
        "print('begun', sys.argv[1])\n"
        "if sys.argv[1] == 'aborts': print('last words', file=sys.stderr); os.abort()\n"
        "if sys.argv[1] == 'hangs': time.sleep(600)\n"
        "if sys.argv[1] == 'disagrees': print('| FAILED |')\n"
    )
    limits = {"aborts": 60, "hangs": 3, "disagrees": 60, "passes": 60}
    stages = [Stage(name, name, limit, program=program) for name, limit in limits.items()]
    report = tmp_path / "report.md"
    assert main(["--output", str(report)], stages) == 1
    text = report.read_text()
    assert all(f"begun {name}" in text for name in ("aborts", "disagrees", "passes"))
    assert "status -6" in text and "last words" in text and "stopped after 3 s" in text
    assert text.endswith("**FAILED: aborts, hangs, disagrees.**\n\n")


def test_diffusion_breaks_even_where_the_line_through_its_times_meets_the_baselines():
    steps, seconds = [16, 4], [2.6, 1.4]  # A second for the prefill, and a tenth for each step.
    assert break_even(steps, seconds, target=4.2, length=64) == "2.0"
    assert break_even(steps, seconds, target=1.1, length=64) == "never"


@pytest.mark.parametrize("spot", ["0", "1"])
def test_the_tpu_launcher_passes_each_word_on_as_it_is_and_the_token_unseen(tmp_path, spot):
    gcloud, log = tmp_path / "gcloud", tmp_path / "calls.jsonl"
    gcloud.write_text(
        f"#!{sys.executable}\nimport json, shutil, sys\n"
        f"print(json.dumps(sys.argv[4:]), file=open({str(log)!r}, 'a'))\n"
        f"if 'scp' in sys.argv: shutil.copy(sys.argv[6], {str(tmp_path)!r})\n"
        "sys.exit('describe' in sys.argv)\n"
    )
    gcloud.chmod(0o755)
    words = ["generate", "--prompt", 'it\'s $(date) "x";\n你好']
    place = {"TPU_NAME": "t", "TPU_ZONE": "z", "TPU_TYPE": "v5litepod-16", "TPU_SPOT": spot}
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HF_TOKEN": "made-up", **place}
    subprocess.run([SCRIPTS / "launch_tpu.sh", *words], env=environment, check=True)

    calls = [json.loads(line) for line in log.read_text().splitlines()]
    assert [call[0] for call in calls] == ["describe", "create", "scp", "ssh", "ssh"]
    assert {"--version=v2-alpha-tpuv5-lite", "--zone=z"} <= set(calls[1])
    assert ("--spot" in calls[1]) == (spot == "1")
    token = tmp_path / "slowfast-token"
    assert (token.read_text(), token.stat().st_mode & 0o77) == ("made-up", 0)
    assert "made-up" not in log.read_text()
    remote = calls[-1][3].replace("--command=bash", "printf '%s\\0'")
    heard = subprocess.check_output(["bash", "-c", remote], text=True)
    assert heard.split("\0")[2:] == [*words, "--distributed", ""]


def test_a_tpu_job_outlives_its_connection_and_starts_once(tmp_path):
    (command := tmp_path / "slowfast-env/bin/slowfast").parent.mkdir(parents=True)
    command.write_text(
        '#!/bin/sh\necho "$1 $(cat "$HF_TOKEN_PATH")" >> starts; echo begun\n'
        "for _ in $(seq 600); do [ -e go ] && echo ended && exit 3; sleep 0.1; done\n"
    )
    command.chmod(0o755)
    (tmp_path / "slowfast-token").write_text("made-up")
    call = ["bash", SCRIPTS / "tpu_job.sh", "jobs/1", "a b"]
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(call, start_new_session=True, **options) as first:
        assert first.stdout.readline() == "begun\n"
        os.killpg(first.pid, signal.SIGHUP)
    with subprocess.Popen(call, **options) as second:
        assert second.stdout.readline() == "begun\n"
        (tmp_path / "go").touch()
        assert (second.stdout.read(), second.wait()) == ("ended\n", 3)
    assert subprocess.run(call, **options).returncode == 3
    assert (tmp_path / "starts").read_text() == "a b made-up\n"
