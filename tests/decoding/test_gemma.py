"""DiffusionGemma's decoding, against runs that were recorded from transformers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import REFERENCE, finish, on_devices, resolved, sample, tiny

import jax_slowfast as sf
from jax_slowfast.decoding.commit import choose_targets, plan_pass
from jax_slowfast.decoding.forward.features import forward
from jax_slowfast.decoding.recipe import build_recipe
from jax_slowfast.decoding.resolve import resolve
from jax_slowfast.engine.batch.scheduler import Scheduler
from jax_slowfast.engine.devices.replicas import Replicas
from jax_slowfast.engine.sequence import Sequence
from jax_slowfast.errors import Unsupported
from jax_slowfast.models.kernels.inputs import KEY_PADDING

STEPS = np.load(REFERENCE / "gemma-tiny-steps.npz")
ANSWERS = [
    json.loads(line) for line in (REFERENCE / "gemma-answers.jsonl").read_text().splitlines()
]
PROMPTS = [row["prompt_ids"] for row in ANSWERS]
CANVAS, END = 8, 197


def answer_of(state):
    tokens = state.response.tolist()
    return tokens[: tokens.index(END) + 1]


@jax.jit
def step_and_logits(model, recipe, state, store):
    blocks, targets = recipe.vmap(choose_targets)(state)
    features = forward(
        model, recipe, recipe.vmap(plan_pass)(state, blocks, targets), store
    ).features
    logits = model.logits(features(jnp.zeros(CANVAS, int), blocks.lo[0] + jnp.arange(CANVAS)))
    return *sf.step(model, recipe, state, store), logits


@pytest.mark.slow
@pytest.mark.parametrize("run", range(4))
def test_the_recorded_steps(run):
    """Only the noise is given. The signal, the cache and the counts are the loop's own."""
    model, conventions = tiny("gemma-tiny")
    recorded = {name[:-2]: STEPS[name] for name in STEPS if name.endswith(f"_{run}")}
    recipe = build_recipe(resolved(conventions))
    canvas = sf.lay_out(
        [recorded["prompt_ids"].tolist()], 32, conventions.mask_id, context_width=48
    )
    state, store = sf.init(recipe, canvas), sf.init_store(model, recipe, canvas)
    assert store.written is not None
    blocks = recorded["block"].tolist()
    for n, block in enumerate(blocks):
        inside = slice(block * CANVAS, (block + 1) * CANVAS)
        state = state.replace(
            canvas=state.canvas.with_response(
                state.response.at[0, inside].set(recorded["canvas"][n].astype(np.int32))
            ),
            unmask_step=state.unmask_step.at[0, inside].set(0),
        )
        signal = recorded["self_conditioning"][n]
        np.testing.assert_allclose(state.decoding.signal[0], signal, atol=1e-3)
        state, store, logits = step_and_logits(model, recipe, state, store)
        np.testing.assert_allclose(logits, recorded["logits"][n], atol=1e-3)
        leaves = blocks[n + 1 : n + 2] != [block]
        assert (~state.open[0, inside]).tolist() == [leaves] * CANVAS
        if not leaves:
            assert (~state.masked[0, inside]).tolist() == recorded["accepted"][n].tolist()
    assert not state.running[0]
    assert answer_of(jax.tree.map(lambda a: a[0], state)) == recorded["token_ids"].tolist()


@pytest.mark.parametrize(
    ("mesh", "slots"),
    [
        ("data=1", 4),
        pytest.param("data=1", 1, marks=pytest.mark.slow),
        pytest.param("data=2,model=2", 2, marks=pytest.mark.slow),
    ],
)
def test_the_recorded_answers(mesh, slots):
    """On the mesh, two devices share the full layers' one key head."""
    models, conventions = on_devices("gemma-tiny", mesh), tiny("gemma-tiny")[1]
    states = sample(models, conventions, PROMPTS, slots=slots, early_stop=True)
    assert [*map(answer_of, states)] == [row["token_ids"] for row in ANSWERS]
    steps = sum(int(state.steps) for state in states)
    assert steps == pytest.approx(sum(row["mean_steps"] for row in ANSWERS), rel=0.1)


