"""Drives the playground and the API's documentation page in headless Chromium."""

import os
import re
import shutil

import pytest

from chat_families import FAMILIES
from scripted_shard import scripted_model
from serving import wait_for

pytestmark = pytest.mark.clients

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>&amp;</b>"


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["--headless", "--no-proxy-server", "--disable-background-networking", "--disable-dev-shm-usage"]
    # No name resolves, so the pages have only what the router serves. Chromium's sandbox refuses root.
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", *["--no-sandbox"] * (os.geteuid() == 0)]
    for flag in flags:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted_model(FAMILIES["qwen"].save(tmp_path_factory.mktemp("model")), env={"API_KEY": "secret"}) as model:
        yield model


class Page:
    """A web page that is open in the browser."""

    def __init__(self, browser, url):
        browser.get_log("browser")
        browser.get(url)
        self.browser = browser

    def find(self, selector):
        """Waits until an element matches the CSS selector, and returns the last match."""
        wait_for(lambda: self.browser.find_elements("css selector", selector), selector)
        return self.browser.find_elements("css selector", selector)[-1]

    def ask(self, text):
        self.find("#input").send_keys(f"{text}\n")
        self.wait_until_idle()

    def wait_until_idle(self):
        wait_for(self.find("#send").is_displayed, "the answer to end")


@pytest.fixture
def page(browser, model):
    page = Page(browser, f"{model.router.url}/playground")
    page.find("#settings summary").click()
    page.find("#key").send_keys("secret")
    return page


def test_a_chat_shows_reasoning_text_and_speed(page, model):
    model.says(f"<think>{MARKUP}?</think>{MARKUP}</s>")
    page.ask(MARKUP)
    assert [page.find(name).text for name in (".user", ".reasoning", ".content")] == [MARKUP, f"{MARKUP}?", MARKUP]
    assert not page.browser.find_elements("css selector", "main img, main b")
    figures = rf"First token in \d+ ms · {len(model.shard.script)} tokens · [\d.]+ tokens/s"
    assert re.fullmatch(figures, page.find(".figures").text)
    assert page.find("#model").text == "scripted"

    page.ask("More")
    assert model.prompt == f"user: {MARKUP}</s>assistant: {MARKUP}</s>user: More</s>assistant: "
    page.find("#clear").click()
    page.ask("Anew")
    assert model.prompt == "user: Anew</s>assistant: "
    assert not page.browser.get_log("browser")


def test_an_answer_can_be_stopped(page, model):
    model.says("on and ")
    page.find("#input").send_keys("Go on\n")
    wait_for(lambda: "on and on" in page.find(".content").text, "the answer to start")
    page.find("#stop").click()
    page.wait_until_idle()
    wait_for(lambda: not model.shard.live, "the work to be cancelled")
    assert page.find(".figures").text.endswith("Stopped")


def test_an_error_is_shown_and_the_message_is_kept(page):
    page.find("#key").clear()
    page.ask("Hello")
    assert (page.find(".error").text, page.find("#input").get_property("value")) == (
        "The API key is missing or wrong",
        "Hello",
    )


def test_the_api_can_be_browsed_and_tried(browser, model):
    page = Page(browser, f"{model.router.url}/docs")
    page.find("[data-path='/v1/chat/completions']").click()
    page.find(".opblock-section-request-body")
    page.find("[data-path='/info']").click()
    page.find("[id='operations-Status-get_info'] .try-out__btn").click()
    page.find(".execute").click()
    assert "text-generation-router" in page.find(".live-responses-table .highlight-code").text
    assert not browser.find_elements("css selector", ".errors-wrapper")
    assert not browser.get_log("browser")
