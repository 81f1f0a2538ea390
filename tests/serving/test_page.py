"""The chat page, in a browser."""

import re
import shutil

import pytest
from served import KEY, MARKED_UP, MARKUP, QUESTION, until


@pytest.fixture
def page(server):
    from playwright.sync_api import sync_playwright

    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[only_loopback, "--no-proxy-server"]
        )
        page, trouble, requests = browser.new_page(), [], []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(server.url)
        yield page
    assert trouble == []
    paths = {url.removeprefix(server.url) for url in requests}
    assert paths == {"/", "/v1/models", "/v1/chat/completions"}


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def answer(page):
    page.get_by_role("button", name="Send").wait_for()
    return page.locator(".assistant").last.text_content()


@pytest.mark.external
def test_a_conversation(server, page):
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    page.get_by_text("That key is wrong").wait_for()
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")

    with server.held():
        send(page, QUESTION)
        server.step()
        page.locator(".assistant .new").first.wait_for()
        assert page.locator(".assistant .mask").count() > 0
    assert answer(page).endswith("#### 11")
    assert re.search(r"[\d.]+ tokens a second · \d+ steps · mine", page.text_content(".figures"))

    send(page, QUESTION)
    assert answer(page).endswith("#### 11")
    assert page.text_content(".notice") == "The oldest turn no longer fits in the prompt."

    left = server.metric("requests_total", status="499")
    with server.held():
        send(page, QUESTION)
        until(lambda: server.metric("sequences"))
        page.get_by_role("button", name="Stop").click()
        until(lambda: server.metric("requests_total", status="499") == left + 1)
    assert answer(page) == "" and page.locator(".notice").last.text_content() == "Stopped."

    page.get_by_role("button", name="New chat").click()
    page.get_by_label("Preset").select_option("markup")
    send(page, MARKUP * 3)
    assert answer(page) == "" and "the prompt is too long" in page.text_content(".error")
    assert page.text_content(".user") == page.get_by_label("Message").input_value() == MARKUP * 3
    send(page, QUESTION)
    assert re.fullmatch(MARKED_UP, answer(page))
    assert (page.title(), page.locator("img, b").count()) == ("SlowFast chat", 0)
