import jax
import numpy as np
import pytest
from support import REFERENCE, load_model

from jax_slowfast import convert
from jax_slowfast.checkpoint.quantized import quantize
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.checkpoint.tensors import parameters


def test_each_row_is_within_half_a_step():
    weight = np.random.default_rng(0).normal(size=(4, 64)) * [[1], [1e-6], [1e4], [0]]
    whole, scale = quantize(weight)
    step = scale.astype(np.float32)[:, None]
    assert (abs(whole * step - weight) <= 0.501 * step).all()
    assert abs(whole).max(1).tolist() == [127, 127, 127, 0]


@pytest.mark.parametrize("name", ["llada-tiny", "dream-tiny"])
def test_converted_or_on_load_it_is_the_same_int8_model(tmp_path, name):
    source, output = str(REFERENCE / name), str(tmp_path / "out")
    assert convert.main([source, output, "--quantize", "int8"]) == 0
    stored, on_load = Checkpoint(output), Checkpoint(source, quantize="int8")
    assert stored.fingerprint() == on_load.fingerprint() != Checkpoint(source).fingerprint()

    reference = np.load(REFERENCE / f"{name}-logits.npz")
    logits, call = [], jax.jit(lambda model: model(reference["token_ids"]))
    for model in (load_model(stored, mesh="model=2"), load_model(on_load, mesh="model=2")):
        matrices = [w for path, w in parameters(model).items() if "layers" in path and w.ndim == 2]
        assert {str(weight.dtype) for weight in matrices} == {"int8"}
        logits.append(np.asarray(call(model)))
    np.testing.assert_equal(*logits)
    assert 0 < abs(logits[0] - reference["logits"]).mean() < 0.05
