"""The chat page, in a browser."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest
from served import CHAT, KEY, MARKED_UP, MARKUP, PATIENCE, QUESTION, SETTINGS, serving, until

from jax_slowfast.demo.problems import MOST_SHOTS, final_number, unseen_chats

pytestmark = pytest.mark.external

PHONE = {"viewport": {"width": 360, "height": 560}, "has_touch": True}
CODE = f'if a < b:\n    print("```")  # {MARKUP}\n\n    return'


@contextmanager
def opened(url, key=None, **options):
    from playwright.sync_api import sync_playwright

    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[only_loopback, "--no-proxy-server"]
        )
        page, trouble, requests = browser.new_page(**options), [], []
        page.set_default_timeout(1000 * PATIENCE)
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda request: requests.append(request))
        page.sent = lambda: [r.post_data_json for r in requests if r.url.endswith(CHAT)]
        page.goto(url)
        if key:
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        yield page
    assert trouble == []
    assert {each.url.removeprefix(url) for each in requests} <= {"/", "/v1/models", CHAT}


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.locator("#send:enabled").wait_for()
    page.keyboard.press("Enter")


def answer(page):
    page.locator("#stop").wait_for(state="hidden")
    return page.locator(".assistant").last.text_content()


def last(page, selector):
    return page.locator(selector).last.text_content()


def reply_with(page, text, finish_reason="stop", tokens=9, **more):
    choice = {"delta": {"content": text, **more}, "finish_reason": finish_reason, "steps": 1}
    events = [{"choices": [choice]}, {"choices": [], "usage": {"completion_tokens": tokens}}]
    body = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, events), "[DONE]"])
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=body))


def contrast(page, selector):
    """As WCAG defines it, against the page's background."""

    def luminance(where, part):
        colour = page.eval_on_selector(where, f"each => getComputedStyle(each).{part}")
        red, green, blue = (
            ((int(n) / 255 + 0.055) / 1.055) ** 2.4 for n in colour[4:-1].split(",")
        )
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

    both = luminance(selector, "color"), luminance("body", "backgroundColor")
    return max(both) / min(both)


def test_a_conversation(server):
    with opened(server.url, "wrong") as page:
        page.get_by_text("That key is wrong").wait_for()
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")

        with server.held():
            page.get_by_label("Message").fill(QUESTION)
            page.get_by_role("button", name="Send").dblclick()
            server.step()
            page.locator(".assistant .new").first.wait_for()
            for scheme in ("dark", "light"):
                page.emulate_media(color_scheme=scheme)
                assert contrast(page, ".mask") >= 4.5
        assert answer(page).endswith("#### 11") and len(page.sent()) == 1
        assert re.search(r"[\d.]+ tokens a second · \d+ steps · mine", last(page, ".figures"))

        send(page, QUESTION)
        assert answer(page).endswith("#### 11") and "no longer fits" in last(page, ".notice")
        assert page.locator(".user.forgotten").count() == 1

        for stop in (page.locator("#stop").click, lambda: page.keyboard.press("Escape")):
            left = server.metric("requests_total", status="499")
            with server.held():
                send(page, QUESTION)
                until(lambda: server.metric("sequences"))
                stop()
                until(lambda: server.metric("requests_total", status="499") > left)  # noqa: B023
            assert answer(page) == "" and last(page, ".notice").startswith("Stopped.")
            assert page.get_by_label("Message").input_value() == QUESTION
            assert "forgotten" in page.locator(".user").last.get_attribute("class")

        page.get_by_role("button", name="New chat").click()
        page.get_by_label("Preset").select_option("markup")
        send(page, QUESTION)
        assert re.fullmatch(MARKED_UP, answer(page))
        assert (page.title(), page.locator("img, b").count()) == ("SlowFast chat", 0)


def test_errors_are_in_a_users_words_and_in_view_on_a_phone(server):
    def error():
        answer(page)
        box, room = page.locator(".error").last.bounding_box(), page.locator("main").bounding_box()
        assert room["y"] <= box["y"] <= room["y"] + room["height"] - box["height"]
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        return last(page, ".error")

    with opened(server.url, KEY, **PHONE) as page:
        page.locator("#send:enabled").wait_for()
        assert page.eval_on_selector("main", "each => each.scrollTop") == 0
        send(page, long := MARKUP * 20)
        assert "too long. The model reads up to 64 tokens, or about 45 words" in error()
        assert last(page, ".user") == page.get_by_label("Message").input_value() == long
        assert (page.title(), page.locator("img").count()) == ("SlowFast chat", 0)
        page.route(f"**{CHAT}", lambda route: route.fulfill(status=429))
        send(page, "Hello")
        assert error().startswith("The server is busy.")


