"""One user must not stall another. The tests count calls and positions."""

from collections import Counter
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import jax
import numpy as np
import pytest
from support import finish, resolved, thinned, tiny

from jax_slowfast.decoding.state import Status
from jax_slowfast.engine.batch.chunks import STEPS, Chunks
from jax_slowfast.engine.batch.queue import Queue, Ticket
from jax_slowfast.engine.batch.scheduler import Scheduler
from jax_slowfast.engine.devices.replicas import Replicas
from jax_slowfast.engine.sequence import Sequence
from jax_slowfast.models.hardware import GPU, Hardware

pytestmark = pytest.mark.slow

TEXT = np.random.default_rng(0).integers(8, 196, 400).tolist()
CHUNK, BLOCK, LENGTH = 16, 4, 12
KINDS = {
    "autoregressive": ("nemotron-tiny", {"sampler": "autoregressive"}),
    "by block": ("sdar-tiny", {"sampler": "threshold"}),
    "by response block": ("bd3lm", {"sampler": "fixed", "block_length": BLOCK}),
    "by token": ("nemotron-tiny", {"sampler": "threshold", "block_length": BLOCK}),
    "by canvas": ("gemma-tiny", {"denoising_steps": 3}),
    "self-speculative": ("nemotron-tiny", {"sampler": "self-speculative", "block_length": BLOCK}),
}
every_kind = pytest.mark.parametrize("kind", thinned(KINDS, len(KINDS)))


@cache
def settings_of(kind):
    name, options = KINDS[kind]
    return resolved(tiny(name)[1], gen_length=LENGTH, early_stop=False, **options)


@contextmanager
def server(kind="autoregressive", *, chunked=True, models=None):
    replicas = Replicas(*models or [tiny(KINDS[kind][0])[0]])
    with patch.object(Chunks, "of", return_value=Chunks(CHUNK, tile=4, reach=1000)):
        made = Scheduler(replicas, settings_of(kind), context_width=256, slots=3, chunked=chunked)
    with made:
        yield made


def asking(prompt, kind="autoregressive", **options):
    return Sequence(0, prompt, settings_of(kind), **options)


def answer(scheduler, prompt, kind="autoregressive"):
    scheduler.add(asking(prompt, kind))
    while not (outputs := scheduler.step(takes_turns=True)):
        pass
    return outputs[0].state


def alone(prompt, kind="autoregressive"):
    with server(kind, chunked=False) as scheduler:
        return answer(scheduler, prompt, kind)


def assert_same(state, expected):
    assert state.response.tolist() == expected.response.tolist()
    assert (state.steps, state.unmask_step.tolist()) == (
        expected.steps,
        expected.unmask_step.tolist(),
    )
    np.testing.assert_allclose(state.confidence, expected.confidence, atol=1e-4)


def calls_of(scheduler, takes_turns=False):
    """Each call's outputs by sequence, and the positions that the device computed in it."""
    (runner,), calls = scheduler.runners, []
    read, before = runner._read, np.zeros(3, int)

    def counted():
        nonlocal before
        report = read()
        total = report.state.recomputed.sum(1)
        new = np.where(report.state.passes.sum(1) == 1, total, total - before)
        calls.append(int(new[report.state.status != Status.IDLE].sum()))
        before = total
        return report

    runner._read = counted
    while scheduler.has_work:
        outputs = scheduler.step(1, takes_turns)
        yield {output.sequence: output.state for output in outputs}, calls[-1]


@every_kind
@pytest.mark.parametrize("length", [CHUNK + 1, 3 * CHUNK, 101])
def test_a_chunked_prefill_gives_the_same_tokens(kind, length):
    expected = alone(TEXT[:length], kind)
    with server(kind) as scheduler:
        state = answer(scheduler, TEXT[:length], kind)
    assert_same(state, expected)
    chunks = state.passes.sum() - expected.passes.sum()
    assert length / CHUNK - 1 <= chunks <= length / (CHUNK - BLOCK)
    extra = state.recomputed.sum() - expected.recomputed.sum()
    assert 0 < extra <= chunks * settings_of(kind).block_length


def test_a_prefix_that_a_ring_has_lost_is_computed_in_chunks_again():
    prompt = [*TEXT[:80], 9]
    with server("by canvas") as scheduler:
        answer(scheduler, TEXT[:120], "by canvas")
        scheduler.add(sequence := asking(prompt, "by canvas"))
        outputs, positions = zip(*calls_of(scheduler, takes_turns=True), strict=True)
    assert max(positions) <= CHUNK + 8
    assert_same(next(filter(None, outputs))[sequence], alone(prompt, "by canvas"))


def test_a_stream_goes_on_while_long_prompts_share_a_chunk_in_each_call():
    stream, first, second = asking([9], streams=True), asking(TEXT[:190]), asking(TEXT[200:390])
    with server() as scheduler:
        for sequence in (stream, first, second):
            scheduler.add(sequence)
        outputs, positions = zip(*calls_of(scheduler), strict=True)
    assert [each[stream].steps for each in outputs[:LENGTH]] == [*range(1, LENGTH + 1)]
    assert max(positions[:LENGTH]) == CHUNK and sum(positions) > 380
    assert max(positions) == STEPS * CHUNK  # Once nobody is waiting.
    for sequence in (first, second):
        (state,) = (each[sequence] for each in outputs if sequence in each)
        assert_same(state, alone(sequence.prompt))


def test_a_short_prompt_does_not_wait_for_a_long_ones_prefill():
    with server() as scheduler:
        scheduler.add(asking(TEXT[:250]))
        scheduler.step(1)
        scheduler.add(short := asking([9, 10], streams=True))
        assert short in [output.sequence for _ in range(3) for output in scheduler.step(1)]


