"""The sizes of pass that an accelerator compiles, and the one that a step takes."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import jax
import numpy as np
import pytest
from support import SCRIPT, TRACES, exactly, tiny

import jax_slowfast as sf
from jax_slowfast.config.presets import presets
from jax_slowfast.decoding.forward import passes
from jax_slowfast.decoding.forward.kv_cache import NOWHERE, write_heads, write_heads_in_runs
from jax_slowfast.decoding.forward.plan import Plan
from jax_slowfast.models.hardware import GPU, TPU


def shapes_for(preset, slots, length, hardware=GPU):
    recipe = sf.Recipe.build(sf.load_settings(preset), SCRIPT)
    return passes.pass_shapes(hardware, recipe, slots, length)


@pytest.mark.parametrize("hardware", [GPU, TPU], ids=["gpu", "tpu"])
@pytest.mark.parametrize("preset", presets())
@pytest.mark.parametrize(("slots", "length"), [(1, 320), (1, 2304), (8, 512), (32, 1280)])
def test_past_the_ridge_no_pass_is_tiled_or_much_padded(hardware, preset, slots, length):
    shapes = shapes_for(preset, slots, length, hardware)
    sizes = [each.recomputed for each in shapes]
    assert not any(each.token_tiles for each in shapes)
    assert sizes[-1] >= length and len(sizes) <= passes.MOST_RUNGS + 3
    assert all(b <= 1.5 * max(a, hardware.ridge) for a, b in pairwise([0, *sizes]))


def test_only_a_very_long_canvas_is_tiled_and_its_short_steps_are_not():
    *short, longest = shapes_for("default", 1, 8448)
    assert longest.token_tiles and longest.tokens >= 8448
    assert short and not any(each.token_tiles for each in short)


@pytest.mark.parametrize(
    ("tokens", "members", "size"),
    [([0, 30, 20], [1, 2], 64), ([60, 5, 0], [0, 1], 200), ([150, 400, 10], [0], 200)],
)
def test_a_pass_takes_the_first_that_fit_in_the_smallest_size(tokens, members, size):
    shapes, tokens = [passes.PassShape(n, n, (32,)) for n in (64, 200, 500)], np.array(tokens)
    plan = Plan(None, None, 0 * tokens, 0 * tokens, tokens, tokens, None, None)
    found, index = passes.next_pass(plan, tokens > 0, shapes)
    assert (np.flatnonzero(found).tolist(), shapes[index].tokens) == (members, size)


@pytest.mark.parametrize("switches", [False, True])
def test_a_trace_matches_however_its_sizes_are_chosen(switches):
    (trace,), (model, conventions) = (
        [t for t in TRACES if t["id"] == "llada-18-2"],
        tiny("llada-tiny"),
    )
    model = jax.tree.map(lambda a: a, model)
    model.hardware = replace(model.hardware, ridge=64)
    settings = exactly(**trace["options"], early_stop=False)
    recipe = sf.Recipe.build(settings, conventions).replace(switches=switches)
    canvas = sf.lay_out([trace["prompt_ids"]], settings.gen_length, conventions.mask_id)
    assert len(passes.pass_shapes(model.hardware, recipe, *canvas.tokens.shape)) > 1
    assert sf.sample(model, recipe, canvas).response[0].tolist() == trace["token_ids"]


def test_writing_runs_is_the_scatter():
    """Two runs meet, one is a single row, and tokens that go nowhere lie between and after."""
    rng, nowhere = np.random.default_rng(0), NOWHERE + np.arange(9)
    runs = [range(50, 71), range(71, 75), nowhere[:4], [3], range(20, 28), nowhere[4:]]
    addresses = np.concatenate(runs).astype(np.int32)
    array, new = (rng.normal(size=(n, 3)).astype(np.float32) for n in (90, len(addresses)))
    in_runs = partial(write_heads_in_runs, most_runs=4, size=8)
    found, expected = (jax.jit(each)(array, addresses, new) for each in (in_runs, write_heads))
    np.testing.assert_array_equal(found, expected)
