"""Checkpoints that others have quantized."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file
from support import REFERENCE, load_model, sample, thinned

import jax_slowfast as sf
from jax_slowfast import convert
from jax_slowfast.checkpoint.published import INDEX
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.engine.devices.memory import MemoryPlan, bytes_on_a_device, total_bytes
from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.modules import linears

FOLDER = REFERENCE / "quantized"
NAMES = {
    "sdar-fp8-channel": "fp8",
    "sdar-fp8-block": "fp8",
    "sdar-int4": "int4",
    "sdar-int4-asym": "int4",
    "sdar-nvfp4": "nvfp4",
    "gemma-modelopt-nvfp4": "nvfp4",
}
SOME = ["sdar-int4-asym", "sdar-fp8-block", "gemma-modelopt-nvfp4"]
"""For the tests that compile: between them they have every part of a matrix."""
TYPES = {"BF16": jnp.bfloat16, "F32": "f4", "F8_E4M3": jnp.float8_e4m3fn, "U8": "u1"}
TYPES |= {"I32": "i4", "I64": "i8"}
DOWN = "model.layers.0.mlp.down_proj.weight"
TOKENS = np.arange(3, 19)[None]


def opened(name):
    return Checkpoint(str(FOLDER / name))


def matrices(model):
    """In NumPy's arithmetic, which no compiler reorders."""
    with jax.disable_jit():
        return {k: np.asarray(v.matrix.widened(jnp.float32)) for k, v in linears(model).items()}


