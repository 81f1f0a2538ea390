"""`slowfast chat`, at a terminal and in a pipe."""

import io
import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest
from served import GATE, PATIENCE, QUESTION

from jax_slowfast import chat

pytestmark = pytest.mark.slow

FLAGS = ["--mesh=data=1", "--sampler=threshold", "--gen-length=64", "--max-prompt-tokens=128"]
FLAGS += [r"--regex=[^#]*#### \d{1,2}\x1b\[35m\[red\]\.*"]
"""Each answer ends in text that a terminal or rich would obey."""
WITHOUT_THE_EXTRA = """
import sys
sys.modules.update(dict.fromkeys(["starlette", "uvicorn", "prometheus_client"]))
from jax_slowfast.__main__ import main
main()
"""
LEFT, UP, CTRL_C, CTRL_D = "\x1b[D", "\x1b[A", "\x03", "\x04"
PROMPT = r"\x1b\[\?2004h"
"""The line editor turns on bracketed paste, once it has the keyboard."""


class Terminal:
    def __init__(self, descriptor):
        self._descriptor, self._unread, self.shown = descriptor, b"", b""

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def until(self, pattern):
        """What is shown next, up to the pattern's end, without its escape sequences."""
        while not (found := re.search(pattern.encode(), self._unread)):
            assert select.select([self._descriptor], [], [], PATIENCE)[0], self._unread
            self._unread += os.read(self._descriptor, 4096)
        part, self._unread = self._unread[: found.end()], self._unread[found.end() :]
        self.shown += part
        return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", part.decode())

    def ask(self, keys):
        self.type(keys + "\r")
        return self.until(r"(second|error|note)[^\n]*\n[^░]*?" + PROMPT)


@pytest.fixture
def at_a_terminal(tmp_path, request):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA, "chat", GATE, *FLAGS]
    variables = {"TERM": "xterm", "COLUMNS": "300", "PROMPT_TOOLKIT_NO_CPR": "1"}
    environment = os.environ | variables | {"GATE": str(tmp_path / "gate")}
    errors = getattr(request, "param", theirs)
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=errors, env=environment)
    os.close(theirs)
    yield process, Terminal(ours)
    process.kill()
    process.wait()
    os.close(ours)


@pytest.mark.parametrize("at_a_terminal", [subprocess.DEVNULL], indirect=True)
def test_what_is_typed_shows_though_standard_error_goes_elsewhere(at_a_terminal):
    process, terminal = at_a_terminal
    terminal.until(PROMPT)
    terminal.type("/exit")
    terminal.until("/exit")
    terminal.type("\r")
    assert process.wait(PATIENCE) == 0


def test_at_a_terminal(at_a_terminal, tmp_path):
    (process, terminal), gate = at_a_terminal, tmp_path / "gate"
    terminal.until(PROMPT)
    terminal.type("never sent" + CTRL_C)
    terminal.until(PROMPT)

    gate.mkdir()
    before, after = QUESTION.split("4")
    terminal.type(before + after + LEFT * len(after) + "4\r")
    (gate / "go").touch()
    terminal.until("step 1: (?s:.*)░")
    process.send_signal(signal.SIGINT)  # As the terminal does for Ctrl-C.
    gate.rmdir()
    assert "the answer was stopped" in terminal.until(PROMPT)

    assert "starts anew" in terminal.ask("/clear")
    shown = terminal.ask(UP * 2)
    assert r"#### 11\x1b[35m[red]" in shown and "tokens a second" in shown
    assert "no longer fit" not in shown
    assert "no longer fit" in terminal.ask(QUESTION) + terminal.ask(QUESTION)
    assert "error: the prompt is too long" in terminal.ask("coins " * 128)
    terminal.type(CTRL_D)
    assert process.wait(PATIENCE) == 0 and b"\x1b[35m" not in terminal.shown


def test_in_a_pipe_each_line_is_a_turn(capsys, monkeypatch):
    lines = ["\ufeff" + QUESTION, "", "coins " * 128, "/clear", QUESTION, "/exit", QUESTION]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\r\n".join(lines).encode())))
    assert chat.main(FLAGS) == 1
    out, err = capsys.readouterr()
    first, second = out[: len(out) // 2], out[len(out) // 2 :]
    assert first == second and first.count("#### 11") == 1
    assert "error: the prompt is too long" in err
