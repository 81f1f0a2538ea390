"""Each kernel against attention as it is written on paper."""

from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jax_slowfast.models import attention
from jax_slowfast.models.attention import Hardware, Keys


def portable(queries, keys, values, visible):
    seen = Keys(keys, values, visible * 0, visible)
    return attention.portable(queries, np.zeros(queries.shape[:2], int), seen, None)


KERNELS = {
    "portable": portable,
    "splash": partial(attention.splash, interpret=True),
    # cuDNN itself needs a GPU. This checks what is handed to it.
    "cudnn": partial(attention.cudnn, implementation="xla"),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("rows", "kv_heads"), [(5, 4), (301, 2)])
def test_padding_views_groups_and_gathered_queries(kernel, rows, kv_heads):
    rng = np.random.default_rng(0)
    queries = rng.normal(size=(2, rows, 4, 128)).astype(np.float32)
    keys, values = rng.normal(size=(2, 2, kv_heads, 330, 128)).astype(np.float32)
    columns = np.arange(330)
    visible = (columns >= [[0], [140]]) & (columns < [[330], [200]])

    own_keys, own_values = (each.repeat(4 // kv_heads, 1) for each in (keys, values))
    scores = np.einsum("bwhe,bhse->bwhs", queries, own_keys) / np.sqrt(128)
    weights = np.exp(scores) * visible[:, None, None]
    expected = np.einsum("bwhs,bhse->bwhe", weights / weights.sum(-1, keepdims=True), own_values)
    found = jax.jit(KERNELS[kernel])(queries, keys, values, visible)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_memory_grows_with_the_length_and_not_its_square():
    def temporary(length):
        queries = jax.ShapeDtypeStruct((1, length, 2, 16), "float32")
        keys = jax.ShapeDtypeStruct((1, 2, length, 16), "float32")
        program = jax.jit(portable).lower(queries, keys, keys, np.ones((1, length), bool))
        return program.compile().memory_analysis().temp_size_in_bytes

    assert temporary(4096) < 4.4 * temporary(1024)


@pytest.mark.parametrize(
    ("platform", "capability", "kernel"),
    [
        ("tpu", "", "splash"),
        ("gpu", "8.9", "cudnn"),
        ("gpu", "12.0", "cudnn"),
        ("gpu", "7.5", "portable"),
        ("gpu", "gfx942", "portable"),
        ("cpu", "", "portable"),
    ],
)
def test_the_kernel_follows_the_device(platform, capability, kernel):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    mesh = SimpleNamespace(devices=np.array([device]), abstract_mesh=None)
    assert Hardware.of(mesh).kernel == kernel
