import json

import pytest
from served import KEY, SETTINGS, serving


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="session")
def demo_server(tmp_path_factory, program_cache):
    folder = tmp_path_factory.mktemp("server")
    (config := folder / "mine.json").write_text(json.dumps(SETTINGS))
    limits = ["--batch-size=2", "--max-prompt-tokens=64", "--max-queue=8"]
    with serving(folder, f"--config={config}", *limits, key=KEY) as server:
        yield server


@pytest.fixture
def server(demo_server):
    """Whatever a test asks of it, it must log nothing: no compile, no failure and no prompt."""
    before = demo_server.log.read_text()
    assert "Compiling jit(admit_and_run)" in before
    yield demo_server
    assert demo_server.log.read_text() == before
