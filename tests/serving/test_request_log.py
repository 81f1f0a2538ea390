"""What an operator sees: the log, the probes, and which web sites may call."""

import re

import pytest
from served import CHAT, KEY, until, user
from starlette.testclient import TestClient

from jax_slowfast import serve
from jax_slowfast.serving.app import build_app
from jax_slowfast.serving.service import Service

SITE = "https://app.example"


def line_of(server, path, body=None, **headers):
    with server.request(path, body, **headers) as response:
        text, name = response.read().decode(), response.headers["X-Request-Id"]
    line = until(lambda: re.search(f"id={name} (.*)\n", server.log.read_text()))[1]
    return dict(re.findall(r'(\w+)=("(?:\\.|[^"])*"|\S+)', line)), name, text


def test_each_request_has_a_line_with_its_id_and_none_of_its_text(server):
    before = server.log.read_text()
    line, name, text = line_of(server, CHAT, {"messages": user("Secret has 9 coins.")})
    assert f'"id":"chatcmpl-{name}"' in text
    for count in ("prompt_tokens", "completion_tokens", "steps"):
        assert f'"{count}":{line[count]}' in text
    assert (line["status"], line["path"], line["preset"]) == ("200", CHAT, "mine")
    assert 0 <= float(line["first_text_seconds"]) <= float(line["seconds"])

    for expected, path, fields, headers in [
        ({"status": "400", "field": "temperature"}, CHAT, {"temperature": "Secret"}, {}),
        ({"status": "400", "field": r'"a\nstatus=200"'}, CHAT, {"a\nstatus=200": 1}, {}),
        ({"code": "invalid_api_key"}, CHAT, {}, {"Authorization": "Bearer Secret"}),
        ({"status": "404"}, "/Secret?key=Secret", {}, {}),
        ({"status": "400"}, CHAT, {"stream": True, "regex": "7", "ban": ["7"]}, {}),
    ]:
        line, *_ = line_of(server, path, {"messages": user("Secret"), **fields}, **headers)
        assert expected.items() <= line.items()
    assert "Secret" not in server.log.read_text().removeprefix(before)


def client_of(*origins):
    """Of a server that is still loading."""
    return TestClient(build_app(Service(max_queue=1), KEY, True, origins))


def test_a_server_that_loads_is_alive_and_not_ready():
    statuses = [client_of().get(path).status_code for path in ("/live", "/health", "/v1/models")]
    assert statuses == [200, 503, 401]


@pytest.mark.parametrize(("level", "lines"), [("debug", 2), ("info", 1), ("warning", 0)])
def test_the_log_level_chooses_the_lines(monkeypatch, capsys, level, lines):
    def answer(*_, **__):
        assert [client_of().get(path).status_code for path in ("/live", "/")] == [200, 200]

    monkeypatch.setattr("jax_slowfast.serving.server.serve", answer)
    assert serve.main([f"--log-level={level}"]) == 0
    assert capsys.readouterr().err.count("note: id=") == lines


@pytest.mark.parametrize(
    ("origins", "allowed"), [((), None), ((SITE,), SITE), (("https://other.example",), None)]
)
def test_only_an_allowed_site_may_call(origins, allowed):
    asking = {"Access-Control-Request-Method": "POST"}
    asking["Access-Control-Request-Headers"] = "authorization, x-stainless-os"
    preflight = client_of(*origins).options(CHAT, headers={"Origin": SITE, **asking})
    refusal = client_of(*origins).post(CHAT, headers={"Origin": SITE})
    assert (preflight.status_code == 200, refusal.status_code) == (bool(allowed), 401)
    for response in (preflight, refusal):
        assert response.headers.get("Access-Control-Allow-Origin") == allowed
