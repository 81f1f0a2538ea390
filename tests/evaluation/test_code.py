"""Cleaning up model-written code, and the limits that it runs within."""

import psutil
import pytest
from evaluating import ROWS, TINY, answer_with, read_rows, results, write_rows

from jax_slowfast.evaluation.tasks import programs, sandbox

(PROBLEM,) = ROWS["humaneval"]
WHOLE = "def twice(n):\n    return 2 * n\n"


@pytest.mark.parametrize(
    ("chat", "answer"),
    [
        (False, "    return 2 * n\n\nassert twice(1) == 3\nx = input()\nAnd that is how it"),
        (False, "    return n * TWO\nONE = 1\nTWO = ONE + 1\n    cut off ("),
        (True, f"Run:\n```sh\npip install x\n```\n```\ntwice(4)\n```\n```Python\n{WHOLE}```"),
        (True, f"```python\nfrom __future__ import annotations\n{WHOLE}print(twice("),
        (True, "```python\n    return 2 * n\n```"),
        (True, "1. Write:\n   ```python\n   def twice(n):\n       return 2 * n\n   ```"),
        (True, f"Sure, here it is:\n\n{WHOLE}\nThis doubles the number."),
        (True, f"Here: ```python\n{WHOLE.rstrip()}```"),
        (
            True,
            "```py\ndef go(n):\n  return 2 * n\n```\nThen:\n```\ndef twice(n): return go(n)\n```",
        ),
        (True, f"```python{WHOLE}```"),
        (True, f"Here:\n```python {WHOLE}```\nDone."),
        (True, f"```{WHOLE}```"),
        (True, "```python def twice(n): return 2 * n```"),
        (True, "```python    return 2 * n\n```"),
        (True, f"{WHOLE.rstrip()}```\nThat doubles it."),
        (False, "    return 2 * n```\nThat doubles it."),
        (False, "    return 2 * n```That doubles it."),
        (False, "    fence = '```'\n    return 2 * n"),
        (True, '```python3.11 title="a.py"\n    return 2 * n\n```'),
        (True, f" {WHOLE}n = int(input())\nassert twice(1) == 7"),
        (True, f"[BEGIN]\r\n@(lambda f: f)\r\n{WHOLE}[DONE]"),
        (False, "    f\"{'\u00a0'}\"\n    return 2 * n"),
    ],
)
def test_a_right_function_passes_whatever_surrounds_it(chat, answer):
    assert sandbox.runs_to_its_end(programs.humaneval(PROBLEM, answer, chat=chat))
    wrong = answer.replace("2 * n", "3 * n").replace("ONE = 1", "ONE = 2")
    assert not sandbox.runs_to_its_end(programs.humaneval(PROBLEM, wrong, chat=chat))
    if "def twice" in answer:
        assert sandbox.runs_to_its_end(programs.mbpp(ROWS["mbpp"][0], answer, chat=True))


@pytest.mark.parametrize(
    "program",
    [
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        f"bytearray({sandbox.MEMORY_BYTES})",
        f"print('x' * {2 * sandbox.OUTPUT_BYTES}, flush=True)",
        f"import pathlib; pathlib.Path('big').write_text('x' * {2 * sandbox.OUTPUT_BYTES})",
        "input()",
        "import os; os.environ['SLOWFAST_SECRET']",
    ],
)
def test_a_program_that_leaves_early_or_passes_a_limit_fails(monkeypatch, capfd, program):
    monkeypatch.setenv("SLOWFAST_SECRET", "1")
    assert not sandbox.runs_to_its_end(program)
    assert capfd.readouterr() == ("", "")


def test_a_program_leaves_no_file_and_no_child(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = f"""
import pathlib, subprocess, sys
pathlib.Path("litter").touch()
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
pathlib.Path({str(tmp_path / "pid")!r}).write_text(str(child.pid))
"""
    assert sandbox.runs_to_its_end(program)
    assert [path.name for path in tmp_path.iterdir()] == ["pid"]
    pid = int((tmp_path / "pid").read_text())
    children = [process for process in psutil.process_iter() if process.pid == pid]
    _, alive = psutil.wait_procs(children, timeout=5)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


def test_an_endless_loop_costs_one_row(tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "SECONDS", 3)
    answer_with(monkeypatch, ["    while True: pass\n", "    return n + n\n"])
    data = f"humaneval={write_rows(tmp_path / 'in.jsonl', [PROBLEM] * 2)}"
    results(tmp_path, *TINY, "--tasks", "humaneval", "--data", data, "--run-code", "--raw")
    samples = read_rows(tmp_path / "humaneval.default.samples.jsonl")
    assert [sample["metrics"]["pass@1,program"] for sample in samples] == [0, 1]