def test_answers_to_one_long_prompt_compute_it_once():
    with server() as scheduler:
        states = finish(scheduler, [asking(TEXT[:200]) for _ in range(3)])
    assert 200 < sum(state.recomputed[0] for state in states) < 200 + 3 * CHUNK
    for state in states:
        assert_same(state, alone(TEXT[:200]))


def test_a_prompt_that_breaks_in_a_chunk_ends_and_leaves_nothing_behind():
    model = jax.tree.map(lambda a: a, tiny("nemotron-tiny")[0])
    model.embedding[...] = model.embedding[...].at[7].set(np.nan)
    with server(models=[model]) as scheduler:
        assert answer(scheduler, [*TEXT[:20], 7, *TEXT[20:60]]).status == Status.NON_FINITE
        assert_same(answer(scheduler, TEXT[:60]), alone(TEXT[:60]))


def test_a_chunk_fills_its_tiles_and_shrinks_as_attention_grows():
    chunks = Chunks.of(Hardware(), width=576, block_length=1)
    assert [chunks.budget(at, 1000, 3) for at in (0, 400, 1400, 8000)] == [125, 125, 61, 32]
    assert [chunks.budget(0, shortest, None) for shortest in (10, 1000)] == [128, 512]
    assert [Chunks.of(GPU, 4096, block).tokens for block in (1, 256)] == [704, 1024]


@every_kind
def test_a_chat_keeps_its_history_and_answer_while_strangers_come_and_go(kind):
    with server(kind, chunked=False) as scheduler:
        chat = TEXT[:40]
        for turn in range(3):
            state = answer(scheduler, chat, kind)
            assert_same(state, alone(chat, kind))
            # What is new, the last block of the answer before, and a step of one or two passes.
            assert turn == 0 or state.recomputed[0] <= 4 + 3 * BLOCK
            chat = [*chat, *state.response.tolist(), *TEXT[50 + turn : 54 + turn]]
            for stranger in range(2):
                answer(scheduler, [*TEXT[:30], 2 * turn + stranger], kind)


def test_the_least_recently_used_history_goes_first():
    chats = {name: TEXT[50 * n : 50 * n + 20] for n, name in enumerate("abcd")}

    def is_cached(name):
        state = answer(scheduler, chats[name])
        chats[name] = [*chats[name], *state.response.tolist(), 9]
        return state.recomputed[0] == 2

    with server() as scheduler:
        assert [is_cached(name) for name in "abcadacb"] == [0, 0, 0, 1, 0, 1, 1, 0]


def test_an_answer_that_was_stopped_is_kept_too():
    with server() as scheduler:
        scheduler.add(stopped := asking(TEXT[:10], streams=True))
        *_, (output,) = (scheduler.step(1) for _ in range(5))
        stopped.aborted = True
        chat = [*TEXT[:10], *output.state.response[:5].tolist(), 9]
        state = answer(scheduler, chat)
    assert state.recomputed[0] == 2
    assert_same(state, alone(chat))


def test_a_chat_goes_back_to_the_replica_that_has_its_history():
    with server(models=[tiny("nemotron-tiny")[0]] * 2) as scheduler:
        chat, computed = TEXT[:10], []
        for _ in range(4):
            computed.append((state := answer(scheduler, chat)).recomputed[0])
            chat = [*chat, *state.response.tolist(), 9]
    assert computed == [10, 2, 2, 2]


def test_owners_with_the_fewest_slots_go_first_and_equals_take_turns():
    queue, order = Queue(), ""
    for owner in "aaabbcd":
        queue.add(Ticket(asking([9]), None, owner))
    queue.peek(Counter("abd")).sequence.aborted = True
    while ticket := queue.peek(Counter("d")):
        queue.pop(ticket.owner)
        order += ticket.owner
    assert (order, len(queue)) == ("ababad", 0)


@pytest.mark.parametrize("streams", [False, True])
def test_a_request_for_many_answers_makes_room_for_the_next(streams):
    many, late = [asking([9 + n], streams=streams) for n in range(12)], asking([5], streams=True)
    with server() as scheduler:
        for sequence in many:
            scheduler.add(sequence, "many")
        calls = [scheduler.step(1) for _ in range(2)]
        scheduler.add(late, "late")
        while scheduler.has_work:
            calls.append(scheduler.step(1))
    assert late in [output.sequence for call in calls[2:4] for output in call]
    for sequence in many:
        states = [output.state for call in calls for output in call if output.sequence is sequence]
        assert len(states) == (LENGTH if streams else 1)
        assert_same(states[-1], alone(sequence.prompt))


@pytest.mark.parametrize(("owner", "count"), [("few", 3), (None, 12)])
def test_streams_fill_the_batch_if_they_all_fit_or_have_no_owner(owner, count):
    with server() as scheduler:
        for n in range(count):
            scheduler.add(asking([9 + n], streams=True), owner)
        assert len(scheduler.step(1)) == 3


def test_no_slot_idles_on_a_cpu_while_streams_wait():
    with server() as scheduler:
        for n in range(6):
            scheduler.add(asking([9 + n], streams=True))
        assert [len(scheduler.step(1)) for _ in range(2 * LENGTH)] == [3] * 2 * LENGTH


def test_an_owners_only_slot_is_never_taken():
    with server() as scheduler:
        for owner in range(3):
            scheduler.add(asking([9 + owner]), owner)
        scheduler.step(1)
        scheduler.add(late := asking([5], streams=True), "late")
        outputs = [output for _ in range(LENGTH - 1) for output in scheduler.step(1)]
    assert len(outputs) == 3 and late not in [output.sequence for output in outputs]
