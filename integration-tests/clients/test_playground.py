"""Drives the playground and the API's documentation page in headless Chromium."""

import itertools
import os
import random
import re
import shutil

import pytest

from chat_families import FAMILIES
from scripted_shard import scripted_model
from serving import wait_for

pytestmark = pytest.mark.clients

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>&amp;</b>"

DOCUMENT = """\
# The *deep* sea ##

Text with **bold**, *slanted*, ***both***, __more__, ~~struck~~, `a * b`, `` a`b ``, snake_case_name and 2 * 3 * 4.
A second line has \\*escapes\\*, *a**b**c*, **a `b` [c](https://example.com/a_(b) "Title")** and <https://example.com/>.

## Lists
3. Third
4. Fourth, which
goes on
   - Nested
     * Deeper

   ```sh
   make run
   ```

- One

- Two
  > Quoted

---
> A quote
> > inside a quote
>
> 1. with a list

| Zone | Depth | `a\\|b` |
| --- | ---: | :-: |
| **Abyssal** | 4,000 | <b> |

````python
def dive(depth):
\treturn "**not bold**"  # <script>

```
````
###### The end
"""
# Returns an element's tags, links, alignments and text. A list item's paragraphs are a matter of style, so they are
# left out, and so is the whitespace around blocks.
OUTLINE = """
const outline = (node) => {
  if (node.nodeType === Node.TEXT_NODE) return node.data.trim() ? [node.data.trim()] : [];
  const children = [...node.childNodes].flatMap(outline);
  if (node.matches("li > p")) return children;
  const alignment = node.matches("th, td") ? node.style.textAlign || node.className || "left" : null;
  return [[node.localName, node.href ?? node.start ?? alignment, ...children]];
};
const [source] = arguments;
const root = typeof source === "string" ? new DOMParser().parseFromString(source, "text/html").body : source;
return [...root.childNodes].flatMap(outline);
"""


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

    def show(self, model, answer):
        """Has the model give the answer, and returns the element that shows it."""
        model.says(f"{answer}</s>")
        self.ask("Go")
        return self.find(".content")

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
    page.find(".thoughts summary").click()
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


def assert_shown_as_by_markdown_it(page, content, text):
    from markdown_it import MarkdownIt

    expected = MarkdownIt("js-default").render(text)
    assert page.browser.execute_script(OUTLINE, content) == page.browser.execute_script(OUTLINE, expected)


def test_markdown_is_shown_and_goes_back_to_the_model_as_written(page, model):
    assert_shown_as_by_markdown_it(page, page.show(model, DOCUMENT), DOCUMENT)
    page.show(model, "More")
    assert DOCUMENT.strip() in model.prompt
    assert not page.browser.get_log("browser")


@pytest.mark.parametrize(
    ("text", "tags", "shown"),
    [
        (r"\(a_1 * b_2*c\) and \[x \, y\]", [], r"\(a_1 * b_2*c\) and \[x \, y\]"),
        (r"$\{a\,b\} *c*$", [], r"$\{a\,b\} *c*$"),
        ("$5 or **half** of $6, *not* $7", ["strong", "em"], "$5 or half of $6, not $7"),
        ("2*3*4, (a+b)*c*(d) and **2**8 + 3**4**", ["strong"], "2*3*4, (a+b)*c*(d) and 2**8 + 3**4"),
        ("So\n\\[\nx = a\n- b\n\\]\n- c", ["ul", "li"], "So\n\\[\nx = a\n- b\n\\]\nc"),
        ("**注意：**很深", ["strong"], "注意：很深"),
        ("1. a\n  - b", ["ol", "li", "ul", "li"], "a\nb"),
        ("See https://example.com/a_b_c.", ["a"], "See https://example.com/a_b_c."),
    ],
)
def test_the_habits_of_models_are_read_as_they_are_meant(page, model, text, tags, shown):
    content = page.show(model, text)
    assert [child.tag_name for child in content.find_elements("css selector", ":not(p)")] == tags
    assert content.text == shown


