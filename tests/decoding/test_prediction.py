from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_slowfast.decoding.head.filters import cutoffs
from jax_slowfast.decoding.head.logits import Predictor

PLAIN = np.array([0.5, 0.05, 0.2, 0.15, 0.1])  # Token 0 is the mask.
DRAWS = 20_000


def draw(logits=None, **options):
    predictor = Predictor(mask_id=0, **options)
    logits = jnp.log(PLAIN).astype(jnp.float32) if logits is None else logits
    keys = jax.random.split(jax.random.key(0), DRAWS)
    return jax.device_get(predictor(jnp.tile(logits, (DRAWS, 1)), keys, jnp.ones(DRAWS, bool)))


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"temperature": 1.0}, [1, 2, 3, 4]),
        ({"temperature": 0.5}, [1, 2, 3, 4]),
        ({"temperature": 2.0, "top_k": 2}, [2, 3]),
        ({"temperature": 1.0, "top_k": 1}, [2]),
        ({"temperature": 1.0, "top_k": 99}, [1, 2, 3, 4]),
        ({"temperature": 1.0, "top_p": 0.75}, [2, 3, 4]),
        ({"temperature": 1.0, "top_p": 0.65}, [2, 3]),
        ({"temperature": 1.0, "top_p": 0.0}, [2]),
        ({"temperature": 1.0, "top_p": 0.65, "top_k": 3}, [2, 3]),
    ],
    ids=str,
)
def test_frequencies_follow_the_tempered_filtered_softmax(options, kept):
    expected = np.where(np.isin(range(5), kept), PLAIN ** (1 / options["temperature"]), 0)
    counts = np.bincount(draw(**options).token, minlength=5)
    assert np.flatnonzero(counts).tolist() == kept
    np.testing.assert_allclose(counts / DRAWS, expected / expected.sum(), atol=0.012)


def test_llada_takes_confidence_from_the_plain_logits():
    found = draw(temperature=0.5, top_k=2)
    np.testing.assert_allclose(found.confidence, PLAIN[found.token], rtol=1e-5)


def test_dream_takes_confidence_after_temperature_and_filters():
    found = draw(temperature=0.5, top_k=2, tempered_confidence=True)
    tempered = np.where([1, 0, 1, 1, 0], PLAIN**2, 0)
    np.testing.assert_allclose(
        found.confidence, (tempered / tempered.sum())[found.token], rtol=1e-5
    )


@pytest.mark.parametrize("temperature", [1e-30, 1e-300])
def test_a_tiny_temperature_is_greedy(temperature):
    found = draw(jnp.log(PLAIN) * 1e9, temperature=temperature, tempered_confidence=True)
    assert set(found.token.tolist()) == {2}
    assert np.isfinite(found.confidence).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("size", [50, 9000])
def test_the_filters_keep_what_a_sort_would(size, dtype):
    """From sharp distributions, which the shortlist settles, to flat ones, which it does not."""
    cases = list(product([0.1, 3, 12], [0, 1, 40, 64, 65, 3000, 10**6], [0, 0.3, 0.95, 1]))
    scale, top_k, top_p = map(np.array, zip(*cases, strict=True))
    logits = np.random.default_rng(0).normal(size=(len(cases), size)) * scale[:, None]
    logits = logits.astype(dtype).astype(np.float32)
    logits[:, 7] = -np.inf
    logits -= logits.max(1, keepdims=True)
    found = jax.jit(cutoffs)(logits, top_k, top_p)

    for row, k, p, cutoff in zip(logits, top_k, top_p, np.asarray(found), strict=True):
        ordered = np.sort(row.astype(float))[::-1]
        shares = np.cumsum(np.exp(ordered)) / np.exp(ordered).sum()
        count = min(k or size, size if p == 1 else np.searchsorted(shares, p) + 1, size - 1)
        assert (row >= cutoff)[np.isfinite(row)].sum() == (row >= ordered[count - 1]).sum()
