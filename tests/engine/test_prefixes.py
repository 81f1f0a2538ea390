"""A prefix that prompts share is computed once, where that is exact."""

import jax
import numpy as np
import pytest
from support import finish, on_devices, resolved, sample, tiny

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.decoding.state import Status
from jax_slowfast.engine.batch.prefixes import Prefixes
from jax_slowfast.engine.batch.scheduler import Scheduler
from jax_slowfast.engine.devices.replicas import Replicas
from jax_slowfast.engine.sequence import Sequence
from jax_slowfast.models.causality import Causality
from jax_slowfast.models.hardware import Hardware

RNG = np.random.default_rng(0)
SHOTS = RNG.integers(0, 196, 5 * 55).tolist()
PROMPTS = [SHOTS + RNG.integers(0, 196, RNG.integers(30, 60)).tolist() for _ in range(64)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sampler", "mesh"),
    [
        ("sdar-tiny", "threshold", "data=1"),
        ("nemotron-tiny", "autoregressive", "model=2"),
        ("nemotron-tiny", "threshold", "stacked"),
    ],
)
def test_64_five_shot_prompts_compute_under_a_third_with_the_same_tokens(
    name, sampler, mesh, monkeypatch
):
    if mesh == "stacked":
        monkeypatch.setattr(Hardware, "of", lambda *_: Hardware(stacks_layers=True, ridge=2048))
    replicas = Replicas(*on_devices(name, mesh.replace("stacked", "data=1")))
    options = {"sampler": sampler, "gen_length": 6, "slots": 32}
    shared = sample(replicas, tiny(name)[1], PROMPTS, **options)
    assert sum(state.recomputed[0] for state in shared) < sum(map(len, PROMPTS)) / 4
    for number in (1, 31, 63):
        (alone,) = sample(replicas, tiny(name)[1], [PROMPTS[number]], **options)
        assert alone.recomputed[0] >= len(PROMPTS[number])
        assert shared[number].response.tolist() == alone.response.tolist()
        np.testing.assert_allclose(shared[number].confidence, alone.confidence, atol=1e-4)


def test_a_bidirectional_model_shares_nothing():
    states = sample(
        *tiny("llada-tiny"),
        [SHOTS[:40]] * 3,
        sampler="threshold",
        gen_length=32,
        block_length=8,
        cache="dual",
    )
    assert [state.recomputed[0] for state in states] == [40 + 32] * 3


def test_keys_that_a_nan_has_touched_are_not_shared():
    model, conventions = tiny("sdar-tiny")
    model = jax.tree.map(lambda a: a, model)
    model.embedding[...] = model.embedding[...].at[7].set(np.nan)
    settings, start = resolved(conventions, sampler="threshold", gen_length=64), [1, 2, 3] * 12
    with Scheduler(Replicas(model), settings, context_width=64, slots=3) as scheduler:
        short = settings.override({"gen_length": 2, "logit_bias": None})
        sequences = [Sequence(0, [*start, last], short) for last in (7, 8)]
        statuses = [state.status for state in finish(scheduler, sequences)]
    assert statuses == [Status.NON_FINITE, Status.DONE]


@pytest.mark.parametrize(
    ("causality", "held", "wanted", "shared"),
    [
        (Causality.TOKENS, 10, 10, 9),
        (Causality.TOKENS, 10, 14, 9),
        (Causality.BLOCKS, 10, 14, 8),
        (Causality.BLOCKS, 12, 12, 12),
        (Causality.RESPONSE_BLOCKS, 10, 14, 10),
        (Causality.RESPONSE_BLOCKS, 10, 13, 0),
    ],
)
def test_only_keys_that_are_final_and_on_the_same_grid_are_shared(causality, held, wanted, shared):
    prefixes = Prefixes(causality, 4, slots=2)
    prefixes.start({1: SHOTS[:held]})
    assert prefixes.start({0: SHOTS[:wanted]})[1].lengths.tolist() == [shared, 0]


def test_a_slot_is_not_copied_from_after_it_was_overwritten():
    prefixes, (a, b) = Prefixes(Causality.BLOCKS, 4, slots=2), (SHOTS[:8], SHOTS[8:16])
    prefixes.start({0: a, 1: b})
    slots, (sources, lengths) = prefixes.start({0: b, 1: a})
    assert ([*slots], sources[0], lengths.tolist()) == ([0, 1], 1, [8, 0])


@pytest.mark.external
@pytest.mark.parametrize("effort", ["none", "low"])
def test_a_chat_stays_in_its_slot_whatever_its_template_drops(shared, effort):
    folder = shared / "published"
    # Dream has SDAR's vocabulary, but for the two tokens around a thought.
    tokenizer = Checkpoint(str(folder / "Dream-v0-Instruct-7B")).tokenizer.backend
    tokenizer.add_tokens(["<think>", "</think>"])
    options = {"add_generation_prompt": True, "enable_thinking": effort != "none"}
    options["chat_template"] = (folder / "SDAR-8B-Chat" / "chat_template.jinja").read_text()
    prefixes = Prefixes(Causality.BLOCKS, 4, slots=4)

    def slot_of(*texts):
        chat = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
        prompt = tokenizer.apply_chat_template(chat, return_dict=False, **options)
        prefixes.start({(slot := prefixes.best_slot(prompt, range(4))): prompt})
        return slot

    chats = [["Say yes"], ["Say no"], *[["Say yes", "Yes", "Again"]] * 2, ["Say no", "No", "Why?"]]
    assert [slot_of(*chat) for chat in chats] == [0, 1, 0, 0, 1]
