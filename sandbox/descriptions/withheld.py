"""Tells a model of the files that were not shared, or it reports them as missing or deleted."""

import posixpath
import re

from ..box import Sandbox
from ..result import Result
from .names import listed

REASON = "withheld as a secret or special file: it exists on the user's machine, and cannot be read here"
_WORD = re.compile(r"[\w.-]+")


def note(box: Sandbox) -> str:
    if not box.withheld:
        return ""
    return (
        "Withheld as secrets or special files (they exist on the user's machine, and are not missing or "
        f"deleted): {listed(box.withheld)}"
    )


def covers(box: Sandbox, path: str) -> bool:
    """Whether `path` is a withheld file, or lies in a withheld folder."""
    inside = posixpath.normpath(posixpath.join(box.workspace, path)) + "/"
    return any(inside.startswith(f"{box.workspace}/{name.rstrip('/')}/") for name in box.withheld)


def _words_of(path: str) -> list[str]:
    return _WORD.findall(posixpath.basename(path.rstrip("/")))


class Reminder:
    """Tells a model of the withheld files, for a tool that has no prompt of its own."""

    def __init__(self) -> None:
        self._told = 0

    def after(self, box: Sandbox, source: str, result: Result) -> str:
        """A line to end the result with: the first time, and whenever a step names one of the files."""
        told = self._told
        self._told = len(box.withheld)
        words = set(_WORD.findall(f"{source}\n{result.observation}")) if box.withheld else set()
        if told < self._told or any(words.issuperset(_words_of(name)) for name in box.withheld):
            return f"\n[sandcell] {note(box)}"
        return ""
