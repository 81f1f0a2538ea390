"""Each kernel against attention as it is written on paper."""

from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.kernels import cuda, packed, padded, portable, tpu
from jax_slowfast.models.kernels.inputs import KeyRange, Queries

SIZE = 128
STRICT = pltpu.InterpretParams(uninitialized_memory="nan", out_of_bounds_reads="raise")


def on_paper(queries, keys, values, allowed):
    """Queries are [W, H, E], keys and values [S, K, E], and `allowed` is [W, S]."""
    keys, values = (each.repeat(queries.shape[1] // keys.shape[1], 1) for each in (keys, values))
    weights = (
        np.exp(np.einsum("whe,she->whs", queries, keys) / np.sqrt(keys.shape[-1]))
        * allowed[:, None]
    )
    totals = weights.sum(-1)
    return np.einsum("whs,she->whe", weights / totals[..., None], values), np.log(totals)


PACKED = {
    "portable": partial(portable.attend, window=None),
    "portable, window": partial(portable.attend, window=20),
    "cuda": partial(cuda.attend, window=None, cores=1, interpret=True),
    "cuda, split": partial(cuda.attend, window=None, cores=20, interpret=True),
    "cuda, window": partial(cuda.attend, window=20, cores=20, interpret=True),
    "tpu": partial(tpu.attend, vmem_bytes=2**27, interpret=STRICT),
    "tpu, small chip": partial(tpu.attend, vmem_bytes=2**20, interpret=STRICT),
}


@pytest.mark.parametrize("name", PACKED)
@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 4), (6, 2)])
def test_packed_queries_with_their_own_lengths_and_limits(name, heads, kv_heads):
    """All that lies outside a range is NaN, as a neighbour's keys may be."""
    rng = np.random.default_rng(0)
    counts, starts = np.array([70, 0, 5, 32]), np.array([3, 350, 410, 777])
    lengths, first = np.array([330, 50, 1, 290]), np.array([0, 0, 0, 9])
    queries = rng.normal(size=(128, heads, SIZE)).astype(np.float32)
    keys, values = np.full((2, 2000, kv_heads, SIZE), np.nan, np.float32)
    limits, positions = np.zeros((2, len(queries)), np.int32)
    key_positions = np.stack([rng.permutation(340) for _ in counts])
    expected = []
    for n in np.flatnonzero(counts):
        rows = slice(counts[:n].sum(), counts[: n + 1].sum())
        run, numbers = slice(starts[n], starts[n] + lengths[n]), first[n] + np.arange(lengths[n])
        keys[run], values[run] = rng.normal(size=(2, lengths[n], kv_heads, SIZE))
        limits[rows] = first[n] + rng.integers(1, lengths[n] + 30, counts[n])
        positions[rows] = key_positions[n, first[n]] + rng.integers(-20, 21, counts[n])
        allowed = numbers < limits[rows, None]
        if "window" in name:
            allowed &= abs(positions[rows, None] - key_positions[n, numbers]) <= 20
        expected.append(on_paper(queries[rows], keys[run], values[run], allowed))

    queries, keys, values = (each.reshape(len(each), -1) for each in (queries, keys, values))
    found = jax.jit(partial(PACKED[name], head_size=SIZE, tiles=(64, 32)))(
        Queries(queries, counts, limits, positions),
        KeyRange(keys, values, starts, lengths, first, key_positions),
    )
    for own, parts in zip(found, zip(*expected, strict=True), strict=True):
        wanted = np.concatenate(parts).reshape(counts.sum(), -1)
        np.testing.assert_allclose(own[: counts.sum()], wanted, atol=1e-5)


@pytest.mark.parametrize("name", ["portable", "cuda", "tpu"])
def test_several_ranges_of_keys_are_one_softmax(name):
    rng, one = np.random.default_rng(0), np.ones(1, np.int32)
    queries = rng.normal(size=(32, 2, SIZE)).astype(np.float32)
    keys, values = rng.normal(size=(2, 512, 2, SIZE)).astype(np.float32)
    runs = [(0, 40), (40, 0), (100, 70)]
    allowed = np.isin(np.arange(512), [*range(40), *range(100, 170)])[None]
    expected, _ = on_paper(queries, keys, values, allowed)

    queries, keys, values = (each.reshape(len(each), -1) for each in (queries, keys, values))
    positions, limits = np.zeros((1, 170), np.int32), np.full(32, 170)
    ranges = [KeyRange(keys, values, a * one, n * one, a * one, positions) for a, n in runs]
    kernel = PACKED[name] if name == "portable" else partial(packed._range_by_range, PACKED[name])
    found, _ = jax.jit(partial(kernel, head_size=SIZE, tiles=(32,)))(
        Queries(queries, 32 * one, limits, limits), *ranges
    )
    np.testing.assert_allclose(found, expected.reshape(32, -1), atol=1e-5)


