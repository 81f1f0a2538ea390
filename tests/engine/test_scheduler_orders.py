"""Any order of adding, aborting and stepping gives each sequence the answer that it has alone."""

from functools import cache
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import finish, resolved, tiny

from jax_slowfast.engine.batch.chunks import Chunks
from jax_slowfast.engine.batch.scheduler import Scheduler
from jax_slowfast.engine.devices.replicas import Replicas
from jax_slowfast.engine.sequence import Sequence

pytestmark = pytest.mark.slow

SHARED = [*range(10, 40)]
"""Long enough that a causal model's sequence waits for another's prefill of it."""
PROMPTS = [[1], [5, 6, 7], SHARED, [*SHARED, 3, 4], [*SHARED, 8]]
CHANGES = [{}, {"gen_length": 5}, {"temperature": 2, "seed": 3}, {"threshold": 0.2}]
OPTIONS = {"llada-tiny": {"cache": "dual", "block_length": 4}, "sdar-tiny": {}}

requests = st.tuples(st.integers(0, len(PROMPTS) - 1), st.integers(0, len(CHANGES) - 1))
actions = st.one_of(
    st.tuples(st.just("add"), st.tuples(requests, st.booleans(), st.integers(0, 2))),
    st.tuples(st.just("abort"), st.integers(0, 7)),
    st.tuples(st.just("step"), st.sampled_from([1, 2, 100])),
)


@cache
def replicas(name):
    return Replicas(tiny(name)[0])


def settings_for(name, changes):
    options = {"sampler": "threshold", "gen_length": 12, **OPTIONS[name], **changes}
    return resolved(tiny(name)[1], **options)


def scheduler_for(name, chunked=False):
    with patch.object(Chunks, "of", return_value=Chunks(16, 4, 30)):
        shape = {"context_width": 64, "slots": 2, "chunked": chunked}
        return Scheduler(replicas(name), settings_for(name, {}), **shape)


def sequence_for(name, request, streams=False):
    prompt, changes = request
    return Sequence(prompt, PROMPTS[prompt], settings_for(name, CHANGES[changes]), streams=streams)


def answer(state):
    return state.response.tolist(), state.unmask_step.tolist(), int(state.steps)


@cache
def alone(name, request):
    with scheduler_for(name) as scheduler:
        return answer(*finish(scheduler, [sequence_for(name, request)]))


@pytest.mark.parametrize("name", OPTIONS)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(actions, min_size=6, max_size=24), st.booleans())
def test_any_order_gives_each_sequence_its_lone_answer(name, script, chunked):
    added, ended = {}, {}

    def step(*max_steps):
        for sequence, state, _ in scheduler.step(*max_steps):
            assert not sequence.aborted and sequence not in ended
            assert sequence.streams or not state.running
            if not state.running:
                ended[sequence] = answer(state)

    with scheduler_for(name, chunked) as scheduler:
        for action, argument in script:
            if action == "add":
                scheduler.add(sequence := sequence_for(name, *argument[:2]), argument[2])
                added[sequence] = argument[0]
            elif action == "step":
                step(argument)
            elif added:
                [*added][argument % len(added)].aborted = True
        while scheduler.has_work:
            step()
    assert all(sequence in ended or sequence.aborted for sequence in added)
    assert ended == {sequence: alone(name, added[sequence]) for sequence in ended}
