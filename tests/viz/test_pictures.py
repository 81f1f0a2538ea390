"""The live canvas, the page, and the figures for the three principles."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import generator

from jax_slowfast import Frame, generate
from jax_slowfast.cli.generate import SAMPLE_QUESTION
from jax_slowfast.viz.principles import principles
from jax_slowfast.viz.terminal import LiveCanvas

DEMO = ["--config", "paper", "--gen-length", "64", "--mesh", "data=1"]
MARKUP = "</script><img src=x onerror=\"document.title='run'\"><!-- $run \x1b[2J 你好 🙂"


WHITE_PIXELS = """() => {
    const { buffer } = map.getContext("2d").getImageData(0, 0, map.width, map.height).data;
    return new Uint32Array(buffer).filter((pixel) => pixel === 0xffffffff).length;
}"""


def frame(step, token_ids, predictions, fast=False):
    committed = [place for place in predictions if token_ids[place] is not None]
    unused = {"span": (0, 0), "horizon": None, "view": 0, "rows_computed": 0, "seconds": 0}
    parts = {"token_ids": token_ids, "committed": committed, "predictions": predictions}
    return Frame(step=step, text="", fast=fast, **parts, **unused)


def test_the_principles_worked_by_hand():
    frames = [
        frame(0, [1, None, None, 9], {0: (1, 0.9), 1: (2, 0.6), 2: (7, 0.1), 3: (9, 1)}),
        frame(1, [1, 2, None, 9], {1: (2, 0.9), 2: (3, 0.7)}),
        frame(2, [1, 2, 3, 9], {2: (3, 0.9)}),
    ]
    found = {each.name: [rate[1:] for rate in each.rates] for each in principles(frames, 3)}
    assert found == {
        "Certainty": [(2, 2), (0, 1)],
        "Convergence": [(1, 1), (1, 2)],
        "Position": [(3, 4), (0, 2)],
    }
    frames[2].predictions[0] = 1, 0.9  # A sampler that revises also looks at what is written.
    assert [rate[1:] for rate in principles(frames, 3)[2].rates] == found["Position"]


def test_pieces_join_up_to_the_text():
    tokenizer = generator("demo").checkpoint.tokenizer
    pieces = tokenizer.pieces([None, *tokenizer.encode(MARKUP), *tokenizer.end_ids])
    assert (pieces[0], "".join(pieces[1:])) == (None, MARKUP)


def test_an_answer_stays_text_in_a_terminal(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    pieces = ["[red]a[/red]", "\x1b]0;title\x07", ":smile:"]
    live = LiveCanvas(SimpleNamespace(pieces=lambda ids: pieces, end_ids=()))
    live.show(frame(0, [1, 2, 3], dict.fromkeys(range(3))))
    live.print_answer("".join(pieces))
    for text in capsys.readouterr():
        assert "[red]a[/red]\\x1b]0;title\\x07:smile:" in re.sub(r"\x1b\[\d*m", "", text)
        assert "\x07" not in text


@pytest.mark.slow
def test_a_terminal_shows_the_canvas_filling_in():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "jax_slowfast.generate", *DEMO]
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    environment |= {"TERM": "xterm", "COLUMNS": "200"}
    shown = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with pytest.raises(OSError, match="Input/output error"):  # A terminal's end of file.
            while part := os.read(ours, 4096):
                shown += part
    os.close(ours)
    plain = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", shown.decode())
    assert process.returncode == 0
    assert re.search(r"step 1: 1 tokens\s+░.*░{20}", plain)
    assert re.search(r"#### 9\s+step \d+: \d+ slow and \d+ fast tokens\s+$", plain)
    assert b"\x1b[36m" in shown and b"\x1b[1;4;33m" in shown


def traced(tmp_path, *flags):
    page, rows = tmp_path / "run.html", tmp_path / "rows.jsonl"
    assert generate.main([*DEMO, *flags, "--trace", str(page), "--output", str(rows)]) == 0
    return page, [json.loads(line) for line in rows.read_text().splitlines()]


@pytest.mark.slow
def test_a_trace_changes_no_row_and_replaces_only_a_trace(tmp_path, capsys):
    source = tmp_path / "in.txt"
    source.write_text(f"{SAMPLE_QUESTION}\n{MARKUP}\n", "utf-8")
    page, rows = traced(tmp_path, "--input", str(source))
    assert generate.main([*DEMO, "--input", str(source)]) == 0
    plain = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["id"], row["text"], row["unmask_step"]) for row in rows] == [
        (row["id"], row["text"], row["unmask_step"]) for row in plain
    ]
    run = json.loads(re.search(r'application/json">(.*?)</script>', page.read_text("utf-8"))[1])
    assert "".join(run["pieces"][: run["length"]]) == rows[0]["text"]
    assert sum(step["computed"] for step in run["steps"]) == rows[0]["rows_computed"]

    assert generate.main([*DEMO, "--trace", str(page)]) == 0
    assert "\x1b" not in capsys.readouterr().out
    assert generate.main([*DEMO, "--trace", str(source)]) == 2
    assert "holds no trace" in capsys.readouterr().err
    assert generate.main([*DEMO, "--trace", str(source), "--overwrite"]) == 0
    assert source.read_bytes() == page.read_bytes()


def test_the_trace_shows_the_first_row_that_starts(tmp_path, capsys):
    source, page = tmp_path / "in.txt", tmp_path / "run.html"
    source.write_text(f"{'x ' * 5000}\n{SAMPLE_QUESTION}\nHello\n")
    assert generate.main([*DEMO, "--input", str(source), "--trace", str(page)]) == 1
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["id"], "error" in row) for row in rows] == [(0, True), (1, False), (2, False)]
    assert SAMPLE_QUESTION in page.read_text("utf-8")


@contextmanager
def opened(path, **options):
    """The page, which must log nothing and load nothing."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page, trouble, requests = browser.new_page(**options), [], []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        yield page
    assert (trouble, requests) == ([], [path.as_uri()])


