"""The `tune` command, on the demo."""

import json

import pytest
from evaluating import answer_with
from support import REFERENCE

from jax_slowfast import tune
from jax_slowfast.config.presets import load_settings
from jax_slowfast.demo.problems import unseen_chats


@pytest.fixture
def prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [chat[0]["content"] for chat, _ in unseen_chats(6, 0)]
    (tmp_path / "p.txt").write_text("\r\n".join(lines * 2), "utf-8-sig")
    (tmp_path / "few.txt").write_text("\n".join(lines[:2] * 5))


ONE_PROGRAM = "--gen-length 48 --sampler threshold --cache none --batch-size 2 --mesh data=1"


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["--tasks demo --limit 6", "--input p.txt"])
def test_the_command_writes_a_config_and_resumes(prompts, tmp_path, capsys, rows):
    flags = f"{rows} --output t.json --max-loss 50 {ONE_PROGRAM}".split()
    assert tune.main([*flags, "--trials", "2"]) == 0
    assert "2 candidates on 4 rows" in capsys.readouterr().out
    assert load_settings("t.json").sampler == "threshold"
    assert (tmp_path / "t.frontier.png").read_bytes().startswith(b"\x89PNG")

    before = json.loads((tmp_path / "t.search.json").read_text())
    assert tune.main(flags) == 2
    assert tune.main([*flags, "--resume", "--seed", "1"]) == 2
    assert "another choice of settings" in capsys.readouterr().err
    assert tune.main([*flags, "--resume", "--trials", "3"]) == 0
    after = json.loads((tmp_path / "t.search.json").read_text())
    assert (after["plain"], after["candidates"][:-1]) == (before["plain"], before["candidates"])


@pytest.mark.slow
def test_a_plain_sampler_with_nothing_to_lose_is_refused(prompts, tmp_path, monkeypatch, capsys):
    answer_with(monkeypatch, ["Mia begins with"] * 6)
    flags = f"--tasks demo --limit 6 --output t.json {ONE_PROGRAM}"
    assert tune.main(flags.split()) == 2
    assert "The plain sampler scores 0.0" in capsys.readouterr().err
    assert not (tmp_path / "t.json").exists()


def test_a_journal_of_format_version_1_still_resumes(prompts, tmp_path):
    stored = (REFERENCE / "search-v1.json").read_text()
    (tmp_path / "t.search.json").write_text(stored)
    flags = f"--input p.txt --output t.json --max-loss 50 {ONE_PROGRAM} --resume --trials 3"
    assert tune.main(flags.split()) == 0
    before, after = json.loads(stored), json.loads((tmp_path / "t.search.json").read_text())
    kept = [run | {"repeats": []} for run in (before["plain"], *before["candidates"])]
    assert [after["plain"], *after["candidates"][:-1]] == kept


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give either --input"),
        ("--input few.txt", "at least 6 different rows"),
        ("--input p.txt --max-loss nan", "--max-loss must be"),
        ("--input p.txt --shots 0", "--shots needs --tasks"),
        ("--input p.txt --temperature 1", "needs --tasks"),
        ("--input p.txt --threshold 0.5 --slow-steps 2", "would have no effect"),
        ("--input p.txt --sampler fixed", "is not searched"),
        ("--input p.txt --output p.txt --overwrite", "is also the input"),
        ("--input p.txt --output few.txt --resume", "holds no tuned config"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(prompts, tmp_path, capsys, flags, message):
    assert tune.main(["--output", "t.json", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"p.txt", "few.txt"}