def test_the_noise_is_fresh_in_each_step_and_spans_the_vocabulary():
    conventions = tiny("gemma-tiny")[1]
    recipe = build_recipe(resolved(conventions))
    state = sf.init(recipe, sf.lay_out([[1]], 32, conventions.mask_id))

    def noise_at(step):
        at_step = state.replace(steps=step[None])
        plan = recipe.vmap(plan_pass)(at_step, *recipe.vmap(choose_targets)(at_step))
        return plan.canvas.response[0, :CANVAS]

    noise = np.asarray(jax.jit(jax.vmap(noise_at))(jnp.arange(400)))
    assert len(np.unique(noise, axis=0)) == len(noise)
    assert np.unique(noise).tolist() == [*range(200)]


def hot(prompts, ids, **options):
    """So hot that the noise shows in the answer."""
    options = {"first_temperature": 30.0, "last_temperature": 30.0, **options}
    states = sample(*tiny("gemma-tiny"), prompts, ids=ids, slots=4, **options)
    return [(state.response.tolist(), state.confidence.round(4).tolist()) for state in states]


def test_a_temperature_of_0_counts_as_1_and_keeps_its_filters():
    settings = resolve(sf.Settings(), tiny("gemma-tiny")[1])
    cold = settings.override(settings.without_idle_filters({"temperature": 0, "top_k": 1}))
    assert cold.in_force() == settings.in_force() | {"top_k": 1}
    assert settings.temperature == cold.temperature == 1


@pytest.mark.slow
def test_draws_follow_from_the_seed_and_the_id():
    prompt = max(PROMPTS, key=len)
    [alone] = hot([prompt], ["a"])
    *_, other, again = hot([*PROMPTS[:5], prompt, prompt], [*"cdefg", "b", "a"])
    assert again[0] == alone[0] and other != alone
    assert hot([prompt], ["a"], seed=1) != [alone]


@pytest.mark.slow
@pytest.mark.parametrize(("common", "shared"), [(14, 14), (41, 41), (30, 0)])
def test_a_prefix_is_shared_while_the_rings_hold_it(common, shared):
    """With one block, only the first prompt is in the rings, which hold 23 keys."""
    model, conventions = tiny("gemma-tiny")
    first = STEPS["prompt_ids_3"].tolist() + [160] * 4
    first = first[:20] if common == 14 else first
    second = [*first[:common], 161, 162, 3]
    options = {"gen_length": 8, "early_stop": False}

    def run(*batches):
        settings = resolved(conventions, **options)
        with Scheduler(Replicas(model), settings, context_width=64, slots=2) as scheduler:
            for prompts in batches:
                states = finish(scheduler, [Sequence(0, prompt, settings) for prompt in prompts])
        return states

    [alone], found = run([second]), run([first], [second, second])
    for state in found:
        assert state.response.tolist() == alone.response.tolist()
        np.testing.assert_allclose(state.confidence, alone.confidence, atol=1e-4)
    assert max(state.recomputed[0] for state in found) == alone.recomputed[0] - shared


def test_sliding_layers_keep_a_window_of_keys():
    model, conventions = tiny("gemma-tiny")
    recipe = build_recipe(resolved(conventions))
    store = sf.init_store(model, recipe, sf.lay_out([[1] * 400] * 3, 32, conventions.mask_id))
    sliding, full = (15 + CANVAS, 2 * 16), (432, 32)
    shapes = [((len(a.keys) - KEY_PADDING) // 3, a.keys.shape[1]) for a in store.layers]
    assert shapes == [sliding, full] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": "slowfast"},
        {"sampler": "autoregressive"},
        {"cache": "dual"},
        {"confidence": "margin"},
        {"cfg_scale": 1},
        {"speculate": 2},
        {"defer_repeats": True},
    ],
)
def test_what_needs_masks_is_refused_by_name(options):
    with pytest.raises(Unsupported, match=f"^{next(iter(options))}.* is refused"):
        resolved(tiny("gemma-tiny")[1], **options)


def test_no_other_model_takes_its_sampler():
    with pytest.raises(Unsupported, match="sampler renoising is refused"):
        resolved(tiny("sdar-tiny")[1], sampler="renoising")