def altered(folder, name, tensors=None, *, weights=None, **config):
    """A copy, in which `tensors` changes the dict of tensors, and None removes an entry."""
    shutil.copytree(FOLDER / name, folder)
    entries = json.loads((folder / "config.json").read_text())
    entries["quantization_config"]["config_groups"]["group_0"]["weights"] |= weights or {}
    entries["quantization_config"]["config_groups"]["group_0"].pop("format", None)
    entries["quantization_config"] |= config
    (folder / "config.json").write_text(json.dumps(entries))
    if tensors:
        stored = {
            name: np.frombuffer(entry["data"], TYPES[entry["dtype"]]).reshape(entry["shape"])
            for name, entry in safetensors.deserialize((folder / "model.safetensors").read_bytes())
        }
        stored |= tensors(stored)
        save_file({k: v for k, v in stored.items() if v is not None}, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize("name", NAMES)
def test_the_weights_are_the_references_and_stay_narrow(name):
    checkpoint = opened(name)
    model, reference = load_model(checkpoint), load_model(opened(f"{name}-float"))
    np.testing.assert_equal(matrices(model), matrices(reference))
    assert checkpoint.quantize == NAMES[name]

    with safetensors.safe_open(FOLDER / name / "model.safetensors", "numpy") as file:
        scaled = sum(key.endswith("weight_scale") for key in file.keys())  # noqa: SIM118
    narrow = [linear.matrix for linear in linears(model).values() if linear.format]
    assert sum(np.prod(matrix.shape[:-2]) for matrix in narrow) == scaled
    bits = 8 * total_bytes(narrow) / sum(np.prod(matrix.shape) for matrix in narrow)
    assert bits < (10.1 if NAMES[name] == "fp8" else 6)


@pytest.mark.parametrize("name", thinned(SOME, 3))
def test_converted_and_on_a_mesh_it_gives_the_float_model_s_logits(tmp_path, name):
    assert convert.main([str(FOLDER / name), str(tmp_path / "out"), "--dtype", "float32"]) == 0
    converted = Checkpoint(str(tmp_path / "out"))
    assert converted.fingerprint() == opened(name).fingerprint()
    assert converted.description == opened(name).description
    model, call = load_model(converted, mesh="model=2"), jax.jit(lambda model: model(TOKENS))
    for linear in filter(lambda linear: linear.format, linears(model).values()):
        assert 2 * bytes_on_a_device(linear.weight) == total_bytes(linear.weight)
    np.testing.assert_allclose(call(model), call(load_model(opened(f"{name}-float"))), atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", SOME)
def test_it_generates_the_float_model_s_tokens(name):
    def answers(checkpoint):
        model, prompts = load_model(checkpoint), [[5, 6, 7, 8, 9], [30, 40]]
        states = sample(model, checkpoint.conventions, prompts, gen_length=16)
        return [state.response.tolist() for state in states]

    assert answers(opened(name)) == answers(opened(f"{name}-float"))


def test_scales_keep_their_own_type_in_a_bfloat16_model(tmp_path):
    def finer(stored):
        scales = (name for name in stored if name.endswith("weight_scale"))
        return {name: stored[name].astype("f4") * 1.001 for name in scales}

    for name in ("sdar-int4", "sdar-fp8-channel"):
        checkpoint = Checkpoint(altered(tmp_path / name, name, finer))
        wide, narrow = (matrices(load_model(checkpoint, dtype)) for dtype in (None, "bfloat16"))
        np.testing.assert_equal(narrow, wide)
        assert (
            checkpoint.fingerprint()
            != Checkpoint(altered(tmp_path / f"{name}2", name)).fingerprint()
        )


def packed(numbers, bits):
    fields = (numbers + 2 ** (bits - 1)).astype("u4").reshape(len(numbers), -1, 32 // bits)
    return (fields << np.arange(0, 32, bits, dtype="u4")).sum(2, dtype="u4").view("i4")


@pytest.mark.parametrize(
    ("bits", "group", "symmetric"), [(8, None, True), (8, 32, False), (4, None, False)]
)
def test_whole_numbers_that_have_no_reference_file_in_a_second_group(
    tmp_path, bits, group, symmetric
):
    rng, half, groups = np.random.default_rng(0), 2 ** (bits - 1), 96 // (group or 96)
    codes, scale = rng.integers(-half, half, (64, 96)), rng.random((64, groups), "f4")
    zero = rng.integers(-half, half, scale.shape) * (not symmetric)
    tensors = {f"{DOWN}_packed": packed(codes, bits), f"{DOWN}_scale": scale}
    tensors |= {} if symmetric else {f"{DOWN}_zero_point": packed(zero.T, bits).T.copy()}
    weights = {"num_bits": bits, "group_size": group, "symmetric": symmetric}
    weights["strategy"] = "group" if group else "channel"
    usual = {"num_bits": 4, "strategy": "group", "group_size": 32}
    schemes = {
        "all": {"targets": ["Linear"], "weights": usual},
        "one": {"targets": [r"re:.*\.0\.mlp\.down"], "weights": weights},
    }
    schemes = {name: scheme | {"format": "pack-quantized"} for name, scheme in schemes.items()}
    options = {"format": "mixed-precision", "config_groups": schemes}
    folder = altered(tmp_path / "copy", "sdar-int4", lambda _: tensors, **options)
    expected = (codes.reshape(64, groups, -1) - zero[..., None]).astype("f4") * scale[..., None]
    found = matrices(load_model(Checkpoint(folder), mesh="model=2"))["layers.0.down"]
    np.testing.assert_equal(found, expected.reshape(64, 96))


@pytest.mark.parametrize("lone", [(), (1,)])
def test_modelopt_s_fp8_known_by_its_own_file_alone(tmp_path, lone):
    def by_tensor(stored):
        return {k: np.full(lone, 0.25, "f4") for k in stored if k.endswith("weight_scale")}

    altered(folder := tmp_path / "copy", "sdar-fp8-channel", by_tensor)
    shutil.copy(FOLDER / "sdar-fp8-channel-float/config.json", folder)
    with pytest.raises(sf.InputError, match="weight_scale, which its config does not account"):
        load_model(Checkpoint(str(folder)))
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    codes = opened("sdar-fp8-channel").tensors.read(DOWN).view(jnp.float8_e4m3fn)
    found = matrices(load_model(checkpoint := Checkpoint(str(folder))))["layers.0.down"]
    np.testing.assert_equal(found, codes.astype("f4") / 4)
    assert checkpoint.fingerprint()


def adding(name, shape=(1,), dtype="f4"):
    return {"tensors": lambda _: {name: np.ones(shape, dtype)}}


def without(name):
    return {"tensors": lambda _: {name: None}}


NAN = np.full((64, 96), np.nan, jnp.float8_e4m3fn)
EXPERT = "model.decoder.layers.0.experts.3.up_proj.weight"
REFUSED = [
    ("sdar-int4", {"quant_method": "awq"}, "quantization_config for awq"),
    ("sdar-int4", {"format": "marlin-24"}, 'format in config.json is "marlin-24"'),
    ("sdar-int4", {"weights": {"num_bits": 2}}, "with 2 bits of int"),
    ("sdar-int4", {"weights": {"actorder": "group"}}, 'actorder in config.json is "group"'),
    ("sdar-int4", {"weights": {"actorder": True}}, "actorder in config.json is true"),
    ("sdar-int4", {"weights": {"strategy": "block"}}, "strategy in config.json"),
    ("sdar-int4", {"weights": {"group_size": None}}, "group_size in config.json"),
    ("sdar-int4", {"weights": {"group_size": 16}}, r"weight_scale has shape \(\d+, 2\)"),
    ("sdar-int4", {"weights": {"group_size": 64}}, "96 columns .* make no whole groups"),
    ("sdar-int4", {"weights": {"symmetric": False}}, "lacks the tensor .*zero_point"),
    ("sdar-int4-asym", {"weights": {"symmetric": True}}, "zero_point, which its config"),
    ("sdar-int4", {"transform_config": {"config_groups": 1}}, "transform_config"),
    ("sdar-int4", {"sparsity_config": {"format": "sparse-24"}}, "sparsity_config"),
    ("sdar-int4", {"config_groups": [1]}, "must be an object"),
    ("sdar-int4", adding(f"{DOWN}_g_idx"), "weight_g_idx"),
    ("sdar-int4", adding(f"{DOWN}_scale", (64, 3)), "weight_scale is F32, not BF16"),
    ("sdar-int4", adding("model.embed_tokens.weight_scale"), "embed_tokens.weight_scale"),
    ("sdar-int4", without(f"{DOWN}_scale"), "down_proj.weight_packed"),
    ("sdar-fp8-channel", without(f"{DOWN}_scale"), "is F8_E4M3, and has no scales"),
    ("sdar-fp8-channel", adding(DOWN, (64, 96)), "is F32, not F8_E4M3"),
    ("sdar-fp8-channel", {"tensors": lambda _: {DOWN: NAN}}, "holds NaN"),
    ("sdar-fp8-block", {"weights": {"block_structure": 128}}, "block_structure"),
    ("sdar-nvfp4", without(f"{DOWN}_global_scale"), "lacks the tensor .*weight_global_scale"),
    ("gemma-modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
    ("gemma-modelopt-nvfp4", adding(EXPERT.replace("weight", "pre_quant_scale")), "pre_quant"),
    ("gemma-modelopt-nvfp4", without(f"{EXPERT}_scale"), "not all quantized alike"),
]


@pytest.mark.parametrize(("name", "changes", "message"), REFUSED, ids=[r[2] for r in REFUSED])
def test_what_cannot_be_read_exactly_is_refused_by_name(tmp_path, name, changes, message):
    folder = altered(tmp_path / "copy", name, **changes)
    with pytest.raises(sf.InputError, match=message):
        tensors = Checkpoint(folder).tensors
        [*map(tensors.read, tensors.shapes)]


def test_so_are_gguf_and_a_second_rounding(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").touch()
    for name in (tmp_path, tmp_path / "model-Q4_K_M.gguf"):
        with pytest.raises(sf.InputError, match="is GGUF"):
            Checkpoint(str(name))
    with pytest.raises(sf.InputError, match="already nvfp4, so it cannot be rounded to int8"):
        Checkpoint(str(FOLDER / "sdar-nvfp4"), quantize="int8")


def test_the_memory_plan_needs_the_index_and_no_shard(tmp_path):
    altered(folder := tmp_path / "copy", "sdar-nvfp4")
    with safetensors.safe_open(folder / "model.safetensors", "numpy") as file:
        index = {"weight_map": dict.fromkeys(file.keys(), "absent.safetensors")}
    (folder / "model.safetensors").unlink()
    (folder / INDEX).write_text(json.dumps(index))
    plan = MemoryPlan.choose(Checkpoint(str(folder)).description.architecture, mesh="data=1")
    assert plan.weight_bytes == total_bytes(load_model(opened("sdar-nvfp4")))


def test_stacked_layers_are_the_same_model(monkeypatch):
    call = jax.jit(lambda model: model(TOKENS))
    expected = call(load_model(opened("sdar-nvfp4-float")))
    monkeypatch.setattr(Hardware, "of", lambda *_: Hardware(stacks_layers=True))
    model = load_model(opened("sdar-nvfp4"), mesh="model=2")
    assert model.layers[0].down.group_scale[...].addressable_shards[0].data.shape == (3, 64, 3)
    np.testing.assert_allclose(call(model), expected, atol=2e-4)


@pytest.mark.external
def test_diffusiongemma_with_nvfp4_experts_weighs_what_nvidia_s_does(shared, tmp_path):
    """That is 18.8 GB, of which the vision tower, which is not loaded, is about 1.1."""
    published = shared / "published/diffusiongemma-26B-A4B-it"
    names = json.loads((published / INDEX).read_text())["weight_map"]
    names = [name for name in names if ".experts." not in name] + [
        f"model.decoder.layers.{layer}.experts.{expert}.{matrix}_proj.weight{suffix}"
        for layer, expert in np.ndindex(30, 128)
        for matrix in ("gate", "up", "down")
        for suffix in ("", "_scale", "_scale_2")
    ]
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(names, "a.safetensors")}))
    shutil.copy(published / "config.json", tmp_path)
    shutil.copy(FOLDER / "gemma-modelopt-nvfp4/hf_quant_config.json", tmp_path)
    architecture = Checkpoint(str(tmp_path)).description.architecture
    plan = MemoryPlan.choose(architecture, dtype="bfloat16", mesh="data=1")
    assert plan.weight_bytes == pytest.approx(17.7e9, rel=0.01)
