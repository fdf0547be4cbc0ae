"""A file's own lines, as the briefing quotes them."""

import re

_LINE_CHARS = 200
_MAX_TITLE_LINES = 4


def quote(line: str) -> str:
    return f"> {line[:_LINE_CHARS]}"


def preview(text: str, titles: int, count: int, more: bool = False) -> list[str]:
    """Returns the first `titles` lines, or some of them, and `count` after those."""
    lines = re.split(r"\r\n|\r|\n", text[:200_000].rstrip("\r\n"), maxsplit=titles + count)
    shown = lines[: titles + count]
    if titles > _MAX_TITLE_LINES:
        shown[_MAX_TITLE_LINES - 1 : titles] = ["..."]
    if more or len(lines) > titles + count:
        shown.append("...")
    return list(map(quote, shown))