@pytest.mark.external
def test_the_page_in_a_browser(tmp_path):
    prompt = f"{MARKUP} {SAMPLE_QUESTION}"
    path, (row,) = traced(tmp_path, "--prompt", prompt)
    with opened(path) as page:

        def picture():
            return page.evaluate("document.getElementById('map').toDataURL()")

        assert prompt in page.text_content("#prompt")
        assert page.text_content("#answer").removesuffix("∎") == row["text"]
        assert (page.title(), page.locator("img").count()) == ("SlowFast trace", 0)
        assert page.locator("#principles .rate").count() == 6
        assert 0 < page.locator("#answer .fast").count() < row["tokens"]
        finished = picture()
        page.fill("#slider", "2")
        assert page.locator("#answer .mask").count() == sum(n >= 2 for n in row["unmask_step"])
        assert picture() != finished
        page.click("#play")
        page.locator("#moment", has_text=f"step {row['steps']}").wait_for()
        assert picture() == finished


@pytest.mark.external
def test_the_page_shows_a_token_that_was_taken_back(tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text(json.dumps({"prompt": SAMPLE_QUESTION, "template": [" Mia begins", 30]}))
    flags = ["--sampler", "remdm", "--remask-rate", "0.1", "--input", str(source)]
    path, (row,) = traced(tmp_path, *flags)
    run = json.loads(re.search(r'application/json">(.*?)</script>', path.read_text("utf-8"))[1])
    first = next(each for each in run["revised"] if each["place"] < run["length"])
    with opened(path) as page:
        assert "".join(page.locator("#answer span").all_text_contents()).rstrip("∎") == row["text"]
        assert page.locator("#revised-key").is_visible() and not page.locator("#answer del").count()
        page.fill("#slider", str(first["step"]))
        assert page.locator("#answer del").count() == 0
        page.fill("#slider", str(first["step"] + 1))
        assert page.locator("#answer del").first.text_content() == first["piece"]
        assert "".join(page.locator("#answer .given").all_text_contents()) == " Mia begins"


def test_the_manuals_first_trace_reaches_a_fast_phase(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "how-it-works.md").read_text("utf-8")
    flags = re.search(r"slowfast generate (.*--trace run.html)", manual)[1].split()
    monkeypatch.chdir(tmp_path)
    assert generate.main([*flags, "--mesh", "data=1"]) == 0
    assert '"fast":true' in Path("run.html").read_text("utf-8")


@pytest.mark.external
def test_the_page_on_a_phone(tmp_path):
    path, (row,) = traced(tmp_path)
    with opened(path, viewport={"width": 360, "height": 640}, has_touch=True) as page:
        counts = []
        for step in range(1, row["steps"] + 1):
            page.fill("#slider", str(step))
            counts.append(re.search(r"(\d+) tokens? of the answer", page.text_content("#moment")))
        assert sum(int(found[1]) for found in counts) == row["tokens"]
        assert any("past its end" in found.string for found in counts)

        def confidence_of(place):
            step, percent = row["unmask_step"][place] + 1, round(100 * row["confidence"][place])
            return f"written in step {step}, confidence {percent}%"

        page.locator("#answer span").nth(3).tap()
        assert page.text_content("#detail").endswith(confidence_of(3))
        page.press("#text", "ArrowRight")
        assert page.text_content("#detail").endswith(confidence_of(4))
        page.tap("#map", position={"x": 45, "y": 37})
        assert page.input_value("#slider") == "1"
        assert re.fullmatch(r"position 0: .*confidence \d+%", page.text_content("#detail"))
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.fill("#slider", str(row["steps"]))
        assert page.evaluate(WHITE_PIXELS) >= row["tokens"]  # The dots of what was committed.
        page.fill("#slider", "1")

        page.clock.install(time=0)
        page.clock.pause_at(10**6)
        for button, step in [("Play", 3), ("Pause", 3), ("Play", 5)]:
            page.get_by_role("button", name=button, exact=True).tap()
            page.clock.run_for(int(2.2 * min(500, 8000 / row["steps"])))
            assert page.input_value("#slider") == str(step)
        page.clock.run_for(10_000)
        assert page.text_content("#play") == "Replay"
