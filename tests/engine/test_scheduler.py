"""Sequences that arrive, stream and leave at any time, each with its own numbers."""

import gc
import weakref
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    SCRIPT,
    TRACES,
    assert_matches,
    exactly,
    finish,
    random_script,
    resolved,
    sample,
    tiny,
)

import jax_slowfast as sf
from jax_slowfast.engine.batch import program
from jax_slowfast.engine.batch.scheduler import Scheduler, context_width_for
from jax_slowfast.engine.devices.replicas import Replicas
from jax_slowfast.engine.sequence import Sequence
from jax_slowfast.errors import InputError
from jax_slowfast.io import process
from jax_slowfast.samplers.base import Sampler

CASES = [trace for trace in TRACES if trace["id"].startswith("llada-08")]
SETTINGS = resolved(tiny("llada-tiny")[1], **CASES[0]["options"], early_stop=False)


@pytest.fixture
def scheduler():
    with Scheduler(Replicas(tiny("llada-tiny")[0]), SETTINGS, context_width=64, slots=2) as made:
        yield made


def sequence(number, **options):
    return Sequence(number, CASES[number]["prompt_ids"], SETTINGS, **options)


def test_a_late_arrival_joins_after_the_step_that_is_queued_and_all_stream(scheduler):
    first, second = sequence(0, streams=True), sequence(1, streams=True)
    scheduler.add(first)
    outputs = [output for _ in range(3) for output in scheduler.step()]
    scheduler.add(second)
    outputs += scheduler.step() + scheduler.step()
    found = [(each.sequence, each.state.steps) for each in outputs[3:]]
    assert found == [(first, 4), (first, 5), (second, 1)]
    while scheduler.has_work:
        outputs += scheduler.step()
    for each, trace in zip((first, second), CASES, strict=False):
        states = [output.state for output in outputs if output.sequence is each]
        assert [state.steps for state in states] == [*range(1, trace["steps"] + 1)]
        assert_matches(states[-1], trace)


def test_an_abort_frees_the_slot_and_leaves_the_others_alone(scheduler):
    running, kept, waiting, last = sequence(0), sequence(1), sequence(0), sequence(2, streams=True)
    for each in (running, kept, waiting, last):
        scheduler.add(each)
    assert scheduler.step(max_steps=2) == [] and scheduler.waiting == 2
    running.aborted = waiting.aborted = True
    assert scheduler.step() == []  # The call that was queued.
    assert [(each.sequence, each.state.steps) for each in scheduler.step()] == [(last, 1)]
    states = {}
    while scheduler.has_work:
        states |= {output.sequence: output.state for output in scheduler.step()}
    assert states.keys() == {kept, last}
    assert_matches(states[kept], CASES[1])
    assert_matches(states[last], CASES[2])
    assert scheduler.step() == []


@pytest.mark.parametrize("streams", [False, True])
def test_the_device_has_work_while_the_caller_handles_an_output(scheduler, streams):
    for number in range(3):
        scheduler.add(sequence(number, streams=streams))
    (runner,) = scheduler.runners
    while scheduler.has_work:
        scheduler.step()
        assert runner.calls or not scheduler.has_work


def test_a_streamed_step_is_queued_before_the_last_is_read(scheduler, monkeypatch):
    (runner,), queued = scheduler.runners, []
    collect = runner.collect
    monkeypatch.setattr(runner, "collect", lambda u: queued.append(len(runner.calls)) or collect(u))
    scheduler.add(sequence(0, streams=True))
    while scheduler.has_work:
        scheduler.step()
    assert queued == [2] * CASES[0]["steps"]


def test_the_kv_cache_is_freed_before_another_program_compiles():
    (model, conventions), held = tiny("llada-tiny"), []
    replicas = Replicas(model)
    sample(replicas, conventions, [[1]], **CASES[0]["options"])
    reference = weakref.ref(replicas[0].spare_cache[0])

    def trace():
        held.append(reference() is not None)
        return jax.jit(jnp.negative).trace(1.0)

    replicas.compile("another", {replicas[0]: trace})
    assert held == [False]


@pytest.mark.slow
def test_the_programs_that_were_least_recently_used_are_let_go(monkeypatch):
    monkeypatch.setattr(program, "KEPT_PROGRAMS", 1)
    monkeypatch.setattr(program, "_programs", OrderedDict())
    replicas, used = Replicas(random_script(0)), []
    for length in (2, 3):
        settings = resolved(sampler="threshold", gen_length=length)
        with Scheduler(replicas, settings, context_width=8, slots=1) as made:
            used.append(made.runners[0].program.compiled.runtime_executable().fingerprint)
        gc.collect()
    live = [each.fingerprint for each in jax.devices()[0].client.live_executables()]
    assert [live.count(each) for each in used] == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["engine", "sample", "jit"])
