"""Requests joining and leaving the running batch, one step at a time."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest
from served import CHAT, KEY, SLOWLY, until, user
from support import exactly, generator

from jax_slowfast.engine.request import Request
from jax_slowfast.serving.model import ServedModel
from scripts.check_serving import events

WATCHED = {"messages": user(), "stream": True, "diffusing": True, **SLOWLY}


def opened(server, stack, **fields):
    """Its events. The headers come once the request is in the queue."""
    return events(stack.enter_context(server.request(CHAT, WATCHED | fields)))


def canvas(stream):
    return next(stream)["choices"][0]["canvas"]


def final_text(stream):
    *_, last = stream
    return last["choices"][0]["delta"]["content"]


def test_a_request_joins_after_the_queued_step_and_takes_the_slot_of_one_that_left(server):
    left = server.metric("requests_total", status="499")
    with ExitStack() as staying, ExitStack() as leaving:
        with server.held():
            first = opened(server, leaving)
            server.step()
            after_one_step = canvas(first)
            second = opened(server, staying)
            server.step()
            server.step()
            assert canvas(second) == after_one_step != canvas(first)

            third = opened(server, staying)
            assert [server.metric("sequences", state=s) for s in ("running", "waiting")] == [2, 1]
            leaving.close()
            until(lambda: server.metric("requests_total", status="499") == left + 1)
            server.step()
            server.step()
            assert canvas(third) == after_one_step
        assert final_text(second) == final_text(third)


def test_a_client_that_leaves_before_any_reply_frees_its_slots(server):
    left = server.metric("requests_total", status="499")
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
    with server.held():
        with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
            body = json.dumps({"messages": user(), "n": 3, **SLOWLY})
            connection.request("POST", CHAT, body, headers)
            until(lambda: server.metric("sequences") == 3)
            server.step()
            until(lambda: server.metric("sequences", state="running") == 2)
        until(lambda: server.metric("requests_total", status="499") == left + 1)
        server.step()
        until(lambda: not server.metric("sequences"))


def test_an_answer_that_fails_leaves_its_neighbour_alone(server):
    with ExitStack() as stack:
        with server.held():
            sound, doomed = opened(server, stack), opened(server, stack, regex="a", min_length=9)
        *_, last = doomed
        assert "regex contradicts min_length" in last["error"]["message"]
        assert final_text(sound).endswith("#### 11")


def test_a_full_queue_refuses_until_there_is_room(server):
    one = {"messages": user(), "max_tokens": 1}
    with ExitStack() as stack:
        with server.held():
            streams = [opened(server, stack, n=7, max_tokens=1)]
            assert server.call(CHAT, one | {"n": 2})[0] == 429
            streams.append(opened(server, stack, max_tokens=1))
            with server.request(CHAT, one) as response:
                assert (response.status, response.headers["Retry-After"]) == (429, "1")
                assert json.load(response)["error"]["code"] == "queue_full"
            assert server.call("/health") == (200, {"status": "ok"})
        assert all(map(final_text, streams))
    assert server.call(CHAT, one | {"n": 8})[0] == 200


def test_a_request_for_many_answers_gives_up_a_slot_to_the_next(server):
    with ThreadPoolExecutor(1) as threads, ExitStack() as stack:
        with server.held():
            many = threads.submit(server.call, CHAT, {"messages": user(), "n": 6, **SLOWLY})
            until(lambda: server.metric("sequences") == 6)
            server.step()
            until(lambda: server.metric("sequences", state="running") == 2)
            late = opened(server, stack)
            server.step()
            server.step()
            assert None in canvas(late)
        texts = [choice["message"]["content"] for choice in many.result()[1]["choices"]]
        assert texts == [final_text(late)] * 6


@pytest.mark.slow
def test_a_server_computes_a_causal_models_long_prompt_in_chunks():
    model = generator("nemotron-tiny")
    chosen = {"default": model.resolve(exactly(sampler="autoregressive", gen_length=2))}
    (engine,) = ServedModel(model, chosen, {}, max_prompt_tokens=500).engines.values()
    engine.add_request(Request(prompt_ids=[9] * 500))
    while not (outputs := engine.step(max_steps=1, takes_turns=True)):
        pass
    assert outputs[0].state.passes[0] > 2