def test_only_safe_links_are_made_and_no_image_is_loaded(page, model):
    unsafe = [
        "javascript:alert(1)",
        "JaVaScRiPt:alert(1)",
        "\x01javascript:x",
        "data:text/html,x",
        "file:///x",
        "/info",
    ]
    refused = " ".join(f"[a]({address}) <{address}>" for address in unsafe)
    content = page.show(model, f'{refused}\n\n![chart](https://example.com/"onload="x)\n```"><img/src=x>\n{MARKUP}')
    assert [child.tag_name for child in content.find_elements("css selector", "*")] == ["p", "p", "a", "pre", "code"]
    assert content.find_element("css selector", "p").get_property("textContent") == refused
    link = page.find(".content a")
    assert (link.text, link.get_dom_attribute("href")) == ("chart", "https://example.com/%22onload=%22x")
    assert link.get_dom_attribute("rel") == "noopener noreferrer"
    assert not page.browser.get_log("browser")


class Stream:
    """Stands in for the page's next response, so that a test decides what has arrived by each frame."""

    def __init__(self, page):
        self._browser = page.browser
        self._browser.execute_script(
            "window.fetch = async () => new Response(new ReadableStream({ start: (body) => (window.body = body) }))"
        )
        page.find("#input").send_keys("Go\n")

    def send(self, **delta):
        """Delivers a chunk, and waits until the page has drawn it."""
        script = """
        const [delta, done] = arguments;
        const chunk = { choices: [{ delta, logprobs: { content: [{}] } }] };
        window.body.enqueue(new TextEncoder().encode(`data: ${JSON.stringify(chunk)}\\n\\n`));
        setTimeout(() => requestAnimationFrame(() => requestAnimationFrame(done)));
        """
        self._browser.execute_async_script(script, delta)


def test_markdown_is_shown_while_it_streams(page):
    stream, rng = Stream(page), random.Random(0)
    in_code = DOCUMENT.index("(depth)")
    cuts = sorted({0, in_code, len(DOCUMENT), *rng.sample(range(len(DOCUMENT)), 40)})
    for start, end in itertools.pairwise(cuts):
        stream.send(content=DOCUMENT[start:end])
        if end == in_code:
            code = page.find("pre[data-language=python] code")
            assert code.text == "def dive"
            select = "const text = arguments[0].firstChild; getSelection().setBaseAndExtent(text, 0, text, 3)"
            page.browser.execute_script(select, code)
    assert_shown_as_by_markdown_it(page, page.find(".content"), DOCUMENT)
    assert page.browser.execute_script("return getSelection().toString()") == "def"


def test_reasoning_folds_when_the_answer_starts_and_stays_as_the_reader_leaves_it(page):
    stream = Stream(page)
    stream.send(reasoning_content="**Hm.**")
    thought = page.find(".reasoning strong")
    assert thought.is_displayed()
    stream.send(content="Yes")
    assert not thought.is_displayed()
    page.find(".thoughts summary").click()
    stream.send(content=", very.")
    assert thought.is_displayed()


# With a parser that is quadratic or recurses freely, each of these would hang the page or overflow its stack.
HOSTILE = {
    "quotes": ">" * 200_000,
    "lists": "- " * 100_000 + "a",
    "emphasis": "*a " * 50_000 + "b* " * 50_000,
    "stars": "*" * 100_000 + "a" + "*" * 100_000,
    "unmatched": "_a " * 50_000 + "b* " * 50_000,
    "links": "[" * 100_000 + "[a](" * 50_000,
    "math": "\\(" * 100_000,
    "dollars": "$a " * 70_000,
    "spaces": "# a" + " " * 200_000 + "b",
    "table": "|a|a\n|-|-\n" + "|b" * 5_000 + "\nb" * 5_000,
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_markdown_makes_a_small_and_shallow_page(page, name):
    Stream(page).send(content=f"{HOSTILE[name]}\n\nThe end")
    assert page.find(".content > :last-child").text == "The end"
    count = "return document.querySelectorAll(arguments[0]).length"
    assert page.browser.execute_script(count, ".content *") < len(HOSTILE[name])
    assert not page.browser.execute_script(count, ".content" + " > *" * 40)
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
