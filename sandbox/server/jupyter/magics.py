"""Splits a notebook's cell into Python and the few IPython lines that have a meaning here."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

_SCRIPT = re.compile(r"\s*+%%(?:bash|sh)[ \t\r]*\n")
_MAY_HOLD_ONE = re.compile(r"^[!%]", re.MULTILINE)
# Outside strings and brackets, no line of Python starts with ! or %, so Python is never taken for one.
_TOKEN = re.compile(
    r"""
      (?P<long>'''|\"\"\")(?:\\.|(?!(?P=long)).)*+(?:(?P=long)|\Z)
    | (?P<short>['"])(?:\\\r?.|(?!(?P=short))[^\n])*+(?P=short)?
    | \#[^\n]*+ | \\\r?\n[!%]?
    | (?P<open>[(\[{]) | (?P<close>[)\]}])
    | ^(?P<mark>[!%])
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_NEEDLESS = re.compile(r"%matplotlib(\s+\w+)?\s*")  # figures are always shown
# IPython puts variables in for {name} and $name. Without that, it would be another command.
_COMMAND = re.compile(r"(?:!(?!!)|%(?=pip |conda ))([^{$]+)")


class CellPart(NamedTuple):
    kind: Literal["python", "line", "script"]  # a `!` line may fail and the cell go on, as in IPython
    source: str


def split(cell: str) -> Iterator[CellPart]:
    if not _MAY_HOLD_ONE.search(cell):
        yield CellPart("python", cell)
        return
    if script := _SCRIPT.match(cell):
        yield CellPart("script", cell[script.end() :])
        return
    python = ""
    done = 0
    lines_before = 0
    for start, end in _marked_lines(cell):
        command = _COMMAND.fullmatch(cell, start, end)
        if command or _NEEDLESS.fullmatch(cell, start, end):
            python = python + cell[done:start]
            done = end
        if command:
            if python.strip():
                yield CellPart(
                    "python", "\n" * lines_before + python
                )  # so that a traceback's numbers are right
            lines_before += python.count("\n")
            python = ""
            yield CellPart("line", command[1].strip())
    if (python := python + cell[done:]).strip():
        yield CellPart("python", "\n" * lines_before + python)


def _marked_lines(cell: str) -> Iterator[tuple[int, int]]:
    depth = position = 0
    while token := _TOKEN.search(cell, position):
        position = token.end()
        if token["open"]:
            depth += 1
        elif token["close"]:
            depth -= 1
        elif token["mark"] and not depth:
            position = end if (end := cell.find("\n", position)) >= 0 else len(cell)
            yield token.start(), position
