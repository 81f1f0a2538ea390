import json
import os
import subprocess
import sys
from pathlib import Path

import check_device

SCRIPTS = Path(check_device.__file__).parent


def test_the_device_check_runs_on_a_cpu(tmp_path):
    report = tmp_path / "report.md"
    flags = ["--traces", "llada-00", "--presets", "fast-dllm", "--problems", "1", "--rounds", "1"]
    assert check_device.main([*flags, "--output", str(report)]) == 0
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
