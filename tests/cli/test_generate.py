"""The `generate` command: its rows, its stats, its exit statuses, and resuming."""

import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import REFERENCE, TRACES, edit_json, without_compiling

from jax_slowfast import generate
from jax_slowfast.cli import runtime
from jax_slowfast.io.terminal import printable

TINY = ["--model", str(REFERENCE / "llada-tiny"), "--gen-length", "64", "--batch-size", "2"]
TINY += ["--mesh", "data=1"]
SAMPLED = [*TINY, "--temperature", "1"]
CASES = [TRACES[index] for index in (2, 1, 0)]
ROWS = [{"prompt_ids": trace["prompt_ids"]} for trace in CASES]
# A test runner in the background passes on that SIGINT is to be ignored.
AS_IN_A_TERMINAL = """
import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("jax_slowfast.generate", run_name="__main__")
"""
COMMAND = [sys.executable, "-c", AS_IN_A_TERMINAL]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(generate.__file__).parents[1]))
    monkeypatch.chdir(tmp_path)
    write_rows("in.jsonl", ROWS)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The output of a sampled run that nothing interrupts."""
    folder = tmp_path_factory.mktemp("whole")
    write_rows(folder / "in.jsonl", ROWS)
    assert run(f"--input={folder}/in.jsonl", f"--output={folder}/out.jsonl", base=SAMPLED) == 0
    return (folder / "out.jsonl").read_text()


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def parse_rows(text):
    return [json.loads(line) for line in text.splitlines()]


def run(*flags, base=TINY):
    return generate.main([*base, "--input", "in.jsonl", "--output", "out.jsonl", *flags])


@pytest.mark.slow
def test_each_row_may_have_settings_of_its_own(capsys):
    changes = [
        {},
        {"temperature": 1, "seed": 3, "max_tokens": 24},
        {"sampler": "fixed", "steps": 8},
    ]
    changes.append({"max_tokens": 10**6})
    write_rows("in.jsonl", [{"prompt": "w1 w2", **change} for change in changes])
    assert run() == 0
    assert capsys.readouterr().err.count("--row-settings applies them") == 1
    plain = parse_rows(Path("out.jsonl").read_text())
    assert all(row["token_ids"] == plain[0]["token_ids"] for row in plain)
    assert run("--row-settings", "--resume") == 2

    assert run("--row-settings", "--overwrite", "--stats", "stats.json") == 1
    rows = parse_rows(Path("out.jsonl").read_text())
    assert rows[0] == plain[0] and "too long" in rows[3]["error"]
    assert json.loads(Path("stats.json").read_text())["canvas_tokens"] == 64 + 24 + 64 + 10**6
    for n, flags in (
        (1, "--temperature 1 --seed 3 --gen-length 24"),
        (2, "--sampler fixed --steps 8"),
    ):
        write_rows("in.jsonl", [{"prompt": "w1 w2", "id": n}])
        assert run("--overwrite", *flags.split()) == 0
        (alone,) = parse_rows(Path("out.jsonl").read_text())
        for name in ("token_ids", "unmask_step"):
            assert rows[n][name] == alone[name]
        assert rows[n]["unmask_step"] != plain[n]["unmask_step"]


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("RESOURCE_EXHAUSTED: 9 GB\nmore")])
def test_running_out_of_memory_gets_advice(monkeypatch, capsys, error):
    def load(*_):
        raise error

    monkeypatch.setattr("jax_slowfast.checkpoint.reader.Checkpoint.load", load)
    assert run() == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert "out of memory" in message and "--batch-size" in message


def test_rows_and_stats():
    rows = [{"prompt_ids": trace["prompt_ids"], "note": [1], "text": "mine"} for trace in CASES]
    write_rows("in.jsonl", [{**rows[0], "id": "first"}, *rows[1:]])
    assert run("--sampler", "slowfast", "--no-early-stop", "--stats", "stats.json") == 0
    results = parse_rows(Path("out.jsonl").read_text())
    assert [row["id"] for row in results] == ["first", 1, 2]
    for row, trace in zip(results, CASES, strict=True):
        assert (row["token_ids"], row["unmask_step"]) == (trace["token_ids"], trace["unmask_step"])
        assert row["confidence"] == pytest.approx(trace["confidence"], abs=1e-3)
        assert row["steps"] == row["passes"] == trace["steps"]
        assert row["rows_computed"] == sum(
            len(trace["prompt_ids"]) + view for view in trace["view"]
        )
        assert (row["note"], row["input_text"]) == ([1], "mine")

    stats = json.loads(Path("stats.json").read_text())
    assert (stats["rows"], stats["canvas_tokens"], stats["steps"], stats["passes"]) == (
        3,
        192,
        49,
        49,
    )
    assert stats["tokens"] == sum(row["tokens"] for row in results)
    assert stats["tokens_per_second"] == pytest.approx(stats["tokens"] / stats["generate_seconds"])
    assert {"load_seconds", "compile_seconds", "device", "versions"} <= stats.keys()
    assert (stats["settings"]["rules"], stats["settings"]["min_confidence"]) == ("llada", 0.3)
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out.jsonl", "stats.json"]


@pytest.mark.slow
def test_a_pipe_carries_rows_alone_and_never_imports_torch():
    # An import of a module that is None in sys.modules fails.
    code = "import sys; sys.modules['torch'] = None; from jax_slowfast.__main__ import main; main()"
    command = [sys.executable, "-c", code, "generate", *TINY, "--input", "-"]
    done = subprocess.run(
        command, input=Path("in.jsonl").read_text(), text=True, capture_output=True
    )
    assert (done.returncode, without_compiling(done.stderr)) == (0, "")
    assert [row["id"] for row in parse_rows(done.stdout)] == [0, 1, 2]


def test_one_prompt_prints_its_answer_alone(capsys):
    trace = CASES[0]
    prompt, answer = (
        [f"w{token}" for token in trace[name]] for name in ("prompt_ids", "token_ids")
    )
    prompt = ["<|bos|>" if word == "w196" else word for word in prompt]
    flags = ["--sampler", "slowfast", "--prompt", " ".join(prompt), "--stop", f" {answer[3]}"]
    assert generate.main([*TINY, *flags]) == 0
    assert capsys.readouterr() == (" ".join(answer[:3]) + "\n", "")


def test_a_failed_row_gives_status_1_and_the_rest_are_done():
    write_rows("in.jsonl", [{"prompt": "w1 " * 500}, {"prompt": "w1"}])
    assert run() == 1
    failed, fine = parse_rows(Path("out.jsonl").read_text())
    assert failed["finish_reason"] == "error"
    assert "context of 512" in failed["error"]
    assert failed["error_code"] == "context_length_exceeded"
    assert fine["token_ids"] and not {"error", "error_code"} & fine.keys()
    assert run("--resume") == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gen-lenght", "8"], "did you mean --gen-length"),
        (["--high-confidence", "85"], "from 0 to 1"),
        (["--high-confidence", "0,9"], "not '0,9'"),
        (["--steps", "8"], "belongs to sampler fixed"),
        (["--gen-length", "512"], "context of 512"),
        (["--batch-size", "0"], "batch_size"),
        (["--config", "slowfst"], "did you mean slowfast"),
        (["--model", "/no/such/folder"], "neither a folder"),
        (["--input", "absent.jsonl"], "cannot read absent.jsonl"),
        (["--input", "."], "cannot read"),
        (["--prompt", "w1"], "not allowed with"),
        (["--output", "no/folder/out.jsonl"], "cannot write"),
        (["--output", "./in.jsonl", "--overwrite"], "is also the input"),
        (["--stats", "out.jsonl"], "is also the output"),
        (["--stats", "in.jsonl"], "is also the input"),
    ],
    ids=str,
)
def test_a_mistake_gives_status_2_and_one_line(capsys, flags, cause):
    before = Path("in.jsonl").read_bytes()
    assert run(*flags) == 2
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert cause in err
    assert [path.read_bytes() for path in Path().iterdir()] == [before]


@pytest.mark.parametrize("flags", [[], ["--resume"], ["--overwrite", "--gen-length", "512"]])
@pytest.mark.parametrize("content", ["precious\n", "precious", '{"id": 1, "mine": true}'])
def test_a_refused_run_leaves_the_output_as_it_is(flags, content):
    Path("out.jsonl").write_text(content)
    assert run(*flags) == 2
    assert Path("out.jsonl").read_text() == content


def test_overwrite_replaces_everything():
    Path("out.jsonl").write_text("old\n" * 9999)
    assert run("--overwrite") == 0
    assert len(parse_rows(Path("out.jsonl").read_text())) == 3


@pytest.mark.parametrize("torn", [0, 3, 40, -1])
def test_resume_computes_only_what_is_missing(whole, torn):
    lines = whole.splitlines(keepends=True)
    Path("out.jsonl").write_text(lines[2] + lines[0][:torn])
    assert run("--resume", "--stats", "stats.json", base=SAMPLED) == 0
    assert Path("out.jsonl").read_text() == whole
    assert json.loads(Path("stats.json").read_text())["rows"] == 2


def test_resume_refuses_to_mix_runs(whole, capsys):
    Path("out.jsonl").write_text(whole)
    write_rows("changed.jsonl", [{"prompt": "w1"}] * 3)
    write_rows("fewer.jsonl", [{"prompt_ids": CASES[0]["prompt_ids"]}])
    for flags, cause in [
        (["--window", "3"], "settings"),
        (["--model", str(REFERENCE / "dream-tiny")], "model"),
        (["--dtype", "bfloat16"], "dtype"),
        (["--input", "changed.jsonl"], "input"),
        (["--input", "fewer.jsonl"], "input"),
    ]:
        assert run("--resume", *flags, base=SAMPLED) == 2
        assert cause in capsys.readouterr().err
        assert Path("out.jsonl").read_text() == whole


@pytest.mark.parametrize("changed", ["template", "weights"])
def test_a_model_that_changed_in_place_is_another_model(llada_copy, capsys, changed):
    assert run("--model", str(llada_copy)) == 0
    if changed == "template":
        edit_json(llada_copy / "tokenizer_config.json", chat_template="{{ messages }}")
    else:
        shard = min(llada_copy.glob("*.safetensors"))
        shard.write_bytes(shard.read_bytes()[:-4] + b"\1\1\1\1")
    assert run("--model", str(llada_copy), "--resume") == 2
    assert "another model" in capsys.readouterr().err


def test_a_resumed_run_tries_failed_rows_again():
    write_rows("in.jsonl", [{"prompt": "w1 " * 40}, {"prompt": "w2"}])
    assert run("--context-length", "80") == 1
    assert run("--resume") == 0
    rows = parse_rows(Path("out.jsonl").read_text())
    assert [(row["id"], "error" in row) for row in rows] == [(0, False), (1, False)]

    kept, long = {"id": "a", "prompt": "w2"}, {"prompt": "w1 " * 40}
    write_rows("in.jsonl", [kept, long | {"id": "mended"}, long | {"id": "deleted"}])
    assert run("--context-length", "80", "--overwrite") == 1
    write_rows("in.jsonl", [kept, {"id": "mended", "prompt": "w1"}])
    assert run("--context-length", "80", "--resume") == 0
    assert [row["id"] for row in parse_rows(Path("out.jsonl").read_text())] == ["a", "mended"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--input in.jsonl --stats rows.txt", "holds no stats"),
        ("--input in.jsonl --stats -", "not a regular file"),
        ("--input rows.txt", "name it .jsonl"),
        ("--input rows.json", "name it .jsonl"),
        ("--raw", "give --prompt or --input"),
        ("--prompt w1 --stop ---", "with ="),
        ("--prompt w1 --config ~nobody-at-all/x", "neither a file"),
        ("--prompt w1 --model ~nobody-at-all/x", "neither a folder"),
    ],
)
def test_slips_are_named_and_cost_no_file(capsys, flags, cause):
    for name in ("rows.txt", "rows.json"):
        write_rows(name, [{"prompt": "w1"}] * 2)
    assert generate.main([*TINY, *flags.split()]) == 2
    assert cause in capsys.readouterr().err
    assert len(parse_rows(Path("rows.txt").read_text())) == 2


def test_a_dash_is_standard_output_and_stats_replace_stats(capsys):
    for _ in range(2):
        assert generate.main([*TINY, "--input", "in.jsonl", "--output", "-", "--stats", "s"]) == 0
        assert len(parse_rows(capsys.readouterr().out)) == 3


def test_results_of_format_version_1_still_resume():
    stored = (REFERENCE / "results-v1.jsonl").read_text()
    Path("out.jsonl").write_text(stored)
    assert run("--resume", "--sampler", "slowfast", "--stats", "stats.json") == 0
    assert Path("out.jsonl").read_text().startswith(stored)
    assert json.loads(Path("stats.json").read_text())["resumed_rows"] == 2


@pytest.mark.parametrize(
    ("sent", "status"),
    [(signal.SIGINT, 130), pytest.param(signal.SIGKILL, -9, marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_an_interrupted_run_keeps_its_rows(sent, status):
    write_rows("in.jsonl", [{"prompt": f"w{index % 190}"} for index in range(2000)])
    output = Path("out.jsonl")
    with subprocess.Popen(
        [*COMMAND, *SAMPLED, "--input", "in.jsonl", "--output", output], stderr=subprocess.PIPE
    ) as process:
        while process.poll() is None and not (
            output.exists() and output.read_text().count("\n") > 3
        ):
            time.sleep(0.02)
        process.send_signal(sent)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == status

    kept = output.read_text().split("\n")[:-1]
    needed = max(json.loads(line)["id"] for line in kept) + 4
    write_rows("in.jsonl", [{"prompt": f"w{index % 190}"} for index in range(needed)])
    assert run("--resume", "--stats", "stats.json", base=SAMPLED) == 0
    assert json.loads(Path("stats.json").read_text())["resumed_rows"] == len(kept) > 3
    resumed = output.read_text()
    assert run("--overwrite", base=SAMPLED) == 0
    assert output.read_text() == resumed


@pytest.mark.slow
def test_a_full_disk_keeps_the_rows_for_resume(whole):
    # A write past this limit is cut short and then fails, as on a full disk. It leaves a full batch
    # to do, since a smaller one may round in another way.
    code = f"""
