import json
import os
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
    subprocess.run(
        [sys.executable, SCRIPTS / "check_device.py", *flags, "--output", report], check=True
    )
    assert "| batch 8, answers with PyTorch's tokens | 1 of 1 |" in report.read_text()
    assert "| traces that differ, of 3 | 0 |" in report.read_text()
    assert "| a 32-token pass over its floor | " in report.read_text()
    assert "| fast-dllm | " in report.read_text()


def test_the_tpu_launcher_passes_each_word_on_as_it_is(tmp_path):
    gcloud, log = tmp_path / "gcloud", tmp_path / "calls.jsonl"
    gcloud.write_text(
        f"#!{sys.executable}\nimport json, sys\n"
        f"print(json.dumps(sys.argv[4:]), file=open({str(log)!r}, 'a'))\n"
        "sys.exit('describe' in sys.argv)\n"
    )
    gcloud.chmod(0o755)
    words = ["generate", "--prompt", 'it\'s $(date) "x";\n你好']
    place = {"TPU_NAME": "t", "TPU_ZONE": "z", "TPU_TYPE": "v5litepod-16", "TPU_SPOT": "1"}
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **place}
    subprocess.run([SCRIPTS / "launch_tpu.sh", *words], env=environment, check=True)

    calls = [json.loads(line) for line in log.read_text().splitlines()]
    assert [call[0] for call in calls] == ["describe", "create", "scp", "ssh", "ssh"]
    assert {"--version=v2-alpha-tpuv5-lite", "--spot", "--zone=z"} <= set(calls[1])
    remote = calls[-1][3].replace("--command=slowfast-env/bin/slowfast", "printf '%s\\0'")
    heard = subprocess.check_output(["bash", "-c", remote], text=True)
    assert heard.split("\0") == [*words, "--distributed", ""]
