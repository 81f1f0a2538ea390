"""A server process, as the tests drive it."""

import json
import re
import shutil
import time
from contextlib import contextmanager
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

from scripts.check_serving import started

QUESTION = "Tom has 9 coins. He loses 4. He finds 6 coins. How many does he have?"
MARKUP = "</script><img src=x onerror=\"document.title='run'\"> [red]a[/red] 你好"
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
KEY = "made-up-key"
SETTINGS = {"sampler": "threshold", "threshold": 0.95, "gen_length": 48}
MARKED_UP = r"<b>bold</b> \d+"
GATE = f"--plugin={Path(__file__).with_name('gate.py')}"
PATIENCE = 120
SLOWLY = {"sampler": "threshold", "threshold": 1}
"""About one token a step."""


def user(text=QUESTION):
    return [{"role": "user", "content": text}]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


class Served:
    def __init__(self, server, gate, key):
        self.process, self.log, self.wait_for = server.process, server.log, server.wait_for
        self.url, self._server, self.gate = f"http://127.0.0.1:{server.port}", server, gate
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key or "-", max_retries=0, timeout=PATIENCE
        )

    def request(self, path, body=None, **headers):
        return self._server.request(path, body, self._headers | headers)

    def notes(self):
        """The log, without the requests' own lines."""
        return re.sub(r"(?m)^note: id=.*\n?", "", self.log.read_text())

    def call(self, path, body=None, **headers):
        """The status, and the body as JSON."""
        with self.request(path, body, **headers) as response:
            return response.status, json.load(response)

    def metric(self, name, **labels):
        with self.request("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"slowfast_{name}" and labels.items() <= sample.labels.items()
        )

    @contextmanager
    def held(self):
        """Within the block, the engine takes only the steps that `step` allows."""
        until(lambda: not self.metric("sequences"))
        self.gate.mkdir()
        try:
            yield
        finally:
            self.let_go()

    def step(self, ticket="go"):
        (self.gate / ticket).touch()
        until(lambda: not (self.gate / ticket).exists())

    def let_go(self):
        shutil.rmtree(self.gate, ignore_errors=True)


@contextmanager
def serving(folder, *flags, key=None, held=False):
    """A server that has said it is ready, unless it is `held` from the start."""
    gate = folder / "gate"
    if held:
        gate.mkdir()
    flags = ["--mesh=data=1", GATE, *flags]
    variables = {"GATE": str(gate), "JAX_LOG_COMPILES": "1"}
    variables |= {"SLOWFAST_API_KEY": key} if key else {}
    with started(folder, flags, **variables) as server:
        server.patience = PATIENCE
        if not held:
            server.wait_for("ready at")
        yield Served(server, gate, key)
