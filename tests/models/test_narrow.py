"""Products with narrow matrices: the portable one, and the GPU's kernel in interpret mode."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_slowfast.models.architecture import Architecture, LayerSpec
from jax_slowfast.models.hardware import GPU, Hardware
from jax_slowfast.models.kernels import cuda_narrow, trials
from jax_slowfast.models.narrow import products
from jax_slowfast.models.narrow.formats import FORMATS, Format
from jax_slowfast.models.narrow.matrix import Matrix

KINDS = FORMATS | {
    "zero points": Format("int4", None, 128, "float16", zero_points=True),
    "blocks": Format("e4m3", None, 64, "float32"),
    "a divisor": Format("e2m1", "over", 16, "e4m3"),
    "long groups": Format("int8", None, 256),
}
SIZES = Architecture(
    vocab_size=8, width=64, mlp_width=64, heads=1, kv_heads=1, layers=(LayerSpec(1),), norm_eps=1
)


def example(kind, tokens):
    matrix = Matrix.random(jax.random.key(0), (128, 512), KINDS[kind])
    return matrix, np.random.default_rng(0).normal(size=(tokens, 512)).astype("f4")


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setattr(cuda_narrow, "multiply", partial(cuda_narrow.multiply, interpret=True))
    yield
    products.multiply.clear_cache()


@pytest.mark.parametrize(
    ("kind", "tokens", "cores", "tile", "splits"),
    [(kind, 5, 4, 32, 2) for kind in KINDS]
    + [("zero points", 200, 16, 128, 8), ("zero points", 200, 4, 64, 1)],
)
def test_each_product_is_that_with_the_widened_matrix(
    kind, tokens, cores, tile, splits, monkeypatch
):
    monkeypatch.setattr(products, "WIDENED_ROWS", 48)
    matrix, x = example(kind, tokens)
    grid = cuda_narrow.Grid.of(matrix, tokens, cores)
    assert (grid.tokens, grid.splits) == (tile, splits)

    @jax.jit
    def all_ways(matrix, x):
        by_kernel = cuda_narrow.multiply(matrix, x, cores=cores, interpret=True)
        return x @ matrix.widened(jnp.float32).T, by_kernel, products.portable(matrix, x)

    expected, *others = all_ways(matrix, x)
    assert 0.5 < expected.std() < 2
    np.testing.assert_allclose(others, [expected] * 2, atol=2e-5)


@pytest.mark.parametrize(
    ("codes", "dtype", "count"), [("e4m3", jnp.float8_e4m3fn, 256), ("e2m1", jnp.float4_e2m1fn, 16)]
)
def test_the_kernel_decodes_every_small_float(codes, dtype, count):
    every = np.arange(count, dtype=np.uint8)
    expected = every.view(dtype).astype("f4")
    found = np.asarray(jax.jit(cuda_narrow.DECODERS[codes])(every))
    np.testing.assert_equal(found[~np.isnan(expected)], expected[~np.isnan(expected)])


def test_the_kernel_has_the_portable_product_s_gradient(interpreted):
    matrix, x = example("int4", 5)

    def gradient(hardware):
        def loss(x):
            return products.multiply(hardware, (None, None), matrix, x).astype("f4").sum()

        return jax.jit(jax.grad(loss))(x.astype(jnp.bfloat16)).astype("f4")

    np.testing.assert_allclose(gradient(GPU), gradient(Hardware()), atol=0.02)


def test_the_kernel_is_on_trial_where_it_would_run(interpreted, monkeypatch):
    assert products.NARROW_KERNEL not in trials.trials_for(GPU, SIZES.narrowed("int8"))
    trial = trials.trials_for(GPU, sizes := SIZES.narrowed("int4"))[products.NARROW_KERNEL]
    assert next(trial(GPU, sizes))[1] < trials.TOLERANCE

    monkeypatch.setitem(cuda_narrow.DECODERS, "int4", lambda codes: codes.astype("f4") - 7)
    products.multiply.clear_cache()
    assert next(trial(GPU, sizes))[1] > trials.TOLERANCE
    rejected = replace(GPU, rejected=frozenset([products.NARROW_KERNEL]))
    assert next(trial(rejected, sizes))[1] < trials.TOLERANCE
