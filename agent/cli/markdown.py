"""Draws a model's Markdown, and never at the cost of what it says.

An answer often holds copied data, where `2*3*4`, `<b>`, `__init__` or a line's end means just that.
"""

import itertools
import re
from collections import Counter

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console
from rich.markdown import Markdown
from rich.text import Text

from sandbox.text import printable

# Left out: whatever would hide an address, or turn one text into another.
_PARSER = MarkdownIt("zero").enable(
    ["heading", "list", "blockquote", "fence", "hr", "table", "newline", "backticks", "emphasis"]
)


def split_finished(text: str) -> tuple[str, str]:
    """Splits the text into the blocks that no later text can change, and the rest."""
    lines = text.split("\n")
    blocks = [token for token in _PARSER.parse("\n".join(lines[:-1])) if token.level == 0 and token.map]
    start = blocks[-1].map[0] if blocks and blocks[-1].map else 0
    return "\n".join(lines[:start]), "\n".join(lines[start:])


def print_markdown(screen: Console, source: str) -> None:
    source = printable(source).strip("\n")
    markdown = Markdown("", code_theme="ansi_dark")
    markdown.parsed = _PARSER.parse(source)
    for token in markdown.parsed:
        _keep_literal(token.children or [])
    drawn = Text("\n").join(
        Text.assemble(*((part.text, part.style or "") for part in line))
        for line in screen.render_lines(markdown, pad=False)
    )
    # rich renumbers lists, and crops or drops the cells of a table.
    languages = "".join(token.info for token in markdown.parsed if token.type == "fence")
    if not _letters(source) <= _letters(languages + drawn.plain):
        return screen.print(source)
    lines = list(itertools.dropwhile(lambda line: not line.plain.strip(), drawn.split()))
    for line in lines:
        line.rstrip()  # Padding would be copied along with the text.
    drawn = Text("\n").join(lines)
    drawn.rstrip()
    screen.print(drawn)


def _keep_literal(tokens: list[Token]) -> None:
    """Keeps each line break, and undoes all styles but `**bold**` and `*italic*` between words."""
    opened: list[int] = []
    for index, token in enumerate(tokens):
        if token.type == "softbreak":
            token.type = "hardbreak"
        elif token.nesting > 0:
            opened.append(index)
        elif token.nesting < 0:
            start = opened.pop()
            before = _first_text(tokens, range(start - 1, -1, -1))[-1:]
            after = _first_text(tokens, range(index + 1, len(tokens)))[:1]
            starts_a_word = re.match(r"[^./]", tokens[start + 1].content or " ")
            if "_" in token.markup or re.search(r"[A-Za-z0-9/]", before + after) or not starts_a_word:
                for mark in tokens[start], token:
                    mark.type = "text"
                    mark.tag = ""
                    mark.nesting = 0
                    mark.content = mark.markup


def _first_text(tokens: list[Token], places: range) -> str:
    for at in places:
        if tokens[at].content:
            return tokens[at].content
        if not tokens[at].markup:  # a line break
            return "\n"
    return ""


def _letters(text: str) -> Counter[str]:
    return Counter(filter(str.isalnum, text))
