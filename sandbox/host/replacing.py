"""Finds what a copy into the workspace would replace, and refuses to lose any of it."""

import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..errors import BadShare
from ..text import printable
from .sharing import Item

EXECUTABLE = 0o111
CACHES = frozenset(["__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"])
_ASKED_AT_ONCE = 2000
_CLOCK_TICK = 0.01  # files that are written within one may get the same time


class ExistingEntry(NamedTuple):
    """What the sandbox says that it has at a path. One that lies here only loses or hides its own changes."""

    mode: int
    size: int
    modified_ns: int
    content: str  # a file's SHA-256 or a link's target; empty if there is none to be had


Look = Callable[[Iterable[str]], dict[str, ExistingEntry]]


def look_up(
    call_isolated: Callable[..., Any], disk_mb: int, paths: Iterable[str]
) -> dict[str, ExistingEntry]:
    """The entries at those of the paths that exist, through no link. Raises OSError."""
    wanted = list(paths)
    found = {}
    for start in range(0, len(wanted), _ASKED_AT_ONCE):
        batch = wanted[start : start + _ASKED_AT_ONCE]
        answers = call_isolated(_describe, batch, disk_mb << 20)
        if not isinstance(answers, list) or len(answers) != len(batch):
            raise OSError("The sandbox did not describe its files.")
        for path, answer in zip(batch, answers, strict=True):
            match answer:
                case [int(mode), int(size), int(modified_ns), str(content)]:
                    found[path] = ExistingEntry(mode & 0xFFFF, size, modified_ns, content)
    return found


def content_of(item: Item) -> str:
    """The `ExistingEntry.content` that a copy of this file or link has. Raises OSError."""
    if item.name in item.made:
        return hashlib.sha256(item.made[item.name]).hexdigest()
    return digest_of(item.source) if item.target is None else item.target


def digest_of(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def refuse_losses(
    items: Sequence[Item], look: Look, is_refresh: Callable[[Item, ExistingEntry], bool], remedy: str
) -> None:
    """Raises SandboxError unless all that `items` would replace is the same as they are, or a stale copy.

    `is_refresh` tells whether an entry is an earlier copy of that very item, which nothing has changed.
    """
    try:
        tops = look(item.name for item in items if "/" not in item.name)
        below = (item.name for item in items if "/" in item.name and item.name.partition("/")[0] in tops)
        present = tops | look(below)
        lost = [
            item.name
            for item in items
            if (entry := present.get(item.name))
            and (item.target is not None or not stat.S_ISLNK(entry.mode))  # no file is written over a link
            and not (is_refresh(item, entry) or _is_same(item, entry))
        ]
    except OSError as error:
        raise BadShare(f"Cannot tell what the files would replace: {error}") from None
    if lost:
        more = f" (and {len(lost) - 1:,} more)" if len(lost) > 1 else ""
        raise BadShare(
            f"The sandbox has another {printable(lost[0])}{more}, which came from elsewhere or was changed "
            f"there, so nothing was added. {remedy}"
        )


def unchanged_copies(shared: Sequence[Item]) -> Callable[[Item, ExistingEntry], bool]:
    """An `is_refresh` for a sandbox that was given these items. A copy has its source's time and size."""
    sources = {item.name: item.source for item in shared}  # the latest of each
    stamps = {
        (item.name, item.source, _stamp(item.status.st_mode, item.status.st_size, item.status.st_mtime_ns))
        for item in shared
    }

    def is_refresh(item: Item, entry: ExistingEntry) -> bool:
        found = _stamp(entry.mode, entry.size, entry.modified_ns)
        if sources.get(item.name) != item.source:
            return False
        if _changes_by_itself(item.name):
            return True
        if (item.name, item.source, found) not in stamps:
            return False
        # If the source has that stamp still, the two must be alike, and their content can tell.
        return found != _stamp(item.status.st_mode, item.status.st_size, item.status.st_mtime_ns)

    return is_refresh


def await_a_later_time(items: Sequence[Item]) -> None:
    """Waits out the tick in which a source was written, or a change to its copy could keep its time."""
    now = time.time()
    if any(abs(now - item.status.st_mtime) < _CLOCK_TICK for item in items):
        time.sleep(_CLOCK_TICK)


def _changes_by_itself(name: str) -> bool:
    """Whether merely running the code, or `git status`, rewrites the file."""
    steps = name.split("/")
    return not CACHES.isdisjoint(steps) or steps[-2:] == [".git", "index"]


def _stamp(mode: int, size: int, modified_ns: int) -> tuple[int, ...]:
    return (mode & EXECUTABLE, size, modified_ns) if stat.S_ISREG(mode) else (stat.S_IFMT(mode), modified_ns)


def _is_same(item: Item, entry: ExistingEntry) -> bool:
    mode = item.status.st_mode
    if stat.S_IFMT(mode) != stat.S_IFMT(entry.mode):
        return False
    if stat.S_ISREG(mode) and mode & EXECUTABLE != entry.mode & EXECUTABLE:
        return False
    return stat.S_ISDIR(mode) or content_of(item) == entry.content


def _describe(paths: list[str], max_bytes: int) -> list[tuple[int, int, int, str] | None]:
    """Runs in the sandbox."""
    import contextlib
    import functools
    import hashlib
    import itertools
    import os
    import stat

    is_link = functools.cache(os.path.islink)  # realpath would ask again about each folder on the way

    @functools.cache
    def has_no_link(folder: str) -> bool:
        return not any(map(is_link, itertools.accumulate(folder.split("/"), "{}/{}".format)))

    def describe(path: str) -> tuple[int, int, int, str] | None:
        if not (has_no_link(os.path.dirname(path)) and os.path.lexists(path)):
            return None
        status = os.lstat(path)
        content = ""
        if stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        elif stat.S_ISREG(status.st_mode) and status.st_size <= max_bytes:  # a sparse one can be far larger
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        return status.st_mode, status.st_size, status.st_mtime_ns, content

    return [describe(path) for path in paths]
