"""A server from its start to its end, with no key, on a model that is causal by token."""

import json
import signal
import socket

import jax
import numpy as np
import pytest
from served import COMPLETIONS, PATIENCE, serving, until
from support import REFERENCE, generator

from scripts.check_serving import events

ASKED = {"prompt": "w5 w9 w21 w40"}


def text_of(response):
    return "".join(event["choices"][0]["text"] for event in events(response))


def is_listening(server):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", int(server.url.rpartition(":")[2])))


def check_that_it_waits_for_its_programs(server):
    for path, body in [("/health", None), (COMPLETIONS, ASKED)]:
        status, reply = server.call(path, body)
        assert (status, reply["error"]["code"]) == (503, "not_ready")
    server.let_go()
    server.wait_for("ready at")
    assert server.call("/health")[0] == 200


def check_the_host_header(server):
    hosts = ["localhost:1", "[::1]:1", "site.example", "localhost.example"]
    assert [server.call("/v1/models", Host=host)[0] for host in hosts] == [200, 200, 403, 403]


def check_logprobs(server):
    """The pass that scores a prompt must agree with the loop that wrote it."""
    (written,) = server.call(COMPLETIONS, ASKED | {"echo": True, "logprobs": 1})[1]["choices"]
    expected, tokenizer = written["logprobs"], generator("nemotron-tiny").checkpoint.tokenizer
    ids = tokenizer.encode(" ".join(expected["tokens"]))
    again = {"prompt": ids, "echo": True, "logprobs": 1, "max_tokens": 0}
    (scored,) = server.call(COMPLETIONS, again)[1]["choices"]
    found = scored["logprobs"]
    assert scored["text"] == "".join(found["tokens"]) == tokenizer.decode(ids)
    assert len(found["tokens"]) == 4 + 8 and found["token_logprobs"][0] is None
    assert found["token_logprobs"][1:] == pytest.approx(expected["token_logprobs"][1:], abs=1e-3)

    (listed,) = server.call(COMPLETIONS, again | {"logprobs": 5})[1]["choices"]
    tops = listed["logprobs"]["top_logprobs"][1:]
    assert {len(top) for top in tops[:-8]} == {6} and {len(top) for top in tops[-8:]} == {5}
    network = generator("nemotron-tiny").network
    exact = -np.sort(-jax.nn.log_softmax(network(np.array([ids]))[0, :-1].astype("float32")))
    np.testing.assert_allclose([[*top.values()][:5] for top in tops], exact[:, :5], atol=1e-3)


def check_a_failed_step(server, answer):
    with server.held(), server.request(COMPLETIONS, ASKED | {"stream": True}) as response:
        server.step("fail")
        server.let_go()
        (event,) = events(response)
    assert event["error"]["type"] == "server_error"
    assert "the device was lost" in server.log.read_text()
    with server.request(COMPLETIONS, ASKED) as response:
        assert json.load(response)["choices"][0]["text"] == answer


def check_sigterm(server, answer):
    with server.held(), server.request(COMPLETIONS, ASKED | {"stream": True}) as response:
        server.process.send_signal(signal.SIGTERM)
        until(lambda: not is_listening(server))
        server.let_go()
        assert text_of(response) == answer
    assert server.process.wait(PATIENCE) == 0


@pytest.mark.slow
def test_a_servers_life(tmp_path):
    flags = [
        f"--model={REFERENCE / 'nemotron-tiny'}",
        "--sampler=autoregressive",
        "--dtype=float32",
    ]
    flags += ["--gen-length=8", "--batch-size=1", "--max-prompt-tokens=64"]
    with serving(tmp_path, *flags, held=True) as server:
        check_that_it_waits_for_its_programs(server)
        log = server.notes()
        check_the_host_header(server)
        check_logprobs(server)
        for message, fields in [("byte-level", {"regex": "a"}), ("suffix", {"suffix": "a"})]:
            status, reply = server.call(COMPLETIONS, ASKED | fields)
            assert status == 400 and message in reply["error"]["message"]
            assert [reply["error"]["param"]] == [*fields]
        answer = server.call(COMPLETIONS, ASKED)[1]["choices"][0]["text"]
        assert server.notes() == log
        check_a_failed_step(server, answer)
        check_sigterm(server, answer)
    assert ASKED["prompt"] not in server.log.read_text()
