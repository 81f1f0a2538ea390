"""Mixtures of experts: the kernels, and their thousands of tensors on the way in and out."""

import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.pallas import tpu as pltpu
from safetensors.numpy import load_file, save_file
from support import A2D_SIZES, REFERENCE, load_model, publish, sample, save_adapter, tiny, weights

import jax_slowfast as sf
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.checkpoint.writer import write
from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.kernels import cuda_experts, tpu_experts
from jax_slowfast.models.kernels.experts import Pairs, Routes, mix
from jax_slowfast.models.modules import Mlp, linears
from jax_slowfast.models.narrow.formats import FORMATS

LLADA2 = REFERENCE / "llada2-tiny"
SIZES = Architecture(
    vocab_size=8, width=128, mlp_width=8, heads=1, kv_heads=1, layers=(), norm_eps=1
)
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "expert_intermediate_size": 8}
MOE |= {**A2D_SIZES, "moe_layer_freq": [0, 1], "dense_intermediate_size": 40, "qk_layernorm": True}
EXPERT = "model.layers.1.mlp.experts.{}.up_proj.weight"


def example(format=None):
    """Expert 0 has more tokens than any tile, expert 5 none, and 6 is no expert."""
    rng = np.random.default_rng(0)
    chosen = np.stack(
        [np.zeros(100, int), rng.choice([1, 2, 3, 4, 6], 100, p=[0.5, 0.3, 0.1, 0.02, 0.08])], 1
    )
    routes = Routes(jnp.asarray(chosen), jnp.asarray(rng.random((100, 2)), jnp.float32))
    experts = Mlp(SIZES, 64, rngs := nnx.Rngs(0), experts=6)
    for linear in linears(experts).values() if format else ():
        linear.narrow(FORMATS[format], rngs, Hardware())
    return experts, jnp.asarray(rng.normal(size=(100, 128)), jnp.float32), routes


def every_expert(experts, h, routes):
    outputs = jnp.stack([jax.tree.map(lambda a, n=n: a[n], experts)(h) for n in range(6)])
    shares = (jax.nn.one_hot(routes.chosen, 6) * routes.weights[..., None]).sum(1)
    return jnp.einsum("xtd,tx->td", outputs, shares)


@pytest.mark.parametrize("format", [None, "int8", "nvfp4"])
def test_each_kernel_gives_the_weighted_sum_of_the_chosen_experts(format):
    experts, h, routes = example(format)
    expected = jax.jit(every_expert)(experts, h, routes)
    np.testing.assert_allclose(
        jax.jit(partial(mix, Hardware()))(experts, h, routes), expected, atol=1e-5
    )
    on_a_gpu = jax.jit(partial(cuda_experts.mix, rows=16, interpret=True))
    np.testing.assert_allclose(on_a_gpu(experts, h, Pairs.of(routes, 6)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "format"), [("grouped", None), ("dense", None), ("dense", "nvfp4")]
)
def test_so_do_a_tpu_s(kernel, format, monkeypatch):
    monkeypatch.setattr(tpu_experts, "DENSE_TOKENS", 64)
    experts, h, routes = example(format)
    strict = pltpu.InterpretParams(uninitialized_memory="nan", out_of_bounds_reads="raise")
    run = (
        partial(tpu_experts.grouped, interpret=strict) if kernel == "grouped" else tpu_experts.dense
    )
    found = jax.jit(run)(experts, h, Pairs.of(routes, 6))
    np.testing.assert_allclose(found, jax.jit(every_expert)(experts, h, routes), atol=1e-5)


def test_an_expert_that_nobody_chose_is_never_read():
    experts, h, routes = example()
    broken = jax.tree.map(lambda stack: stack.at[5].set(jnp.nan), experts)
    assert jnp.isfinite(jax.jit(partial(mix, Hardware()))(broken, h, routes)).all()


