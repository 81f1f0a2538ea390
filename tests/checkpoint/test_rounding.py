"""`--quantize`."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import REFERENCE, load_model

from jax_slowfast import convert
from jax_slowfast.checkpoint.quantized import rounding
from jax_slowfast.checkpoint.quantized.rounding import quantize
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.checkpoint.tensors import parameters
from jax_slowfast.errors import InputError
from jax_slowfast.models.modules import linears
from jax_slowfast.models.narrow.formats import FORMATS, INT8
from jax_slowfast.models.narrow.matrix import Matrix

INT4 = FORMATS["int4"]


def test_each_row_is_within_half_a_step():
    weight = np.random.default_rng(0).normal(size=(4, 64)) * [[1], [1e-6], [1e4], [0]]
    whole, scale = quantize(weight, INT8).values()
    step = scale.astype(np.float32)[:, None]
    assert (abs(whole * step - weight) <= 0.501 * step).all()
    assert abs(whole).max(1).tolist() == [127, 127, 127, 0]


@pytest.mark.filterwarnings("error")
def test_int4_errs_less_than_q4_0_s_rule(monkeypatch):
    monkeypatch.setattr(rounding, "CHUNK", 2048)
    sizes = np.array([1, 1e-12, 1e9, 0], "f4")[:, None, None]
    weight = np.random.default_rng(0).standard_t(5, (4, 21, 256)).astype("f4") * sizes
    found = np.asarray(Matrix(**quantize(weight, INT4), format=INT4).widened(jnp.float32))
    assert not found[3].any()

    groups = weight[:3].reshape(3, -1, 32)
    step = np.take_along_axis(groups, abs(groups).argmax(2, keepdims=True), 2) / -8
    plain = ((groups / step).round().clip(-8, 7) * step).reshape(3, 21, 256)
    ours, theirs = (np.square(w - weight[:3]).sum((1, 2)) for w in (found[:3], plain))
    assert (ours < 0.9 * theirs).all()


def test_groups_shrink_to_fit_a_row_and_an_odd_row_takes_int8():
    assert [INT4.fitted(columns).group for columns in (704, 48, 6)] == [32, 16, 2]
    assert INT4.fitted(33) == INT8


@pytest.mark.parametrize(
    ("name", "kind", "limit"),
    [("llada-tiny", "int8", 0.05), ("dream-tiny", "int8", 0.05), ("llada2-tiny", "int4", 0.8)],
)
@pytest.mark.slow
def test_converted_or_on_load_it_is_the_same_model(tmp_path, name, kind, limit):
    source, output = str(REFERENCE / name), str(tmp_path / "out")
    assert convert.main([source, output, "--quantize", kind]) == 0
    stored, on_load = Checkpoint(output), Checkpoint(source, quantize=kind)
    assert stored.fingerprint() == on_load.fingerprint() != Checkpoint(source).fingerprint()

    reference = np.load(REFERENCE / f"{name}-logits.npz")
    logits, call = [], jax.jit(lambda model: model(reference["token_ids"]))
    for model in (load_model(stored, mesh="model=2"), load_model(on_load, mesh="model=2")):
        for path, linear in linears(model).items():
            is_kept = path == "head" or path.endswith("router")
            assert linear.weight.dtype.itemsize == (4 if is_kept else 1)
            assert is_kept or linear.format.name == kind
        logits.append(np.asarray(call(model)))
    np.testing.assert_equal(*logits)
    assert 0 < abs(logits[0] - reference["logits"]).mean() < limit


def test_int8_of_format_version_1_still_opens():
    old = Checkpoint(str(REFERENCE / "llada-tiny-int8-v1"))
    new = Checkpoint(str(REFERENCE / "llada-tiny"), quantize="int8")
    assert (old.fingerprint(), old.description) == (new.fingerprint(), new.description)
    stored, rounded = (jax.tree.leaves(parameters(load_model(each))) for each in (old, new))
    np.testing.assert_equal(*jax.device_get((stored, rounded)))


@pytest.mark.parametrize(
    "formats", [None, {"a": {"codes": "int3"}}, {"a": {"codes": "int4", "group": "32"}}]
)
def test_damaged_formats_are_refused(llada_copy, formats):
    entries = {"format_version": 2, "quantize": "int4", "formats": formats}
    (llada_copy / "slowfast.json").write_text(json.dumps(entries))
    with pytest.raises(InputError, match="has no valid formats"):
        Checkpoint(str(llada_copy))
