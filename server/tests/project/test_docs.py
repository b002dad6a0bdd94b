"""Every relative link in the Markdown pages leads to a file, and to a heading if it has an anchor."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from markdown_it.token import Token

ROOT = Path(__file__).parents[3]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def parse(page: Path) -> list[Token]:
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links(page: Path) -> Iterator[str]:
    """Yields the target of each link and image."""
    for block in parse(page):
        for token in block.children or []:
            if target := token.attrs.get("href") or token.attrs.get("src"):
                yield str(target)


def anchors(page: Path) -> set[str]:
    """Returns the anchor that GitHub gives each heading: lower case, with no punctuation, and hyphens for spaces."""
    found = set()
    for opening, content in pairwise(parse(page)):
        if opening.type == "heading_open":
            text = "".join(token.content for token in content.children or [])
            found.add(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
    return found


def resolves(page: Path, link: str) -> bool:
    url = urlsplit(link)
    target = page.parent / unquote(url.path) if url.path else page
    if not target.exists():
        return False
    return not url.fragment or unquote(url.fragment) in anchors(target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page: Path) -> None:
    relative_links = [link for link in links(page) if not urlsplit(link).scheme]
    assert [link for link in relative_links if not resolves(page, link)] == []


def test_the_readme_lists_every_page() -> None:
    readme = ROOT / "README.md"
    linked = {ROOT / urlsplit(link).path for link in links(readme)}
    assert set(PAGES) - linked == {readme}
