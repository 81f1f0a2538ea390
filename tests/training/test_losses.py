"""The training functions against plain sums, and the examples that use them."""

import itertools
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
from scipy.special import log_softmax
from support import tiny

import jax_slowfast as sf
from jax_slowfast import generate

PROMPTS, SUFFIXES = [[5, 9, 2], [3]], [[], [8, 4]]
RESPONSE, LENGTHS = np.array([[11, 12, 13, 14], [15, 16, 17, 18]]), np.array([4, 3])


def plain_log_probs(name, n, masked, prompt=None):
    """Of one unpadded sequence's masked tokens."""
    model, conventions = tiny(name)
    answer, start = RESPONSE[n, : LENGTHS[n]], len(PROMPTS[n])
    noised = np.where(masked, conventions.mask_id, answer)
    tokens = np.array([*(prompt or PROMPTS[n]), *noised, *SUFFIXES[n]])
    logits = plain.Network(model)(tokens, tokens >= 0, tokens >= 0, [], 0)
    scores = log_softmax(logits, -1)[start - conventions.shifted :]
    return np.where(masked, scores[np.arange(len(answer)), answer], 0)


def inputs(name):
    model, conventions = tiny(name)
    return model, conventions, sf.lay_out(PROMPTS, 4, conventions.mask_id, suffixes=SUFFIXES)


@pytest.mark.parametrize("name", ["llada-tiny", "dream-tiny"])
def test_token_log_probs(name):
    model, conventions, canvas = inputs(name)

    @jax.jit
    def found(rate):
        options = {"lengths": LENGTHS, "prompt_mask_rate": rate}
        return sf.token_log_probs(
            model, conventions, canvas, RESPONSE, jax.random.key(0), **options
        )

    for n, rate in itertools.product(range(2), (0.0, 1.0)):
        prompt = [conventions.mask_id] * len(PROMPTS[n]) if rate else None
        expected = plain_log_probs(name, n, [True] * LENGTHS[n], prompt)
        np.testing.assert_allclose(found(rate)[n], np.pad(expected, (0, n)), atol=1e-3)


def test_the_elbo_and_the_loss_estimate_the_exact_bound():
    model, conventions, canvas = inputs("dream-tiny")

    def exact(n):
        """Σ over l of the mean over all masks of l tokens, of their log-probabilities over l."""
        masks = np.array([*itertools.product([False, True], repeat=LENGTHS[n])])[1:]
        sums = np.array([plain_log_probs("dream-tiny", n, mask).sum() for mask in masks])
        return sum(sums[masks.sum(1) == size].mean() / size for size in range(1, LENGTHS[n] + 1))

    bounds, given = np.array([exact(0), exact(1)]), (model, conventions, canvas, RESPONSE)
    found = jax.jit(partial(sf.elbo, *given, draws=600, lengths=LENGTHS))(jax.random.key(0))
    np.testing.assert_allclose(found, bounds, rtol=0.03)
    loss = partial(sf.diffusion_loss, *given, lengths=LENGTHS)
    losses = jax.lax.map(loss, jax.random.split(jax.random.key(0), 3000))
    assert losses.mean() == pytest.approx(-(bounds / LENGTHS).mean(), rel=0.06)


def test_given_tokens_and_masks_are_not_scored():
    model, conventions, canvas = inputs("llada-tiny")
    response = np.where(np.arange(4) == 3, conventions.mask_id, RESPONSE)
    kept = canvas.keep(RESPONSE, np.arange(4) == 0)
    found = jax.jit(lambda: sf.token_log_probs(model, conventions, kept, response))()
    expected = plain_log_probs("llada-tiny", 0, [False, True, True, True]) * [0, 1, 1, 0]
    np.testing.assert_allclose(found[0], expected, atol=1e-3)


def test_remat_gives_the_same_gradients_from_less_memory():
    model, conventions = tiny("llada-tiny")
    canvas = sf.lay_out([[5] * 64] * 4, 64, conventions.mask_id)
    response, key = jnp.arange(256).reshape(4, 64) % 190, jax.random.key(0)

    def compiled(remat):
        def loss(model):
            return sf.diffusion_loss(model, conventions, canvas, response, key, remat=remat)

        return jax.jit(jax.grad(loss)).lower(model).compile()

    kept, again = compiled(False), compiled(True)
    for a, b in zip(*(jax.tree.leaves(each(model)) for each in (kept, again)), strict=True):
        assert abs(a).max() > 0
        np.testing.assert_allclose(a, b, atol=1e-4)
    assert again.memory_analysis().temp_size_in_bytes < kept.memory_analysis().temp_size_in_bytes


def test_mistakes_are_named():
    given = inputs("llada-tiny")
    with pytest.raises(sf.InputError, match="either a key"):
        sf.diffusion_loss(*given, RESPONSE)
    with pytest.raises(sf.InputError, match=r"the response is \(2, 3\)"):
        sf.token_log_probs(*given, RESPONSE[:, :3])
    ignored = np.where(np.arange(4) == 3, -100, RESPONSE)
    with pytest.raises(sf.InputError, match="token -100 is outside"):
        sf.token_log_probs(*given, ignored)
    found = jax.jit(partial(sf.token_log_probs, *given, lengths=LENGTHS))(ignored)
    assert jnp.isnan(found).any(1).tolist() == [True, False]


@pytest.mark.parametrize("name", ["sdar-tiny", "nemotron-tiny", "dream-tiny"])
def test_a_causal_or_shifted_network_is_refused_under_plain_conventions(name):
    (network, _, canvas), conventions = inputs(name), sf.Conventions(mask_id=198)
    for loss in (sf.diffusion_loss, sf.elbo, sf.token_log_probs):
        with pytest.raises(sf.InputError, match="give its own conventions"):
            loss(network, conventions, canvas, RESPONSE, jax.random.key(0))
    recipe = sf.Recipe.build(sf.Settings(sampler="threshold", gen_length=4), conventions)
    with pytest.raises(sf.InputError, match="give its own conventions"):
        sf.sample(network, recipe, canvas)


def run_example(name, *arguments):
    """Without the tests' XLA flags, under which long runs are several times slower."""
    command = [sys.executable, Path(__file__).parents[2] / "examples" / name, *arguments]
    return subprocess.check_output(command, env=os.environ | {"XLA_FLAGS": ""}, text=True)


@pytest.mark.slow
def test_the_fine_tuned_demo_has_the_new_wording(tmp_path, capsys):
    run_example("finetune.py", tmp_path / "tuned")
    flags = ["--model", str(tmp_path / "tuned"), "--gen-length", "48", "--mesh", "data=1"]
    question = "Tom has 9 coins. He loses 4. He finds 6 coins. How many does he have?"
    assert generate.main([*flags, "--config", "balanced", "--prompt", question]) == 0
    assert capsys.readouterr().out == (
        " Tom starts with 9. First take away: 9 - 4 = 5. Then add: 5 + 6 = 11."
        " Finally Tom owns 11 coins.\n#### 11\n"
    )


@pytest.mark.slow
def test_grpo_raises_the_reward():
    before, after = map(float, re.search(r"from (\S+) to (\S+)", run_example("grpo.py")).groups())
    assert after > before + 0.2
