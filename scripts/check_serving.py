"""Measures `slowfast serve`, on a server of its own on loopback.

    python scripts/check_serving.py throughput    # 32 clients against generate, on the grown demo
    python scripts/check_serving.py soak          # 10,000 requests, a tenth cancelled or malformed
    python scripts/check_serving.py fairness      # what one user costs another, on SmolLM2

Any other flag, such as --config or --batch-size, goes to both `serve` and `generate`.
"""

import argparse
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection, HTTPResponse
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from jax_slowfast.cli import shell
from jax_slowfast.demo.problems import unseen_chats
from jax_slowfast.io.tables import Row, print_table
from jax_slowfast.io.text import read_json_lines, read_json_object

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CAUSAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MALFORMED = [
    b'{"messages": [',
    b"[]",
    {"messages": "text"},
    {"messages": [{"role": "user", "content": "word " * 5000}]},
    {"messages": [{"role": "user", "content": "Hello"}], "temperature": -1},
    {"messages": [{"role": "user", "content": "Hello"}], "tools": [{"type": "function"}]},
    {"messages": [{"role": "user", "content": "Hello"}], "cfg_scale": 1},
]
LEVEL = 1.02
"""Memory is level if it ends within this factor of what it was after a fifth of the requests."""
LONG_PROMPT = 1430
WORST_GAP, LEAST_SHARE = 10, 0.9
"""A stream's longest gap over its usual one, and the server's throughput over `generate`'s."""

