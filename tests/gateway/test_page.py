"""The status page in real Chromium, with the stand-in engine."""

import json
import os
import re
import shutil
import signal

import pytest

from sparkgap.measure.verify.images import solid_png
from tests.bed.head import Head

pytestmark = pytest.mark.xdist_group("page")
MARKUP = "<img src=x onerror=alert(1)>"
CHAT = "**/v1/chat/completions"
RED = {"name": "red.png", "mimeType": "image/png", "buffer": solid_png("red")}


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def server(tmp_path_factory, warm):
    head = Head(tmp_path_factory.mktemp("page"), warm=warm)
    head.up(head.standin_recipe(), served_name=MARKUP)
    yield head
    head.close()


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=20_000)
    return expect


@pytest.fixture
def page(browser):
    """A phone's tab. No test may make it throw, break the page's policy, scroll sideways or ask for anything else."""
    with browser.new_context(viewport={"width": 360, "height": 740}, permissions=["clipboard-read"]) as context:
        page, fetched, errors = context.new_page(), set(), []
        page.on("request", lambda request: fetched.add(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        yield page
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        own = rf"data:.*|{re.escape(page.url)}((vendor/)?[\w.-]+\.(css|js|json)(\?name=\w+)?|v1/chat/completions)?"
        assert (errors, [url for url in fetched if not re.fullmatch(own, url)]) == ([], [])


@pytest.fixture
def chat(page, server, expect):
    page.goto(server.url)
    expect(page.locator("#state")).to_have_text("ready")
    return page


def steer(page, **script):
    """Has the stand-in engine follow `script` for the page's next request."""
    page.route(
        CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | {"standin": script}), times=1
    )


def reply_with(page, text, finish="stop"):
    """Stands in for the next reply, since the stand-in engine knows one word."""
    chunk = {"choices": [{"delta": {"content": text}, "finish_reason": finish}]}
    page.route(CHAT, lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\n"), times=1)


def say(page, text):
    page.wait_for_selector("#send:enabled")
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")


def test_a_chat_with_thinking_and_a_picture_survives_a_reload(chat, server, expect):
    expect(chat.locator("#model")).to_have_text(MARKUP)
    chat.check("#thinking")
    chat.set_input_files("#images", RED)
    expect(chat.locator("#attached img")).to_have_count(1)
    say(chat, MARKUP)
    expect(chat.locator(".said")).to_have_text("word word word")
    assert "data:image/png;base64," in server.get("/v1/seen")["requests"][-1]["raw"]

    chat.wait_for_selector("#send:enabled")
    chat.reload()
    expect(chat.locator(".user")).to_have_text(MARKUP)
    expect(chat.locator(".user img")).to_be_visible()
    expect(chat.locator(".assistant details")).to_contain_text("hmm")
    expect(chat.locator(".unfinished")).to_be_empty()
    with chat.expect_request(CHAT) as asked:
        say(chat, "more")
    assert [message["role"] for message in asked.value.post_data_json["messages"]] == ["user", "assistant", "user"]
    chat.click("#clear")
    chat.reload()
    expect(chat.locator("#state")).to_have_text("ready")
    expect(chat.locator("#messages")).to_be_empty()


def test_markdown_is_rendered_and_code_is_copied(chat, expect):
    code = f"if a < b:\n    print('{'long ' * 40}')"
    reply_with(chat, text := f"# Plan\n\n- **one**\n- `two`\n\n| a |\n| --: |\n| 1 |\n\n```python\n{code}\n```")
    say(chat, "go")
    for selector, shown in {"h1": "Plan", "li strong": "one", "li code": "two", "td[align=right]": "1"}.items():
        expect(chat.locator(f".said {selector}")).to_have_text(shown)
    chat.click(".code .copy")
    assert chat.evaluate("navigator.clipboard.readText()") == code
    chat.click("footer .copy")
    assert chat.evaluate("navigator.clipboard.readText()") == text


def test_a_reply_never_becomes_markup_and_fetches_nothing(chat, server, expect):
    url = f"{server.url}/leak"
    html = [MARKUP, "<script>alert(1)</script>", f"<style>@import '{url}';</style>", f"<link rel=prefetch href={url}>"]
    html += [f'<p style="background:url({url})">x</p>', f"<svg><image href={url}></svg>", "<b id=send>x</b>"]
    markdown = [f"![alt]({url})", f"[label]({url})", f"<{url}>", "[x](javascript:alert(1))", f"![r][r]\n\n[r]: {url}"]
    markdown += [f"![{MARKUP}](data:image/png;base64,AAAA)", f'[x]({url}?"><b> "<b>")', '```"><b>\nx\n```']
    reply_with(chat, "\n\n".join(html + markdown))
    say(chat, "go")
    for text in [*html, f"alt ({url})", f"label ({url})"]:
        expect(chat.locator(".said")).to_contain_text(text)
    made = chat.eval_on_selector_all(".said *", "all => all.flatMap(e => [e.localName, ...e.getAttributeNames()])")
    assert set(made) == {"div", "p", "small", "pre", "code", "button", "class", "type"}


def test_a_double_click_sends_and_every_unfinished_reply_is_marked(chat, expect):
    steer(chat, chunks=10**6, gap_s=0.05)
    chat.fill("#prompt", "go")
    chat.dblclick("#send", delay=50)
    expect(chat.locator(".said")).to_contain_text("word word word word")
    chat.click("#stop")
    for finish in ("length", None):
        reply_with(chat, "half", finish)
        say(chat, "go")
    steer(chat, chunks=10**6, gap_s=0.05)
    say(chat, "go")
    expect(chat.locator(".said").nth(3)).to_contain_text("word")
    chat.reload()
    expect(chat.locator(".unfinished")).to_contain_text(["You stopped it", "length limit", "broke off", "reloaded"])


def test_a_failed_turn_gives_back_its_text_and_picture_and_its_error_is_in_view(chat, expect):
    chat.set_input_files("#images", [RED, RED | {"name": "notes.png", "buffer": b"only text"}])
    expect(chat.locator("#chat-error")).to_contain_text("notes.png is not a picture")
    steer(chat, status=400)
    say(chat, "what is this?")
    expect(chat.locator("#chat-error")).to_have_text("the stand-in refuses")
    expect(chat.locator("#chat-error")).to_be_in_viewport()
    expect(chat.locator("#prompt")).to_have_value("what is this?")
    expect(chat.locator("#attached img")).to_have_count(1)
    expect(chat.locator("#messages")).to_be_empty()


def test_each_key_sees_its_own_use_and_the_page_follows_a_restart_and_down(head, page, expect):
    (rank,) = head.up(head.standin_recipe("--gap-s", 0.02), api_key="on")["ranks"]
    owner, alice = head.run("key").stdout.strip(), head.run("key", "add", "alice").stdout.strip()

    def unlock(key):
        page.fill("#key", key)
        page.click("text=Unlock")

    page.goto(head.url)
    unlock("wrong")
    expect(page.locator("#wrong-key")).to_be_visible()
    unlock(alice)
    expect(page.locator("#nodes")).to_contain_text("floor 2.5 GiB")
    say(page, "one two")
    expect(page.locator("#keys td")).to_have_text(["alice", "1", "2", "3"])
    expect(page.locator(".reading")).to_contain_text(["tok/s", "tok/s", "None reported", "GiB"])
    expect(page.locator("#drafts")).to_have_text("62%")
    page.click("text=Forget key")
    unlock(owner)
    expect(page.locator("#keys td:first-child")).to_have_text(["owner", "alice"])
    expect(page.locator("#messages")).to_be_empty()

    os.kill(rank["pid"], signal.SIGKILL)
    expect(page.locator("#events")).to_contain_text(re.compile(r"\w{3} \d+, \d\d:\d\d:\d\d[^:]*: .*killed by signal 9"))
    head.run("down")
    expect(page.locator("#offline")).to_be_visible()
    expect(page.locator("#figures dd")).to_have_text(["\N{EN DASH}"] * 4)
    say(page, "anyone?")
    expect(page.locator("#chat-error")).to_have_text("The server does not answer.")


def test_the_page_shows_and_asks_the_model_that_is_chosen(head, page, expect):
    def asked():
        with page.expect_request(CHAT) as request:
            say(page, "hello")
        page.wait_for_selector("#send:enabled")
        return request.value.post_data_json["model"]

    head.up(head.standin_recipe("--name", "first"))
    alice = head.run("key", "add", "alice").stdout.strip()  # Her plots lack the requests that `up` sends.
    page.add_init_script(f"sessionStorage.setItem('key', {json.dumps(alice)})")
    page.goto(head.url)
    expect(page.locator("#model")).to_have_text("first")
    expect(page.locator("#deployment")).to_be_hidden()
    head.run("up", head.standin_recipe("--name", "second", "--gap-s", 0.02, name="second"), "--name=extra")
    page.select_option("#deployment", "extra")
    assert asked() == "second"
    expect(decode := page.locator(".reading").first).to_contain_text("tok/s")
    page.select_option("#deployment", "default")
    expect(decode).to_have_text("No streamed reply yet")
    page.select_option("#deployment", "extra")
    page.reload()
    expect(page.locator("#model")).to_have_text("second")
    expect(page.locator("#deployment")).to_have_value("extra")

    head.run("down", "--name=extra")
    expect(page.locator("#model")).to_have_text("first")
    assert asked() == "first"

    with head.spawn("up", head.standin_recipe("--boot-s", 600, name="slow"), "--name=extra") as starting:
        try:
            page.select_option("#deployment", label="extra (starting)")
        finally:
            starting.kill()
    say(page, "too early")
    expect(page.locator("#chat-error")).to_have_text("This model has not started yet.")
    expect(page.locator("#prompt")).to_have_value("too early")