def test_a_process_that_runs_short_of_memory_maps_lets_its_programs_go(monkeypatch, way):
    monkeypatch.setattr(process, "SHARE", 0)
    monkeypatch.setattr(program, "_programs", OrderedDict())
    model, counts, step = random_script(0), [], jax.jit(sf.step)
    for length in (2, 3, 4):
        settings = exactly(sampler="threshold", gen_length=length)
        recipe, canvas = (
            sf.Recipe.build(settings, SCRIPT),
            sf.lay_out([[2]], length, SCRIPT.mask_id),
        )
        if way == "engine":
            sample(model, SCRIPT, [[2]], **settings.given)
        elif way == "sample":
            sf.sample(model, recipe, canvas)
        else:
            step(model, recipe, jax.jit(sf.init)(recipe, canvas))
        counts.append(len(jax.devices()[0].client.live_executables()))
    assert counts[2] <= counts[1]


def test_each_sequence_has_its_own_numbers_and_nothing_compiles(scheduler, caplog):
    changes = [
        {},
        {"gen_length": 23, "high_confidence": 0.6, "response_interval": 2},
        {"temperature": 4, "seed": 5, "top_k": 7},
        {"gen_length": 23, "temperature": 3, "top_p": 0.9, "rules": "paper", "early_stop": True},
    ]
    own = [SETTINGS.override(each) for each in changes]
    prompt = CASES[0]["prompt_ids"]
    with jax.log_compiles():
        states = finish(scheduler, [Sequence(0, prompt, settings) for settings in own])
    assert "Compiling" not in caplog.text
    assert len({state.response.tobytes() for state in states}) == len(changes)
    for state, settings in zip(states, own, strict=True):
        (alone,) = sample(*tiny("llada-tiny"), [prompt], **settings.said.given)
        for name in ("response", "unmask_step", "steps"):
            np.testing.assert_array_equal(getattr(state, name), getattr(alone, name))


@pytest.mark.parametrize(
    ("prompt", "changes", "cause"),
    [
        ([1] * 65, {}, "not made for such a prompt"),
        ([1], {"gen_length": 500}, "gen_length 500 is above"),
        ([1], {"sampler": "fixed"}, "another program"),
        ([1], {"cfg_scale": 1}, "another program"),
    ],
)
def test_what_the_program_cannot_serve_is_refused(scheduler, prompt, changes, cause):
    with pytest.raises(InputError, match=cause):
        scheduler.add(Sequence(0, prompt, SETTINGS.override(changes)))
    assert not scheduler.has_work


def test_the_loop_returns_only_when_a_sequence_ends_and_slots_stay_busy():
    replicas = Replicas(random_script(0))
    prompts = [[2 + index % 4] * (1 + index % 9) for index in range(64)]
    states = sample(replicas, SCRIPT, prompts, slots=4, gen_length=24, early_stop=True)
    assert replicas.usage.calls <= len(states)
    assert replicas.usage.live_steps == sum(state.steps for state in states)
    assert replicas.usage.live_steps > 0.85 * replicas.usage.slot_steps


def test_a_stop_test_that_raises_costs_the_others_nothing(scheduler):
    brief = Sequence(0, [1], SETTINGS.override({"gen_length": 1}))
    faulty = sequence(1, should_stop=lambda state: 1 / 0)
    scheduler.add(brief)
    scheduler.add(faulty)
    with pytest.raises(ZeroDivisionError):
        scheduler.step()
    faulty.aborted = True
    assert [output.sequence for output in scheduler.step()] == [brief]


class Odd(Sampler):
    """Holds random keys, and scores every position alike, however hopelessly."""

    key: jax.Array
    value: float

    def begin(self, block):
        return self.key

    def score(self, distribution, key):
        return jnp.float32(self.value)

    def select(self, memory, block, scores):
        return scores > 0, jax.random.fold_in(memory, 1)


def test_any_sampler_of_a_user_s_runs_and_ends():
    samplers = [Odd(jax.random.key(0), value) for value in (-np.inf, np.nan, 1.0)]
    settings = [resolved(sampler=sampler, gen_length=4, early_stop=False) for sampler in samplers]
    scheduler = Scheduler(Replicas(random_script(0)), settings[0], context_width=8, slots=2)
    states = finish(scheduler, [Sequence(0, [2], each) for each in settings])
    assert [state.unmask_step.tolist() for state in states] == [[0, 1, 2, 3]] * 2 + [[0] * 4]


def test_every_length_has_a_width():
    assert all(length <= context_width_for(length) for length in range(9000))
