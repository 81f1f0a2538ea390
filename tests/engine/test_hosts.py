"""Two real processes on loopback, each in a folder of its own."""

import json
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from evaluating import ROWS, TINY, read_rows, results, write_rows
from support import REFERENCE, without_compiling

from jax_slowfast import generate
from jax_slowfast.engine.devices.hosts import Hosts, SharedUsage
from jax_slowfast.engine.usage import Usage
from jax_slowfast.errors import InputError

FLAGS = ["--model", str(REFERENCE / "llada-tiny"), "--gen-length", "8", "--batch-size", "2"]
FLAGS += ["--sampler", "fixed", "--temperature", "1", "--input", "in.txt", "--output", "out.jsonl"]
IMPATIENT = """
from jax_slowfast.engine.devices import hosts
hosts.SILENCE_SECONDS = 10
from jax_slowfast.__main__ import main
main()
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(generate.__file__).parents[1]))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()

    def start_hosts(*flags, follower=(), job=("generate", *FLAGS)):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        command = [sys.executable, "-c", IMPATIENT, *job, *flags, "--distributed"]
        command += ["--coordinator", address, "--hosts", "2", "--host-index"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        hosts = [
            subprocess.Popen([*command, "0"], **pipes),
            subprocess.Popen([*command, "1", *follower], cwd="other", **pipes),
        ]
        for host in hosts:
            stack.callback(host.kill)
        return hosts

    with ExitStack() as stack:
        yield start_hosts


def write_prompts(count):
    Path("in.txt").write_text("".join(f"w{index % 190}\n" for index in range(count)))


def finish(hosts):
    ends = [(*host.communicate(timeout=240), host.returncode) for host in hosts]
    return [(out, without_compiling(err), status) for out, err, status in ends]


@pytest.mark.slow
def test_a_killed_host_fails_the_job_and_a_resumed_one_equals_one_process(start):
    write_prompts(20_000)
    leader, follower = start()
    output, kept = Path("out.jsonl"), []
    # Odd rows are the follower's.
    while leader.poll() is None and not any(row["id"] % 2 for row in kept):
        time.sleep(0.02)
        lines = output.read_text().split("\n")[:-1] if output.exists() else []
        kept = [json.loads(line) for line in lines]
    follower.kill()
    (_, _, status), _ = finish([leader, follower])
    assert status != 0

    # The lone host may have gone far ahead, so keep a part of its rows, in a shorter job.
    lines = [line for line in output.read_text().split("\n")[:-1] if json.loads(line)["id"] < 40]
    output.write_text("".join(f"{line}\n" for line in lines[:30]))
    write_prompts(60)
    assert finish(start("--resume", "--stats", "stats.json")) == [("", "", 0)] * 2
    stats = json.loads(Path("stats.json").read_text())
    assert (stats["hosts"], stats["resumed_rows"] + stats["rows"]) == (2, 60)
    assert stats["resumed_rows"] == len(lines[:30]) > 0
    assert not list(Path("other").iterdir())

    together = output.read_text()
    assert generate.main([*FLAGS, "--overwrite", "--mesh", "data=1"]) == 0
    assert output.read_text() == together


@pytest.mark.slow
def test_two_hosts_evaluate_answers_and_likelihoods_as_one_does(start):
    questions = [{"question": f"w{n}", "choices": ["w1", "w2 w3", "w4", "w5"]} for n in range(3)]
    write_rows("a.jsonl", ROWS["gsm8k"])
    write_rows("b.jsonl", [{**row, "answer": 0} for row in questions])
    flags = [*TINY[:4], "--tasks", "gsm8k,mmlu_anatomy", "--shots", "0", "--gen-length", "8"]
    flags += ["--data", "gsm8k=a.jsonl", "--data", "mmlu_anatomy=b.jsonl", "--batch-size", "1"]
    flags += ["--sweep", "seed=1,2"]
    ended = finish(start("--output", "two", job=("evaluate", *flags)))
    assert [status for *_, status in ended] == [0, 0]
    assert json.loads(Path("two/results.json").read_text())["tasks"]["gsm8k"]["hosts"] == 2
    results(Path("one"), *flags, "--mesh", "data=1")
    assert Path("two/sweep.csv").read_text() == Path("one/sweep.csv").read_text()
    for name in (f"{task}.default.seed-2.samples.jsonl" for task in ("gsm8k", "mmlu_anatomy")):
        assert read_rows(Path("two", name)) == read_rows(Path("one", name))


@pytest.mark.slow
def test_a_host_with_no_prompts_does_not_hold_up_a_converted_checkpoint(start):
    write_prompts(1)
    ended = finish(start("--model", str(REFERENCE / "llada-tiny-converted-v1")))
    assert ended == [("", "", 0)] * 2 and len(read_rows("out.jsonl")) == 1


@pytest.mark.slow
def test_each_host_keeps_its_programs_and_takes_a_rows_own_settings(start, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "programs")
    write_rows("in.jsonl", [{"prompt": "w1", "max_tokens": n} for n in (6, 3)])
    ended = finish(start("--input", "in.jsonl", "--row-settings", "--no-early-stop"))
    assert ended == [("", "", 0)] * 2
    assert [len(row["token_ids"]) for row in read_rows("out.jsonl")] == [6, 3]
    assert list(Path("other/programs").glob("*-host"))


def test_the_stats_cover_all_hosts():
    usage = Usage(load_seconds=100)
    shared = SharedUsage(usage)
    usage.load_seconds, usage.compile_seconds, usage.slot_steps = 105, 1, 10
    report = {"load_seconds": 3, "compile_seconds": 31, "slot_steps": 4}
    shared.add({1: report}, waited=20)
    shared.add({1: report | {"slot_steps": 7}, 2: report}, waited=20)
    assert (usage.load_seconds, usage.compile_seconds, usage.slot_steps) == (105, 31, 21)


@pytest.mark.parametrize(
    ("variables", "devices"),
    [
        ({"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2"}, []),
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NUM_NODES": "2"}, None),
        ({"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2", "JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, []),
        ({}, None),
    ],
)
def test_a_process_that_has_a_node_to_itself_takes_all_its_gpus(monkeypatch, variables, devices):
    def initialize(*_, local_device_ids, **__):
        raise ValueError(f"asked for {local_device_ids}")

    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr("jax.config.update", lambda *_: None)
    monkeypatch.setattr("jax.distributed.initialize", initialize)
    with pytest.raises(InputError) as refusal:
        Hosts("127.0.0.1:1", 2, 0)
    assert f"asked for {devices}" in str(refusal.value)


def test_a_host_with_another_model_ends_the_job(start):
    write_prompts(4)
    leader, follower = finish(start(follower=["--model", str(REFERENCE / "dream-tiny")]))
    assert "host 1 has another model" in leader[1]
    assert leader[2] == follower[2] == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--hosts 2", "go together"),
        ("--coordinator 127.0.0.1:1 --hosts 2 --host-index 0", "with --distributed"),
        ("--distributed --coordinator 127.0.0.1:1 --hosts 2 --host-index 2", "below --hosts 2"),
        ("--distributed --coordinator 127.0.0.1 --hosts 2 --host-index 0", "must look like"),
    ],
)
def test_flags_are_checked_before_any_connection(capsys, flags, cause):
    assert generate.main(flags.split()) == 2
    assert cause in capsys.readouterr().err
