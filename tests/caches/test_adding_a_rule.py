"""The manual's cache rule, added to a copy of the package as a contributor would add it."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_one_file_and_one_line_give_a_rule_with_its_own_flag(tmp_path):
    section = (ROOT / "docs" / "development.md").read_text().split("## Adding")[1]
    code, command = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    for folder in ("jax_slowfast", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "jax_slowfast/caches/periodic.py").write_text(code)
    with (tmp_path / "jax_slowfast/caches/__init__.py").open("a") as file:
        file.write("from jax_slowfast.caches import periodic\n")

    def run(*flags):
        words = [*shlex.split(command)[1:], *flags, "--stats", "stats.json"]
        subprocess.run([sys.executable, "-m", "jax_slowfast", *words], cwd=tmp_path, check=True)
        return json.loads((tmp_path / "stats.json").read_text())

    cached, exact = run(), run("--period", "1")
    assert (cached["settings"]["cache"], cached["settings"]["period"]) == ("periodic", 2)
    assert cached["rows_computed"] / cached["steps"] < exact["rows_computed"] / exact["steps"]