@pytest.mark.parametrize("name", ["portable", "cuda, split", "tpu"])
@pytest.mark.parametrize(("size", "kv_heads"), [(256, 2), (512, 1)])
def test_wide_heads_see_no_key_below_their_floor(name, size, kv_heads):
    """Those that no query sees are NaN, as a ring's may be."""
    rng, one, count, length = np.random.default_rng(0), np.ones(1, np.int32), 50, 600
    queries = rng.normal(size=(64, 4, size)).astype(np.float32)
    keys, values = rng.normal(size=(2, 1024, kv_heads, size)).astype(np.float32)
    limits = np.arange(64) + 7 + length - count + 1
    floors, numbers = limits - 270, 7 + np.arange(length)
    allowed = (floors[:count, None] <= numbers) & (numbers < limits[:count, None])
    expected, _ = on_paper(queries[:count], keys[3:603], values[3:603], allowed)

    keys[: 3 + floors[0] - 7] = values[: 3 + floors[0] - 7] = np.nan
    queries, keys, values = (each.reshape(len(each), -1) for each in (queries, keys, values))
    found, _ = jax.jit(partial(PACKED[name], head_size=size, tiles=(32,)))(
        Queries(queries, count * one, limits, limits, floors),
        KeyRange(keys, values, 3 * one, length * one, 7 * one, np.zeros((1, 640), np.int32)),
    )
    np.testing.assert_allclose(found[:count], expected.reshape(count, -1), atol=1e-5)


def test_wide_tiles_of_queries_take_wide_and_narrow_tiles_of_keys():
    rng, count, length = np.random.default_rng(0), 400, 700
    queries = rng.normal(size=(512, 4, SIZE)).astype(np.float32)
    keys, values = np.full((2, length + portable.KEY_TILE, 4, SIZE), np.nan, np.float32)
    keys[:length], values[:length] = rng.normal(size=(2, length, 4, SIZE))
    limits, one = rng.integers(1, length + 1, 512), np.ones(1, np.int32)
    allowed = np.arange(length) < limits[:count, None]
    expected, _ = on_paper(queries[:count], keys[:length], values[:length], allowed)

    queries, keys, values = (each.reshape(len(each), -1) for each in (queries, keys, values))
    found, _ = jax.jit(partial(PACKED["portable"], head_size=SIZE, tiles=(256, 32)))(
        Queries(queries, count * one, limits, limits),
        KeyRange(keys, values, 0 * one, length * one, 0 * one, one[None]),
    )
    np.testing.assert_allclose(found[:count], expected.reshape(count, -1), atol=1e-5)


def padded_portable(queries, keys, values, visible):
    seen = padded.Keys(keys, values, np.zeros(visible.shape, int), visible)
    return padded.portable(queries, np.zeros(queries.shape[:2], int), seen, None)


# cuDNN itself needs a GPU. This checks what is handed to it.
@pytest.mark.parametrize("kernel", [padded_portable, partial(padded.cudnn, implementation="xla")])
@pytest.mark.parametrize(("rows", "kv_heads"), [(5, 4), (301, 2)])
def test_a_padded_batch(kernel, rows, kv_heads):
    rng = np.random.default_rng(0)
    queries = rng.normal(size=(2, rows, 4, SIZE)).astype(np.float32)
    keys, values = rng.normal(size=(2, 2, kv_heads, 330, SIZE)).astype(np.float32)
    columns = np.arange(330)
    visible = (columns >= [[0], [140]]) & (columns < [[330], [200]])
    for n, found in enumerate(jax.jit(kernel)(queries, keys, values, visible)):
        own = keys[n].swapaxes(0, 1), values[n].swapaxes(0, 1)
        np.testing.assert_allclose(
            found, on_paper(queries[n], *own, visible[n, None])[0], atol=1e-5
        )


def test_a_padded_batch_s_memory_grows_with_the_length_and_not_its_square():
    def temporary(length):
        queries = jax.ShapeDtypeStruct((1, length, 2, 16), "float32")
        keys = jax.ShapeDtypeStruct((1, 2, length, 16), "float32")
        program = jax.jit(padded_portable).lower(queries, keys, keys, np.ones((1, length), bool))
        return program.compile().memory_analysis().temp_size_in_bytes

    assert temporary(4096) < 4.4 * temporary(1024)


@pytest.mark.parametrize(
    ("platform", "capability", "kernel"),
    [
        ("tpu", "", "tpu"),
        ("gpu", "8.9", "cuda"),
        ("gpu", "12.0", "cuda"),
        ("gpu", "7.5", "portable"),
        ("gpu", "gfx942", "portable"),
        ("cpu", "", "portable"),
    ],
)
def test_the_kernel_follows_the_device(platform, capability, kernel):
    device = SimpleNamespace(
        platform=platform, compute_capability=capability, core_count=9, device_kind=""
    )
    assert Hardware.of_device(device).kernel == kernel


@pytest.mark.parametrize(
    ("kind", "chip"),
    [
        ("TPU v3", "v3"),
        ("TPU v4", "v4"),
        ("TPU v5 lite", "v5e"),
        ("TPU v5", "v5p"),
        ("TPU v6 lite", "v6e"),
    ],
)
def test_a_tpu_s_blocks_follow_its_vmem(kind, chip):
    hardware = Hardware.of_device(SimpleNamespace(platform="tpu", device_kind=kind))
    known = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(chip), 1)
    assert hardware.vmem_bytes == known.vmem_capacity_bytes
    blocks = tpu.block_sizes(128, 32, 32, hardware.vmem_bytes)
    assert blocks == ((64, 128) if chip in ("v3", "v4") else (128, 256))


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 32), (28, 4), (32, 8), (16, 4)])
def test_a_narrow_pass_fills_a_gpu_and_reads_each_key_head_once(heads, kv_heads):
    grid = cuda.Grid.of(32, heads, kv_heads, tile=32, cores=132)
    assert grid.tile >= 32 and kv_heads * grid.splits >= 132
    assert cuda.Grid.of(8192, heads, kv_heads, tile=64, cores=132).splits == 1
