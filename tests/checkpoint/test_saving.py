"""A user's weights into the engine, and out in the published layout."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file
from support import A2D_SIZES, REFERENCE, edit_json, generator, publish

import jax_slowfast as sf
from jax_slowfast import convert
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.checkpoint.source import DEMO_FOLDER
from jax_slowfast.engine.generator import Generator

TOKENS = jnp.arange(12)[None] + 3
BERT_SIZES = {"vocab_size": 200, "hidden_size": 32, "intermediate_size": 48, "cls_token_id": 1}
BERT_SIZES |= {"num_attention_heads": 2, "num_hidden_layers": 2, "sep_token_id": 2}


def stored(folder):
    files = map(load_file, folder.glob("*.safetensors"))
    return {name: (a.dtype, a.shape, a.tobytes()) for file in files for name, a in file.items()}


def changed(network):
    return jax.tree.map(lambda a: a * np.float32(1.001) + jnp.roll(a, 1) / 4, network)


@pytest.fixture
def model():
    return sf.TextModel(generator("llada-tiny"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["demo", "dream-tiny", "a2d-qwen3", "modernbert"])
def test_reading_and_saving_gives_the_same_bits(tmp_path, name, dtype, monkeypatch):
    monkeypatch.setattr("jax_slowfast.checkpoint.export.SHARD_BYTES", 40_000)
    source = {"demo": DEMO_FOLDER, "dream-tiny": REFERENCE / name}.get(name)
    if source is None:
        source = publish(tmp_path / "mdlm", name, BERT_SIZES if name == "modernbert" else A2D_SIZES)
        edit_json(source / "tokenizer_config.json", mask_token="w1")
    model = sf.load(source, dtype=dtype, mesh="data=1")
    model.with_network(model.network).save(out := tmp_path / "out")
    assert stored(out) == stored(source)
    assert Checkpoint(str(out)).fingerprint() == Checkpoint(str(source)).fingerprint()
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert set(index["weight_map"].values()) == {path.name for path in out.glob("*.safetensors")}
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1


def test_convert_goes_there_and_back_with_the_code_that_transformers_needs(llada_copy, tmp_path):
    edit_json(llada_copy / "config.json", auto_map={"AutoModel": "modeling.Model"}, dtype="float64")
    for name, code in {"modeling": "from .sizes import A", "sizes": "1 / 0", "train": ""}.items():
        (llada_copy / f"{name}.py").write_text(code)
    assert convert.main([str(llada_copy), str(tmp_path / "a"), "--format", "safetensors"]) == 0
    assert {path.name for path in (tmp_path / "a").glob("*.py")} == {"modeling.py", "sizes.py"}
    (dtype,) = {dtype.name for dtype, *_ in stored(llada_copy).values()}
    assert json.loads((tmp_path / "a/config.json").read_text())["dtype"] == dtype
    converted = str(REFERENCE / "llada-tiny-converted-v1")
    assert convert.main([converted, str(tmp_path / "b"), "--format", "safetensors"]) == 0
    assert stored(tmp_path / "a") == stored(tmp_path / "b") == stored(llada_copy)


def test_a_save_that_fails_leaves_nothing(model, tmp_path, monkeypatch):
    from jax_slowfast.checkpoint import export

    def save_one(shard, path, metadata):
        if path.name != "0":
            raise OSError(28, "No space left on device")
        path.touch()

    monkeypatch.setattr(export, "SHARD_BYTES", 40_000)
    monkeypatch.setattr(export, "save_file", save_one)
    with pytest.raises(sf.InputError, match="No space left"):
        model.save(tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mesh", ["data=1", pytest.param("data=2,model=2", marks=pytest.mark.slow)])
def test_other_weights_generate_with_no_compile(mesh, tmp_path, caplog):
    model = sf.load(REFERENCE / "llada-tiny", mesh=mesh, batch_size=1)

    def answers(model):
        results = model.generate_many(["w1 w2", "w3"], gen_length=16, early_stop=False)
        return sorted(each.token_ids for each in results)

    before = answers(model)
    trained = model.with_network(jax.device_put(changed(model.network), jax.devices()[3]))
    with jax.log_compiles():
        after = answers(trained)
    assert "admit_and_run" not in caplog.text
    assert after != before == answers(model)
    trained.save(tmp_path / "out")
    assert answers(sf.load(tmp_path / "out", mesh=mesh, batch_size=1)) == after

    first, second = (nnx.clone(nnx.state(each.network)) for each in (model, trained))
    nnx.update(model.network, second), nnx.update(trained.network, first)
    assert (answers(model), answers(trained)) == (after, before)


def test_lora_and_changes_in_place_are_saved(tmp_path):
    model = sf.load(REFERENCE / "llada-tiny", mesh="data=1")
    layer, before = model.network.layers[1], model.network(TOKENS)
    outputs, inputs = layer.up.weight.shape
    layer.up = nnx.LoRA(inputs, 2, outputs, base_module=layer.up, rngs=nnx.Rngs(0))
    layer.up.lora_b[...] += 0.1
    model.save(tmp_path / "out")
    expected = model.network(TOKENS)
    assert abs(expected - before).max() > 0.01
    saved = sf.load(tmp_path / "out", mesh="data=1").network
    np.testing.assert_allclose(saved(TOKENS), expected, atol=1e-4)

    class Scaled(nnx.LoRA):
        def __call__(self, x):
            return 2 * super().__call__(x)

    layer.up = Scaled(inputs, 2, outputs, base_module=layer.up.base_module, rngs=nnx.Rngs(0))
    with pytest.raises(sf.InputError, match="maths of its own"):
        model.save(tmp_path / "scaled")


def test_the_tree_is_the_same_where_the_engine_stacks_its_layers(model):
    stacking = Generator(Checkpoint(str(REFERENCE / "llada-tiny")), mesh="data=1")
    hardware = replace(stacking.plan.hardware, stacks_layers=True)
    stacking.plan = replace(stacking.plan, hardware=hardware)

    def leaves(network):
        return {
            jax.tree_util.keystr(k): np.asarray(v) for k, v in jax.tree.leaves_with_path(network)
        }

    np.testing.assert_equal(leaves(stacking.network), leaves(model.network))
    trained = changed(model.network)
    stacked = stacking.with_network(trained).model
    assert len(stacked.layers) == 1
    np.testing.assert_allclose(stacked(TOKENS), trained(TOKENS), atol=1e-3)


def test_the_harness_takes_a_model_and_knows_its_weights(model):
    from jax_slowfast.harness import SlowFastLM

    others = model, model.with_network(model.network), model.with_network(changed(model.network))
    first, same, other = (SlowFastLM(each).get_model_info()["fingerprint"] for each in others)
    assert first == same != other == SlowFastLM(others[2]).get_model_info()["fingerprint"]


def test_mistakes_are_named(model, tmp_path):
    (tmp_path / "notes").write_text("mine")
    cut = jax.tree.map(lambda a: a[:-1], model.network)
    for mistake, cause in [
        (lambda: model.save(tmp_path), "holds notes"),
        (lambda: model.save(tmp_path / "a", dtype="int8"), "dtype must be"),
        (lambda: sf.load("demo", quantize="int8").save(tmp_path / "a"), "has no int8"),
        (lambda: model.with_network(nnx.state(model.network)), "nnx.merge"),
        (lambda: model.with_network(generator("demo").network), "another model's"),
        (lambda: model.with_network(cut), r"embedding is \(199,"),
        (lambda: jax.jit(model.with_network)(model.network), "inside a jit"),
    ]:
        with pytest.raises(sf.InputError, match=cause):
            mistake()
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


@pytest.mark.external
def test_transformers_loads_a_trained_model(tmp_path):
    import torch
    import transformers

    model = sf.load("answerdotai/ModernBERT-base", dtype="float32", mesh="data=1")
    network = jax.tree.map(lambda a: a * np.float32(1.01), model.network)
    model.with_network(network).save(tmp_path / "out")
    theirs, report = transformers.AutoModelForMaskedLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    tokens = np.array([tokenizer.encode("Paris is the [MASK] of France.")])
    expected = theirs(torch.tensor(tokens)).logits.detach().numpy()
    np.testing.assert_allclose(network(tokens), expected, atol=2e-3)
    assert abs(model.network(tokens) - expected).max() > 0.1
