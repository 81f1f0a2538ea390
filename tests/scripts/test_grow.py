import numpy as np
import pytest
from support import generator, load_model

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.cli.generate import SAMPLE_QUESTION
from jax_slowfast.engine.request import Request
from jax_slowfast.errors import InputError
from scripts import grow

SMALL = ["--layers", "5", "--mlp-width", "300", "--vocab-size", "700"]


@pytest.mark.parametrize(
    ("flags", "dtypes"),
    [
        (["--width", "1024", "--heads", "8", "--kv-heads", "4"], {"bfloat16"}),
        (["--width", "320", "--heads", "5"], {"bfloat16", "float32"}),
    ],
)
def test_a_grown_model_computes_what_the_demo_does(tmp_path, flags, dtypes):
    assert grow.main([str(tmp_path / "grown"), *SMALL, *flags]) == 0
    grown, demo = Checkpoint(str(tmp_path / "grown")), generator("demo")
    assert {str(grown.tensors.read(name).dtype) for name in grown.placements} == dtypes
    assert grown.tensors.read("model.transformer.blocks.4.up_proj.weight").all()

    mask = demo.checkpoint.tokenizer.mask_id
    tokens = np.array([[*demo.encoder.prompt(Request(SAMPLE_QUESTION)), *[mask] * 48]])
    logits, expected = load_model(grown)(tokens), load_model(demo.checkpoint)(tokens)
    np.testing.assert_allclose(logits[..., :640], expected, atol=1e-3)
    assert logits[..., 640:].max() < expected.min() - 100


def test_a_shape_without_room_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"at least 4 layers.*multiple of 32"):
        grow.main([str(tmp_path / "grown"), "--layers", "2", "--heads", "64"])
    assert not list(tmp_path.iterdir())
