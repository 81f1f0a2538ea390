"""Meshes of four CPU devices, and the plan that chooses among them."""

import dataclasses
import re
from types import SimpleNamespace

import jax
import pytest
from support import (
    REFERENCE,
    SCRIPT,
    STACKED,
    TRACES,
    assert_matches,
    exactly,
    on_devices,
    sample,
    thinned,
    tiny,
)

from jax_slowfast import generate
from jax_slowfast.checkpoint.published import PublishedTensors
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.checkpoint.tensors import parameters
from jax_slowfast.cli import runtime
from jax_slowfast.config.settings import Settings
from jax_slowfast.decoding.recipe import Recipe
from jax_slowfast.engine.batch.program import BatchShape, Program
from jax_slowfast.engine.devices import memory as planning
from jax_slowfast.engine.devices.memory import GIB, MemoryPlan
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request
from jax_slowfast.errors import InputError
from jax_slowfast.models.hardware import Hardware
from scripts.absent_devices.full_size import CACHES, CAUSAL, FullSize
from scripts.absent_devices.targets import TARGETS
from scripts.benchmarks.shapes import SHAPES

LLADA_8B = SHAPES["llada-8b"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "case"), thinned([("data=2,model=2", "dream-27"), ("data=4", "llada-18")], 2)
)
def test_traces_match_on_replicas_with_refill(mesh, case):
    traces = [trace for trace in TRACES if trace["id"].startswith(case)] * 4
    name, prompts = traces[0]["model"], [trace["prompt_ids"] for trace in traces]
    rows = sample(on_devices(name, mesh), tiny(name)[1], prompts, **traces[0]["options"])
    for row, trace in zip(rows, traces, strict=True):
        assert_matches(row, trace)


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "case"), [("model=2", "dream-27"), ("data=1", "llada-16")])
def test_traces_match_with_the_layers_stacked_as_on_a_tpu(monkeypatch, mesh, case):
    traces = [trace for trace in TRACES if trace["id"].startswith(case)]
    name, prompts = traces[0]["model"], [trace["prompt_ids"] for trace in traces]
    conventions = tiny(name)[1]
    monkeypatch.setattr(Hardware, "of", lambda *_: STACKED)
    (model,) = on_devices(name, mesh)
    (stack,) = model.layers
    assert (
        stack.up.weight[...].addressable_shards[0].data.size * len(stack.up.weight.devices())
        == stack.up.weight.size
    )
    rows = sample(model, conventions, prompts, **traces[0]["options"])
    for row, trace in zip(rows, traces, strict=True):
        assert_matches(row, trace)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "cache", "target", "format"),
    [
        ("llada-8b", "default", "v4", None),
        ("llada-8b", "dllm", "v6e", "int8"),
        ("llada-8b", "none", "v6e", None),
        ("dream-7b", "drafts", "v5e-4", None),
        ("llada2-mini", "exact", "v5e-4", "int8"),
        ("llada2-mini", "exact", "v5p", None),
        ("dream-7b", "none", "v5e-4", "nvfp4"),
    ],
)
def test_the_full_size_loop_lowers_for_a_tpu(shape, cache, target, format):
    """This goes as far as the program and kernels that a TPU's compiler is given."""
    plan = TARGETS[target].plan(SHAPES[shape].narrowed(format), compiles=False)
    program = FullSize(plan, (CACHES | CAUSAL)[cache], 2).program
    text = program.trace().lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in text
    assert ("@gmm" in text) == (shape == "llada2-mini" and not format)
    if program.cache:  # Only the keys that V-verify picks are scattered.
        keys = "x".join(map(str, program.cache.layers[0].keys.shape))
        assert bool(re.search(rf"}}\) : \(tensor<{keys}xbf16>, tensor<\d+x1xi32>", text)) == (
            cache == "dllm"
        )


@pytest.mark.parametrize(
    ("dtype", "format", "cache", "block"),
    thinned(
        [
            ("bfloat16", None, "dual", 1),
            ("bfloat16", "int8", "dllm", 64),
            ("float32", "int8", "none", 64),
            ("bfloat16", "int4", "none", 64),
        ],
        2,
    ),
)
@pytest.mark.slow
def test_a_cpu_holds_no_widened_copy_of_the_layers_or_the_head(dtype, format, cache, block):
    architecture = dataclasses.replace(LLADA_8B, layers=LLADA_8B.layers[:2]).narrowed(format)
    plan = MemoryPlan.choose(architecture, dtype=dtype, mesh="data=1")
    settings = Settings(sampler="threshold", gen_length=64, cache=cache, block_length=block)
    recipe = Recipe.build(settings, SCRIPT)
    memory = (
        Program(plan.models[0], recipe, BatchShape(1, 64))
        .trace()
        .lower()
        .compile()
        .memory_analysis()
    )
    planned = plan.bytes_needed(recipe, 64, 1) - plan.weight_bytes
    assert memory.temp_size_in_bytes < planned < plan.weight_bytes


@pytest.mark.parametrize(
    ("shape", "format", "least"),
    [
        ("llada-8b", None, [256, 3, 4]),
        ("llada-8b", "int8", [256, 7, 9]),
        ("llada-8b", "int4", [256, 9, 11]),
        ("dream-7b", None, [256, 18, 33]),
        ("dream-7b", "int8", [256, 36, 74]),
    ],
)
def test_a_4090_has_room_for_the_released_batches(shape, format, least):
    plan = TARGETS["4090"].plan(SHAPES[shape].narrowed(format), compiles=False)
    for cache, slots in zip(("none", "dllm", "dual"), least, strict=True):
        assert plan.largest_batch(Recipe.build(CACHES[cache], SCRIPT), 1536) >= slots