Messages = list[dict[str, str]]


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    log: Path
    port: int = 0
    patience: float = 1800
    """Seconds that starting, or any one answer, may take."""

    def wait_for(self, pattern: str) -> re.Match[str]:
        """Until the log has it."""
        deadline = time.monotonic() + self.patience
        while True:
            has_ended = self.process.poll() is not None
            if found := re.search(pattern, text := self.log.read_text()):
                return found
            if has_ended or time.monotonic() > deadline:
                raise RuntimeError(f"the server never said {pattern!r}:\n{text}")
            time.sleep(0.05)

    @contextmanager
    def request(
        self, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> Iterator[HTTPResponse]:
        """A GET, or with a body a POST. Leaving the block closes the connection."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json", **(headers or {})}
        with closing(HTTPConnection("127.0.0.1", self.port, self.patience)) as connection:
            connection.request("GET" if body is None else "POST", path, data, headers)
            with connection.getresponse() as response:
                yield response


@contextmanager
def started(folder: Path, flags: Sequence[str], **variables: str) -> Iterator[Server]:
    """A server that listens, and may still be loading."""
    command = [sys.executable, "-m", "jax_slowfast.serve", "--port=0", *flags, "--host=127.0.0.1"]
    inherited = {name: value for name, value in os.environ.items() if name != "SLOWFAST_API_KEY"}
    with (log := folder / "server.log").open("wb") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=inherited | variables)
    try:
        server = Server(process, log)
        server.port = int(server.wait_for(r"listening on http://127.0.0.1:(\d+),")[1])
        yield server
    finally:
        process.kill()
        process.wait()


def events(response: HTTPResponse) -> Iterator[Any]:
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


class Answer(NamedTuple):
    text: str
    tokens: int
    first_text: float
    seconds: float


def streamed(server: Server, messages: Messages, **fields: Any) -> Answer:
    body = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}}
    body |= fields
    began, text, first, tokens = time.perf_counter(), "", None, 0
    with server.request(CHAT, body) as response:
        for event in events(response):
            text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
            first = first or (time.perf_counter() - began if text else None)
            tokens = event["usage"]["completion_tokens"] if event["usage"] else tokens
    seconds = time.perf_counter() - began
    return Answer(text, tokens, first or seconds, seconds)


def generated(folder: Path, chats: list[Messages], flags: Sequence[str]) -> tuple[list[str], float]:
    """The answers of `generate`, and its tokens a second."""
    source, output, stats = (folder / name for name in ("in.jsonl", "out.jsonl", "stats.json"))
    source.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    files = [f"--input={source}", f"--output={output}", f"--stats={stats}", "--overwrite"]
    subprocess.run([sys.executable, "-m", "jax_slowfast.generate", *flags, *files], check=True)
    texts = [row["text"] for row in read_json_lines(output)]
    return texts, read_json_object(stats)["tokens_per_second"]


def throughput(arguments: argparse.Namespace, flags: list[str], folder: Path) -> int:
    if not (model := arguments.model):
        from scripts import grow
        from scripts.benchmarks.shapes import SHAPES

        grow.save(grow.grow(model := folder / "grown", grow.sizes_of(SHAPES[arguments.shape])))
    flags = [f"--model={model}", *flags]
    chats = [messages for messages, _ in unseen_chats(arguments.requests or 128, arguments.shots)]

    def measure() -> Row:
        expected, speed = generated(folder, chats, flags)
        with started(folder, flags) as server, ThreadPoolExecutor(arguments.clients) as clients:
            server.wait_for("ready at")
            began = time.perf_counter()
            answers = list(clients.map(partial(streamed, server), chats))
            served = sum(answer.tokens for answer in answers) / (time.perf_counter() - began)
        same = sum(answer.text == text for answer, text in zip(answers, expected, strict=True))
        return {
            "generate, tokens/s": speed,
            f"{arguments.clients} clients, tokens/s": served,
            "share": f"{served / speed:.0%}",
            "first text, s (median, 99th)": _percentiles([answer.first_text for answer in answers]),
            "end, s (median, 99th)": _percentiles([answer.seconds for answer in answers]),
            "same answers": f"{same} of {len(chats)}",
        }

    print_table(measure() for _ in range(arguments.rounds))
    return 0


def _percentiles(seconds: list[float]) -> str:
    return ", ".join(f"{value:.2f}" for value in np.percentile(seconds, [50, 99]))


def soak(arguments: argparse.Namespace, flags: list[str], folder: Path) -> int:
    total, flags = arguments.requests or 10_000, [f"--model={arguments.model or 'demo'}", *flags]
    chats = [messages for messages, _ in unseen_chats(min(total, 251), arguments.shots)]
    expected, _ = generated(folder, chats, flags)
    counts, memory = Counter[str](), list[float]()

    def outcome(number: int) -> str:
        messages, text = chats[number % len(chats)], expected[number % len(chats)]
        if number % 20 == 9:
            with server.request(CHAT, MALFORMED[number // 20 % len(MALFORMED)]) as response:
                return "refused" if response.status == 400 else "wrong"
        if number % 20 == 19:  # By turns while it waits for a slot, and while it runs.
            body = {"messages": messages, "stream": True, "diffusing": True}
            with server.request(CHAT, body) as response:
                for _ in zip(range(1 + number // 20 % 3), events(response), strict=False):
                    pass
            return "cancelled"
        if number % 2:
            return "right" if streamed(server, messages).text == text else "wrong"
        with server.request(CHAT, {"messages": messages}) as response:
            choices = json.load(response).get("choices", [])
        return (
            "right" if [choice["message"]["content"] for choice in choices] == [text] else "wrong"
        )

    def tenths() -> Iterator[Row]:
        for part in np.array_split(range(total), 10):
            counts.update(clients.map(outcome, part.tolist()))
            memory.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
            kinds = {name: counts[name] for name in ("right", "wrong", "cancelled", "refused")}
            yield {"requests": counts.total(), **kinds, "memory, MiB": round(memory[-1])}

    with started(folder, flags) as server, ThreadPoolExecutor(arguments.clients) as clients:
        server.wait_for("ready at")
        print_table(tenths())
    return int(counts["wrong"] > 0 or memory[-1] > LEVEL * memory[1])


class Crowd:
    """Users of one server who get in each other's way. No two prompts start alike."""

    def __init__(self, server: Server, threads: ThreadPoolExecutor) -> None:
        self._server, self._threads, self._random = server, threads, np.random.default_rng(0)

    def chat(self, words: int) -> Messages:
        """Each word is one token."""
        known = "the of and to in is it that for was on are as with his they at be this from"
        content = " ".join(self._random.choice(known.split(), words))
        return [{"role": "user", "content": f"Put these words in a story: {content}"}]

    def gaps(self, prompts: int, tokens: int, **fields: Any) -> tuple[float, float]:
        """A stream's usual gap in seconds, and its longest while these prompts are served."""
        ids = self._random.integers(1000, 20_000, (prompts, tokens)).tolist()
        with self._server.request(CHAT, self._bystander()) as response:
            times = (time.perf_counter() for _ in events(response))
            before = [*islice(times, 12)]
            other = self._threads.submit(self._whole, COMPLETIONS, {"prompt": ids, **fields})
            during = [before[-1], *times]
        other.result()
        return float(np.median(np.diff(before))), float(np.diff(during).max())

    def prefill(self) -> tuple[float, float]:
        """Seconds to a long prompt's first text, by itself and beside a stream."""

        def wait() -> float:
            return streamed(self._server, self.chat(LONG_PROMPT - 40), max_tokens=1).first_text

        alone = wait()
        with self._server.request(CHAT, self._bystander()) as response:
            next(events(response))
            beside = wait()
        self._until(lambda: not self._running())
        return alone, beside

    def turns(self) -> tuple[float, float]:
        """Seconds to a long chat's next text, by itself and after a stranger's request."""
        messages, waits = self.chat(500), []
        for has_stranger in (False, False, True):
            if has_stranger:
                streamed(self._server, [{"role": "user", "content": "Hello"}], max_tokens=8)
            answer = streamed(self._server, messages, max_tokens=32)
            waits.append(answer.first_text)
            messages += [{"role": "assistant", "content": answer.text}, *self.chat(4)]
        return waits[1], waits[2]

    def behind_many(self, stream: bool) -> tuple[float, float]:
        """Seconds to a request's first text, by itself and behind one for 128 answers."""
        body = self._bystander() | {"n": 128, "stream": stream}
        alone = streamed(self._server, self.chat(8), max_tokens=1).first_text
        with self.unread(CHAT, body):
            self._until(lambda: self._running() > 1)
            behind = streamed(self._server, self.chat(8), max_tokens=1).first_text
        self._until(lambda: not self._running())
        return alone, behind

    @contextmanager
    def unread(self, path: str, body: Any) -> Iterator[socket.socket]:
        """Sends a request, and reads nothing."""
        with closing(HTTPConnection("127.0.0.1", self._server.port)) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            yield connection.sock

    def silence(self) -> float:
        """Seconds until the server closes a connection on which nothing is sent."""
        with socket.create_connection(("127.0.0.1", self._server.port), 120) as silent:
            began = time.perf_counter()
            silent.recv(1)
        return time.perf_counter() - began

    def stop(self) -> float:
        """Seconds from SIGTERM to the end, while a client leaves megabytes unread."""
        body = {"prompt": "=" * 60_000, "echo": True, "max_tokens": 0, "n": 128}
        with self.unread(COMPLETIONS, body) as stalled:
            if not stalled.recv(12).endswith(b"200"):
                raise RuntimeError("the request for a large reply was refused")
            began = time.perf_counter()
            self._server.process.send_signal(signal.SIGTERM)
            self._server.process.wait(120)
        return time.perf_counter() - began

    def _bystander(self) -> dict[str, Any]:
        return {"messages": self.chat(8), "stream": True, "ignore_eos": True}

    def _whole(self, path: str, body: Any) -> None:
        with self._server.request(path, body) as response:
            if response.status != 200:
                raise RuntimeError(response.read().decode())

    def _running(self) -> float:
        with self._server.request("/metrics") as response:
            return sum(map(float, re.findall(rb'state="running"} (\S+)', response.read())))

    def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            time.sleep(0.02)


def fairness(arguments: argparse.Namespace, flags: list[str], folder: Path) -> int:
    flags = [f"--model={arguments.model or CAUSAL}", *flags]
    ratios: dict[str, float] = {}

    def row(what: str, measure: Callable[[], tuple[float, float]]) -> Row:
        alone, beside = np.median([measure() for _ in range(arguments.rounds)], 0)
        ratios[what] = beside / alone
        return {"seconds": what, "alone": alone, "with the other": beside, "ratio": ratios[what]}

    with started(folder, flags) as server, ThreadPoolExecutor(arguments.clients) as threads:
        server.wait_for("ready at")
        crowd, echo = Crowd(server, threads), {"echo": True, "logprobs": 1, "max_tokens": 0}
        silence = threads.submit(crowd.silence)
        gaps = {
            f"a gap, beside a prompt of {LONG_PROMPT}": partial(
                crowd.gaps, 1, LONG_PROMPT, max_tokens=1
            ),
            "a gap, beside 4 echoes of 10": partial(crowd.gaps, 4, 10, **echo),
            f"a gap, beside an echo of {LONG_PROMPT}": partial(crowd.gaps, 1, LONG_PROMPT, **echo),
        }
        waits: dict[str, Callable[[], tuple[float, float]]] = {
            f"first text of a prompt of {LONG_PROMPT}, beside a stream": crowd.prefill,
            "a chat's next turn, after a stranger": crowd.turns,
            "first text, behind n = 128": partial(crowd.behind_many, False),
            "first text, behind n = 128 streamed": partial(crowd.behind_many, True),
        }
        print_table(row(what, measure) for what, measure in (gaps | waits).items())

        chats = [crowd.chat(LONG_PROMPT - 40) for _ in range(arguments.requests or 4)]
        began = time.perf_counter()
        answers = list(threads.map(partial(streamed, server), chats))
        served = sum(answer.tokens for answer in answers) / (time.perf_counter() - began)
        ends = {"silent client closed, s": silence.result(), "SIGTERM, stalled, s": crowd.stop()}
    expected, speed = generated(folder, chats, flags)
    same = sum(answer.text == text for answer, text in zip(answers, expected, strict=True))
    speeds = {"long prompts: generate, tokens/s": speed, "served": served}
    print_table(
        [speeds | {"share": f"{served / speed:.0%}", "same": f"{same} of {len(chats)}"} | ends]
    )
    return int(max(map(ratios.__getitem__, gaps)) > WORST_GAP or served / speed < LEAST_SHARE)


CHECKS = {"throughput": throughput, "soak": soak, "fairness": fairness}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("check", choices=CHECKS)
    add(
        "--requests",
        type=int,
        help="(default: 128 for throughput, 10,000 for soak, 4 for fairness)",
    )
    add("--clients", type=int, default=32)
    add("--shots", type=int, default=0, help="solved examples in each prompt")
    add("--rounds", type=int, default=1, help="of throughput, or of the waits in fairness")
    add("--shape", default="100m", help="what to grow the demo to, from shapes.py")
    add("--model", help="in place of the check's own")
    arguments, flags = parser.parse_known_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        return CHECKS[arguments.check](arguments, ["--gen-length=64", *flags], Path(folder))


if __name__ == "__main__":
    shell.exit_process(shell.exit_status(main))
