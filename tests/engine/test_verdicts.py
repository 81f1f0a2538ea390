"""A kernel's first meeting with a device. The CPU stands in, with kernels that are interpreted."""

import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import jax
import pytest
from filelock import FileLock

from jax_slowfast.engine.batch.program import compiler_options
from jax_slowfast.engine.devices import verdicts
from jax_slowfast.models.architecture import Experts
from jax_slowfast.models.hardware import GPU, Hardware
from jax_slowfast.models.kernels import cuda, cuda_experts, packed, trials
from jax_slowfast.models.transformer import abstract_model
from scripts.benchmarks.shapes import SHAPES

SIZES = replace(SHAPES["3m"], heads=6, kv_heads=2, head_dim=32)
HARDWARE = Hardware(kernel="cuda", query_tiles=(32,), cores=16)
interpreted = partial(cuda.attend, interpret=True)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SLOWFAST_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trials, "try_padded_attention", lambda *_: [])  # It has no interpreter.
    return tmp_path


def in_a_new_process(hardware=HARDWARE, sizes=SIZES):
    verdicts.vetted.cache_clear()
    return verdicts.vetted(hardware, sizes, "bfloat16", jax.devices()[0])


@pytest.mark.slow
def test_kernels_that_agree_are_tried_once(monkeypatch, caplog):
    sizes = replace(SIZES, experts=Experts(count=8, chosen=2, width=64))
    with monkeypatch.context() as patch:
        patch.setattr(cuda, "attend", interpreted)
        patch.setattr(cuda_experts, "mix", partial(cuda_experts.mix, interpret=True))
        assert in_a_new_process(sizes=sizes) == HARDWARE
    assert in_a_new_process(sizes=sizes) == HARDWARE  # Now they would not even compile.
    assert "fails" not in caplog.text


def heedless_of_limits(queries, *ranges, **options):
    return interpreted(queries._replace(limits=queries.limits + 999), *ranges, **options)


@pytest.mark.parametrize(
    ("kernel", "cause"), [(cuda.attend, "interpret mode"), (heedless_of_limits, "it is off by")]
)
def test_one_that_does_not_compile_or_agree_gives_way(monkeypatch, caplog, kernel, cause):
    monkeypatch.setattr(cuda, "attend", kernel)
    hardware = in_a_new_process()
    assert verdicts.vetted(HARDWARE, SIZES, "bfloat16", jax.devices()[0]) == hardware
    assert hardware.rejected == {"attention"}
    assert packed._kernel(hardware, "bfloat16", 32, None).func is packed.portable.attend
    assert caplog.text.count("fails on this device") == 1 and cause in caplog.text
    monkeypatch.setattr(cuda, "attend", interpreted)
    assert in_a_new_process() == hardware


@pytest.mark.parametrize(("what", "remembered"), [("Out of memory", False), ("vmem", True)])
def test_a_busy_device_is_not_held_against_a_kernel(monkeypatch, what, remembered):
    def exhaust(*_):
        raise RuntimeError(f"RESOURCE_EXHAUSTED: {what}")

    monkeypatch.setattr(trials, "try_attention", exhaust)
    assert in_a_new_process().rejected
    monkeypatch.setattr(trials, "try_attention", lambda *_: [])
    assert bool(in_a_new_process().rejected) == remembered


def test_another_jax_gets_another_trial(monkeypatch):
    assert in_a_new_process().rejected
    monkeypatch.setattr(jax, "__version__", "9.9")
    monkeypatch.setattr(trials, "try_attention", lambda *_: [("a case", 0.0)])
    assert not in_a_new_process().rejected


@pytest.mark.parametrize(
    ("ending", "rejected"), [(SystemExit, {"attention"}), (KeyboardInterrupt, set())]
)
def test_a_trial_that_ended_its_process_counts_unless_the_user_did(monkeypatch, ending, rejected):
    def end(*_):
        raise ending

    monkeypatch.setattr(trials, "try_attention", end)
    with pytest.raises(ending):
        in_a_new_process()
    monkeypatch.setattr(trials, "try_attention", lambda *_: [])
    assert in_a_new_process().rejected == rejected


@pytest.mark.slow
def test_on_a_gpu_a_crash_costs_only_the_trial_s_own_process(folder, monkeypatch, caplog):
    (folder / "sitecustomize.py").write_text(
        "import os\nfrom jax_slowfast.models.kernels import cuda\n"
        "cuda.attend = lambda *_, **__: os.abort()\n"
    )
    monkeypatch.syspath_prepend(folder)
    (folder / "verdicts").write_text("")  # So it cannot be told through a file.
    assert in_a_new_process(replace(HARDWARE, platform="gpu")).rejected == {"attention"}
    assert verdicts.UNFINISHED in caplog.text


def test_a_lock_that_is_never_released_stops_no_run(folder, monkeypatch):
    assert in_a_new_process().rejected == {"attention"}
    paths = [*(folder / "verdicts").glob("*.json")]
    with ExitStack() as stack:
        for path in paths:
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        assert in_a_new_process().rejected == {"attention"}
        for path in paths:
            path.unlink()
        monkeypatch.setattr(verdicts, "TRIAL_SECONDS", 0.1)
        assert in_a_new_process().rejected == {"attention"}
    assert paths and all(path.exists() for path in paths)


def test_a_folder_that_cannot_be_written_costs_only_the_memory_of_it(folder, monkeypatch):
    (folder / "verdicts").write_text("")
    assert in_a_new_process().rejected == {"attention"}


def test_loops_go_into_cuda_graphs_only_after_the_device_check_has_passed_them():
    def graphs():
        hardware = in_a_new_process(replace(GPU, kernel="portable"))
        options = compiler_options(abstract_model(SIZES, hardware=hardware))
        return "WHILE" in options["xla_gpu_enable_command_buffer"]

    verdict, seen = verdicts.Verdict(jax.devices()[0], verdicts.LOOPS_IN_GRAPHS), [graphs()]
    for fault in ("they were no faster", ""):
        verdict.write(fault)
        seen.append(graphs())
    assert seen == [False, False, True]


@pytest.mark.slow
def test_a_command_runs_without_platformdirs_where_a_folder_is_named(monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    code = "import sys; sys.modules['platformdirs'] = None; from jax_slowfast import generate; "
    code += "sys.exit(generate.main(['--gen-length', '48']))"
    assert "#### 9" in subprocess.check_output([sys.executable, "-c", code], text=True)