import resource, sys
from jax_slowfast import generate
sys.dont_write_bytecode = True  # It would be cut short, and stay so.
resource.setrlimit(resource.RLIMIT_FSIZE, ({len(whole) // 2}, -1))
sys.exit(generate.main())
"""
    flags = [*SAMPLED, "--input", "in.jsonl", "--output", "out.jsonl", "--overwrite"]
    done = subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.endswith("the finished rows are kept, for --resume\n")
    assert run("--resume", "--stats", "stats.json", base=SAMPLED) == 0
    assert Path("out.jsonl").read_text() == whole
    assert json.loads(Path("stats.json").read_text())["resumed_rows"] == 1


@pytest.mark.parametrize(
    ("gpu", "tpus", "platforms", "advice"),
    [(True, 0, "", "[cuda]"), (False, 4, "", "[tpu]"), (True, 0, "cpu", ""), (False, 0, "", "")],
)
def test_an_idle_accelerator_is_pointed_out(
    tmp_path, monkeypatch, capsys, gpu, tpus, platforms, advice
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(runtime, "SYSTEM", tmp_path)
    files = {"dev/nvidiactl": ""} if gpu else {}
    # The first is a cloud machine's network card, from the same vendor.
    for slot, device in enumerate(["0x0042", *["0x006f"] * tpus]):
        files[f"sys/bus/pci/devices/{slot}/vendor"] = "0x1ae0\n"
        files[f"sys/bus/pci/devices/{slot}/device"] = f"{device}\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    runtime.note_idle_accelerator()
    assert "".join(re.findall(r"\[\w+\]", capsys.readouterr().err)) == advice


def test_control_codes_are_spelt_out():
    assert printable("a\x1b[2J\r\x9bb\n\tc") == "a\\x1b[2J\\r\\x9bb\n\tc"
