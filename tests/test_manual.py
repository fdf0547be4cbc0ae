"""The manual's links lead somewhere, and the names that it shows can be imported."""

import pkgutil
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
MANUAL = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links_in(page):
    spans = (span for token in tokens_of(page) for span in token.children or [])
    return [urlsplit(span.attrs["href"]) for span in spans if span.type == "link_open"]


def anchors_in(page):
    """As GitHub makes them from the headings."""
    tokens = tokens_of(page)
    titles = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_relative_link_leads_somewhere():
    broken = []
    for page in [*MANUAL, ROOT / "CHANGELOG.md"]:
        for link in (link for link in links_in(page) if not link.scheme):
            target = page.parent / unquote(link.path) if link.path else page
            if not target.exists() or (link.fragment and unquote(link.fragment) not in anchors_in(target)):
                broken.append(f"{page.name}: {link.geturl()}")
    assert not broken


def shown_names():
    text = "\n".join(page.read_text(encoding="utf-8") for page in MANUAL)
    names = set(re.findall(r"(?:`|-m )(sandbox(?:\.\w+)+)", text))
    for module, imported in re.findall(r"from (sandbox[\w.]*) import (\w+(?:, \w+)*)", text):
        names.update(f"{module}.{name}" for name in imported.split(", "))
    return sorted(names)


@pytest.mark.parametrize("name", shown_names())
def test_a_name_that_the_manual_shows_can_be_imported(name):
    assert pkgutil.resolve_name(name)