def test_each_device_holds_its_own_shard_alone():
    first, second = (parameters(model) for model in on_devices("dream-tiny", "data=2,model=2"))
    assert first["embedding"].devices().isdisjoint(second["embedding"].devices())
    for name, weight in first.items():
        share = weight[...].addressable_shards[0].data.size / weight.size
        assert share == (1 if "norm" in name else 0.5), name


@pytest.mark.slow
def test_the_kv_cache_is_sharded_and_never_gathered():
    (model,) = on_devices("llada-tiny", "model=2")
    recipe = Recipe.build(Settings(sampler="threshold", cache="dual"), tiny("llada-tiny")[1])
    program = Program(model, recipe, BatchShape(3, 64))
    positions, channels = (keys := program.cache.layers[0].keys).shape
    assert keys.sharding.shard_shape(keys.shape) == (positions, channels // 2)
    text = program.trace().lower().compile().as_text()
    assert "all-reduce" in text
    assert not re.search(rf"\[{positions},\d+\]\S* all-(gather|reduce|to-all)", text)


@pytest.mark.parametrize(
    ("mesh", "cause"),
    [
        ("model=8", "model=8 does not divide the model's 28 heads"),
        ("data=4,model=2", "8 devices on this host, which has 4"),
        ("data=0", "must look like"),
        ("data=2,data=2", "must look like"),
        ("2x2", "must look like"),
    ],
)
def test_a_mesh_is_refused_with_the_numbers(mesh, cause):
    with pytest.raises(InputError, match=cause):
        MemoryPlan.choose(SHAPES["dream-7b"], mesh=mesh)


@pytest.mark.parametrize(
    ("gib", "int8", "mesh"),
    [(32, False, (4, 1)), (16, False, (2, 2)), (16, True, (4, 1)), (8, False, (1, 4))],
)
def test_the_default_mesh_has_as_many_replicas_as_fit(gib, int8, mesh):
    architecture = LLADA_8B.narrowed("int8" if int8 else None)
    plan = MemoryPlan.choose(architecture, dtype="bfloat16", capacity=gib * GIB)
    assert tuple(plan.mesh.values()) == mesh


@pytest.mark.parametrize(("gib", "dtype"), [(64, "float32"), (24, "bfloat16")])
def test_a_cpu_takes_float32_where_it_fits(gib, dtype):
    assert MemoryPlan.choose(LLADA_8B, devices=jax.devices()[:1], capacity=gib * GIB).dtype == dtype


def test_a_cpu_keeps_to_its_container(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "CONTAINER_LIMITS", [tmp_path / "limit"])
    (tmp_path / "limit").write_text(f"{GIB}\n")
    assert MemoryPlan.choose(LLADA_8B, mesh="data=1").capacity == GIB
    (tmp_path / "limit").write_text("max\n")
    assert MemoryPlan.choose(LLADA_8B, mesh="data=1").capacity > GIB


def with_room_for(slots, monkeypatch):
    checkpoint = Checkpoint(str(REFERENCE / "llada-tiny"))
    plan = MemoryPlan.choose(checkpoint.description.architecture, mesh="data=1")
    needed = plan.bytes_needed(Recipe.build(exactly(gen_length=64), SCRIPT), 64, slots)
    monkeypatch.setattr(planning, "_capacity", lambda *_: needed)
    return checkpoint


def test_the_default_batch_is_what_fits_and_a_long_prompt_fails_alone(monkeypatch):
    generator = Generator(with_room_for(2, monkeypatch), mesh="data=1")
    requests = [Request("w1")] * 5 + [Request("w1 " * 400)]
    results = list(generator.generate_many(requests, exactly(gen_length=64)))
    assert generator.latest.slots == 2
    assert [result.index for result in results if "out of memory" in str(result.error)] == [5]


@pytest.mark.parametrize(("room", "advice"), [(0, "--quantize int8"), (2, "--batch-size 2")])
def test_a_job_that_cannot_fit_is_told_before_the_weights_load(
    tmp_path, monkeypatch, capsys, room, advice
):
    checkpoint = with_room_for(room, monkeypatch)
    monkeypatch.delattr(PublishedTensors, "read")
    (tmp_path / "in.txt").write_text("w1\n" * 4)
    flags = ["--model", checkpoint.name, "--mesh", "data=1", "--gen-length", "64"]
    flags += ["--sampler", "slowfast"]
    assert generate.main([*flags, "--batch-size", "4", "--input", str(tmp_path / "in.txt")]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert "out of memory" in message and advice in message


@pytest.mark.parametrize("chosen", [{}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}])
def test_commands_take_most_of_a_gpu_unless_the_user_chose(monkeypatch, chosen):
    monkeypatch.setattr(runtime.os, "environ", {"JAX_COMPILATION_CACHE_DIR": "", **chosen})
    runtime.prepare_jax()
    assert runtime.os.environ.get("XLA_CLIENT_MEM_FRACTION") == (None if chosen else "0.92")


def test_a_gpu_that_jax_cannot_size_is_asked_through_nvidia_smi(tmp_path, monkeypatch):
    gpu = SimpleNamespace(platform="gpu", memory_stats=lambda: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="unset XLA_PYTHON_CLIENT_ALLOCATOR"):
        planning._capacity(gpu, 1)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 81920; echo 24000\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert planning._capacity(gpu, 1) == int(0.92 * 24000 * 2**20)
