import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.mark.external
def test_the_device_check_runs_on_a_cpu_beside_pytorch(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # This runs for longer than it compiles.
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    report = tmp_path / "report.md"
    flags = ["--traces", "llada-00", "--presets", "fast-dllm", "--problems", "1", "--rounds", "1"]
    flags += ["--race"]  # With no lengths it is skipped, as it compiles eight more programs.
    subprocess.run(
        [sys.executable, SCRIPTS / "check_device.py", *flags, "--output", report], check=True
    )
    assert "| batch 8, answers with PyTorch's tokens | 1 of 1 |" in report.read_text()
    assert "| traces that differ, of 3 | 0 |" in report.read_text()
    assert "| a 32-token pass over its floor | " in report.read_text()
    assert "| fast-dllm | " in report.read_text()


def test_diffusion_breaks_even_where_the_line_through_its_times_meets_the_baselines():
    from race import break_even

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
