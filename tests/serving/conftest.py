import json

import pytest
from served import KEY, MARKED_UP, SETTINGS, serving

from jax_slowfast.engine.text.encoder import GREEDY


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="session")
def demo_server(tmp_path_factory, program_cache):
    folder = tmp_path_factory.mktemp("server")
    flags = ["--batch-size=2", "--max-prompt-tokens=64", "--max-queue=8"]
    for name, changes in {"mine": {}, "markup": {"regex": MARKED_UP}}.items():
        (config := folder / f"{name}.json").write_text(json.dumps(SETTINGS | changes))
        flags.append(f"--config={config}")
    with serving(folder, *flags, key=KEY) as server:
        yield server


@pytest.fixture
def server(demo_server):
    """Whatever a test asks of it, it must note nothing: no compile, no failure and no prompt."""
    before = demo_server.notes()
    assert "Compiling jit(admit_and_run)" in before
    yield demo_server
    assert demo_server.notes().removeprefix(before) in ("", f"note: {GREEDY}\n")
