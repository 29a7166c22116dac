"""The status page in real Chromium, with the stand-in engine."""

import json
import os
import shutil
import signal

import pytest

from sparkgap.measure.verify.images import solid_png

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page():
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        expect.set_options(timeout=20_000)
        yield browser.new_page(viewport={"width": 360, "height": 740})
        browser.close()


def test_the_page_unlocks_shows_the_cluster_chats_and_follows_a_restart(head, page):
    from playwright.sync_api import expect

    (rank,) = head.up(head.standin_recipe(), api_key="on", served_name=MARKUP)["ranks"]
    key, fetched, errors = head.run("key").stdout.strip(), [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", errors.append)
    page.goto(head.url)
    page.fill("#key", "wrong")
    page.click("text=Unlock")
    expect(page.locator("#wrong-key")).to_be_visible()
    page.fill("#key", key)
    page.click("text=Unlock")
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("#model")).to_have_text(MARKUP)
    expect(page.locator("#nodes")).to_contain_text("floor 2.5 GiB")
    expect(page.locator("#drafts")).to_have_text("62%")

    page.check("#thinking")
    page.set_input_files("#images", {"name": "red.png", "mimeType": "image/png", "buffer": solid_png("red")})
    page.fill("#prompt", MARKUP)
    page.press("#prompt", "Enter")
    expect(page.locator(".said")).to_have_text("word word word")
    expect(page.locator(".assistant details")).to_contain_text("hmm")
    expect(page.locator(".user")).to_have_text(MARKUP)
    sent = json.loads(json.loads(head.http("/v1/seen", headers={"x-api-key": key})[2])["requests"][-1]["raw"])
    assert sent["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    os.kill(rank["pid"], signal.SIGKILL)
    expect(page.locator("#events")).to_contain_text("killed by signal 9")
    assert errors == []
    assert all(url.startswith((head.url, "data:")) and key not in url for url in fetched)