def test_code_is_shown_as_code_and_all_else_as_text(server):
    with opened(server.url, KEY, permissions=["clipboard-read", "clipboard-write"]) as page:
        text = f"Use `a<b>` **so**:\n````python\n{CODE}\n````\n{MARKUP}\n  ```\n  never closed"
        reply_with(page, text, reasoning_content="<b>Hm.</b>")
        send(page, "Code?")
        assert answer(page).startswith("Thinking<b>Hm.</b>Use a<b> **so**:python")
        assert page.locator("code").all_text_contents() == ["a<b>", CODE, "never closed"]
        assert MARKUP + "Copy" in answer(page) and page.locator("img, b").count() == 0
        page.get_by_role("button", name="Copy").first.click()
        page.get_by_role("button", name="Copied").wait_for()
        assert page.evaluate("navigator.clipboard.readText()") == CODE

        page.evaluate("() => { navigator.clipboard.writeText = undefined; }")  # As on plain HTTP.
        page.locator("figure button").last.click()
        assert page.evaluate("navigator.clipboard.readText()") == "never closed"

        reply_with(page, "More", "length", tokens=3)  # The context is full.
        for _ in range(2):
            send(page, "More?")
            assert answer(page) == "More" and "room for only 3 tokens" in last(page, ".notice")
        assert [len(body["messages"]) for body in page.sent()] == [1, 3, 3]
        assert page.sent()[1]["messages"][1]["content"] == text


def test_an_answer_that_breaks_off_goes_on_only_from_what_was_settled(server):
    def break_off(settled):
        choice = {"canvas": ["A thought. ", settled, None], "settled": settled}
        body = f"data: {json.dumps({'choices': [choice]})}\n\n"
        page.route(f"**{CHAT}", lambda route: route.fulfill(body=body))
        send(page, "Why?")
        assert answer(page).startswith("A thought.")
        return [message["content"] for message in page.sent()[-1]["messages"]]

    with opened(server.url, KEY) as page:
        assert break_off("") == break_off("So") == ["Why?"]
        assert break_off("") == ["Why?", "So", "Why?"]


def check_that_the_demo_says_what_it_is(page):
    page.get_by_role("button", name="New chat").click()
    assert page.get_by_text("The demo is a toy").is_visible()
    page.locator(".question").first.click()
    assert final_number(answer(page)) == unseen_chats(1, shots=0)[0][1].answer
    page.get_by_role("button", name="New chat").click()
    send(page, "Hi")
    assert answer(page) == "" and re.match("The model wrote nothing.*a toy", last(page, ".notice"))
    for _, problem in unseen_chats(8, shots=0, seed=1):
        send(page, problem.question)
        assert final_number(answer(page)) == problem.answer
    assert len(page.sent()[-1]["messages"]) == 2 * MOST_SHOTS + 1


def test_the_page_outlives_its_server(tmp_path):
    def flags(name, prompts):
        (folder := tmp_path / name).mkdir()
        (config := folder / f"{name}.json").write_text(json.dumps(SETTINGS))
        sizes = ["--batch-size=2", f"--max-prompt-tokens={prompts}"]
        return folder, *sizes, f"--config={config}", f"--served-model-name={name}"

    with serving(*flags("old", 64)) as old, opened(old.url) as page:
        with old.held():
            send(page, QUESTION)
            old.step()
            page.locator(".assistant .new").first.wait_for()
            shown = last(page, ".assistant").rstrip("░").strip()
            old.process.kill()
            old.process.wait()
        assert answer(page) == shown != ""
        assert last(page, ".error").startswith("The connection to the server was lost.")
        assert "Trying again" in last(page, "#status") and page.locator("#send").is_disabled()

        with serving(*flags("new", 512), f"--port={old.url.rpartition(':')[2]}"):
            page.get_by_text("The model is now new.").wait_for()
            assert [last(page, each) for each in ("h1", "#preset", "#status")] == ["new", "new", ""]
            assert last(page, ".assistant") == shown
            check_that_the_demo_says_what_it_is(page)
