"""The Monte-Carlo estimate, against a sum over every mask."""

import itertools
import math

import jax
import numpy as np
import pytest
from support import REFERENCE, exactly, generator, tiny

from jax_slowfast import TextModel
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Continuation

PROMPT = "w1 w2 w3"


def score(model, texts, draws=128, prompt=PROMPT, **settings):
    requests = [Continuation(prompt, id=text, text=text, draws=draws) for text in texts]
    return sorted(model.score_many(requests, exactly(**settings)), key=lambda result: result.index)


def exact(name, text, cfg_scale):
    """A mask of m among L positions has the weight 1 / (m · C(L, m)) under both families' rules."""
    (model, conventions), tokenizer = tiny(name), generator(name).checkpoint.tokenizer
    dream, mask_id = name == "dream-tiny", conventions.mask_id
    prompt = [tokenizer.backend.bos_token_id] * dream + tokenizer.encode(PROMPT)
    answer = np.array(tokenizer.encode(text))
    closing = [tokenizer.backend.eos_token_id] * dream
    masks = np.array(list(itertools.product([False, True], repeat=len(answer)))[1:])

    def logits(prompt):
        rows = [[*prompt, *np.where(mask, mask_id, answer), *closing] for mask in masks]
        return jax.jit(type(model).__call__)(model, np.array(rows))

    seeing, blind = logits(prompt), logits([mask_id] * len(prompt))
    log_probs = np.array(jax.nn.log_softmax(blind + (cfg_scale + 1) * (seeing - blind)))
    own = log_probs[:, len(prompt) - dream + np.arange(len(answer)), answer]
    sizes = masks.sum(1)
    weights = [1 / (size * math.comb(len(answer), size)) for size in sizes]
    return (own * masks).sum(1) @ weights


@pytest.mark.parametrize(
    ("name", "cfg_scale"), [("llada-tiny", 0), ("llada-tiny", 0.5), ("dream-tiny", 0)]
)
@pytest.mark.slow
def test_the_estimate_nears_the_exact_sum(name, cfg_scale):
    texts = [" w7", " w7 w90", " w11 w5 w160 w42"]
    found = score(generator(name), texts, 100_000, cfg_scale=cfg_scale)
    for text, result in zip(texts, found, strict=True):
        # Dream's weights of up to 1000 make it the noisier.
        within = 0.02 if name == "dream-tiny" else 0.002
        assert result.log_likelihood == pytest.approx(exact(name, text, cfg_scale), rel=within)
        assert result.passes == 2 ** len(text.split()) - 1


def test_one_token_is_exact_in_one_draw():
    (result,) = score(generator("llada-tiny"), [" w7"], draws=1)
    assert result.log_likelihood == pytest.approx(exact("llada-tiny", " w7", 0), abs=1e-4)


def test_an_estimate_depends_on_neither_its_neighbours_nor_the_mesh():
    texts = [" w5 w6 w7 w8 w9" * n for n in (1, 3, 20)]
    spread = Generator(Checkpoint(str(REFERENCE / "llada-tiny")), mesh="data=2,model=2")
    for text, result in zip(texts, score(spread, texts, 16), strict=True):
        (alone,) = score(generator("llada-tiny"), [text], 16)
        assert result.log_likelihood == pytest.approx(alone.log_likelihood, rel=1e-5)


def test_greedy_is_what_the_plain_sampler_writes():
    model = generator("llada-tiny")
    text = " " + TextModel(model).generate(PROMPT, raw=True, sampler="fixed", gen_length=4).text
    found = score(model, [text, text.rsplit(" ", 1)[0] + " w0"], draws=1)
    assert [(each.tokens, each.is_greedy) for each in found] == [(4, True), (4, False)]


def test_empty_long_and_split_continuations():
    empty, long = score(generator("llada-tiny"), ["", " w1" * 5000])
    assert empty.log_likelihood == 0 and "too long" in long.error
    # A space at the prompt's end belongs to the continuation's first token.
    (early,) = score(generator("demo"), ["apples"], 1, "Mia has 7 ")
    (late,) = score(generator("demo"), [" apples"], 1, "Mia has 7")
    assert early.log_likelihood == late.log_likelihood < 0