def test_the_gradient_is_that_of_the_plain_sum():
    experts, h, routes = example()

    def gradients(function):
        def loss(experts, h, shares):
            return jnp.square(function(experts, h, Routes(routes.chosen, shares))).sum()

        return jax.jit(jax.grad(loss, (0, 1, 2)))(experts, h, routes.weights)

    found, expected = gradients(partial(mix, Hardware())), gradients(every_expert)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-3, rtol=1e-4), found, expected)


def test_experts_in_int8_lie_whole_on_the_devices_of_a_mesh():
    tokens = np.load(REFERENCE / "llada2-tiny-logits.npz")["token_ids"][:, :16]
    call = jax.jit(lambda model: model(tokens))
    expected = call(load_model(Checkpoint(str(LLADA2), quantize="int8")))
    assert 0 < abs(expected - call(tiny("llada2-tiny")[0])).mean() < 0.1
    model = load_model(Checkpoint(str(LLADA2), quantize="int8"), mesh="model=2")
    shard = model.layers[1].mixture.experts.down.weight[...].addressable_shards[0].data
    assert (shard.shape, shard.dtype) == ((8, 64, 16), np.int8)
    np.testing.assert_allclose(call(model), expected, atol=1e-4)


def test_experts_come_back_bit_for_bit_through_either_format(tmp_path):
    write(Checkpoint(str(LLADA2)), tmp_path / "orbax", dtype="bfloat16", published=False)
    model = sf.load(tmp_path / "orbax", dtype="bfloat16", mesh="data=1")
    model = model.with_network(model.network)
    model.save(tmp_path / "saved")
    before = {k: v for path in LLADA2.glob("*.safetensors") for k, v in load_file(path).items()}
    after = load_file(tmp_path / "saved/model.safetensors")
    assert {k: v.tobytes() for k, v in after.items()} == {k: v.tobytes() for k, v in before.items()}
    assert model.network.layers[1].mixture.router_bias.dtype == np.float32
    copies = [Checkpoint(str(each)) for each in (LLADA2, tmp_path / "orbax", tmp_path / "saved")]
    assert len({each.fingerprint() for each in [*copies, model._generator.checkpoint]}) == 1


def test_an_adapter_changes_its_own_expert_alone(tmp_path):
    module, a, b = EXPERT.format(3).removesuffix("weight"), np.ones((2, 64)), np.ones((16, 2))
    adapter = save_adapter(
        tmp_path / "lora", {f"{module}lora_A.weight": a, f"{module}lora_B.weight": b}
    )
    before, after = (
        weights(LLADA2, adapter=each)["layers.1.mixture.experts.up.weight"]
        for each in (None, str(adapter))
    )
    np.testing.assert_allclose((after - before).mean((1, 2)), 6 * np.eye(16)[3], atol=1e-5)


def test_a_missing_expert_is_named(tmp_path):
    folder = shutil.copytree(LLADA2, tmp_path / "copy")
    for path in folder.glob("*.safetensors"):
        save_file({k: v for k, v in load_file(path).items() if k != EXPERT.format(11)}, path)
    with pytest.raises(sf.InputError, match=f"lacks the tensor {EXPERT.format(11)}"):
        weights(folder)


@pytest.mark.slow
def test_llada_moe_is_bidirectional_and_takes_v_verify(tmp_path):
    model = sf.load(publish(tmp_path / "moe", "llada", MOE), mesh="data=1")
    assert [layer.spec.routed for layer in model.network.layers] == [False, True]
    options = {
        "gen_length": 8,
        "sampler": "fixed",
        "cache": "dllm",
        "prompt_interval": 1,
        "response_interval": 1,
    }
    (state,) = sample(model.network, model.conventions, [[5, 6, 7]], **options)
    call = jax.jit(lambda network, tokens: jax.nn.softmax(network(tokens))[0])
    for position, step in enumerate(state.unmask_step):
        canvas = np.array([[5, 6, 7, *np.where(state.unmask_step < step, state.response, 198)]])
        found = call(model.network, canvas)[3 + position, state.response[position]]
        assert found == pytest.approx(state.confidence[position], abs=1e-4)
