"""Follows the space that the writable folders take, and which of their files changed.

inotify keeps the cost in step with the changes, not with the number of files. Where the user has no
inotify instance left, each refresh walks the folders instead.
"""

import contextlib
import os
import select
import stat
import struct
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ...wire.git_paths import is_in_git
from ...wire.messages import LONGEST_PATH
from ..linux import kernel

_IN_MODIFY, _IN_CLOSE_WRITE, _IN_MOVE, _IN_CREATE, _IN_DELETE = 0x2, 0x8, 0xC0, 0x100, 0x200
_IN_ATTRIB, _IN_Q_OVERFLOW, _IN_IS_FOLDER, _IN_DONT_FOLLOW = 0x4, 0x4000, 0x40000000, 0x2000000
_IN_IGNORED = 0x8000  # the watch has gone with its folder
_WATCH = _IN_MODIFY | _IN_ATTRIB | _IN_CLOSE_WRITE | _IN_MOVE | _IN_CREATE | _IN_DELETE | _IN_DONT_FOLLOW
BLOCK = 4096
TOO_DEEP = 1 << 60  # the cost of a path below which nothing can be seen, so that it is never kept
_MAX_NAMED = 10_000  # paths in one message
_MAX_NAMED_CHARS = 3_000_000
# Tools make these for themselves, and again when they are missing, so they are nobody's results.
_CACHE_FOLDERS = frozenset(["__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"])


class FileInfo(NamedTuple):
    """What the tracker last saw of a file, a folder or a link."""

    kind: int
    size: int
    modified: int
    inode: int


def cost_of(path: str, entry: FileInfo | None) -> int:
    """Returns the bytes that an entry counts for against the disk limit."""
    if entry is None:
        return 0
    if len(os.fsencode(path)) > LONGEST_PATH:
        return TOO_DEEP
    return max(BLOCK, -(-entry.size // BLOCK) * BLOCK)


def _is_no_result(path: str) -> bool:
    return not _CACHE_FOLDERS.isdisjoint(path.split("/")[:-1]) or is_in_git(path)


def _open_up(folder: str, mode: int) -> None:
    fd = os.open(folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        os.chmod(f"/dev/fd/{fd}", mode)  # glibc's own way round links needs /proc, which may be aside
    finally:
        os.close(fd)


def _outermost(paths: Collection[str]) -> list[str]:
    """Drops each path that lies below another: that one's rescan covers it, and follows no link."""

    def is_covered(path: str) -> bool:
        while path := path.rpartition("/")[0]:
            if path in paths:
                return True
        return False

    return [path for path in paths if not is_covered(path)]


def _first_page(paths: list[str]) -> list[str]:
    room = _MAX_NAMED_CHARS
    return [path for path in paths[:_MAX_NAMED] if (room := room - len(path)) >= 0]


class DiskTracker:
    """Keeps every entry of the writable folders, and their total cost in `used`."""

    def __init__(self, roots: Sequence[str], mounts: Sequence[str], workspace: str) -> None:
        self.roots = list(roots)
        self._mounts = set(mounts)
        self._prefix = f"{workspace}/"
        self._unreported: set[str] = set()  # more than a call's report had room for
        self.entries: dict[str, FileInfo] = {}
        self._inside: dict[str, set[str]] = {}  # each folder's entries, so that a rescan costs only its own
        self.earlier: dict[str, FileInfo | None] = {}  # for each changed path, what it was
        self._folders: dict[int, str] = {}
        self.changes = 0  # rises whenever an entry differs
        self.used = 0  # with the checkpoints' copies
        self.dirty: set[str] | None = None  # while there are checkpoints: all that may have changed since one
        # How often each file was closed after writing. A write through a mapping shows in nothing else.
        self.write_closes: dict[str, int] = {}
        self.busy_refreshes = 0  # while this stands still, nothing at all is done to the files
        self._events: int | None = None
        self._waiting = select.poll()
        with contextlib.suppress(OSError):
            self._events = kernel.call("inotify_init1", os.O_NONBLOCK)
            self._waiting.register(self._events, select.POLLIN)
        self.rescan()
        self.earlier.clear()

    def refresh(self) -> None:
        """Catches up with what has changed."""
        if self._events is not None and not self._waiting.poll(0):
            return
        self.busy_refreshes += 1
        touched: dict[str, int] = {}
        with contextlib.suppress(BlockingIOError):
            while self._events is not None and len(touched) < 100_000:
                data = os.read(self._events, 1 << 16)
                offset = 0
                while offset < len(data):
                    watch, mask, _, size = struct.unpack_from("iIII", data, offset)
                    name = os.fsdecode(data[offset + 16 : offset + 16 + size].rstrip(b"\0"))
                    offset += 16 + size
                    if mask & _IN_Q_OVERFLOW:
                        touched.update(dict.fromkeys(self.roots, 0))
                        self.dirty = None
                    elif mask & _IN_IGNORED:
                        self._folders.pop(watch, None)
                    elif mask & _IN_ATTRIB and watch in self._folders and (not name or mask & _IN_IS_FOLDER):
                        if self.dirty is not None and not name:  # nothing in the folder has changed
                            self.dirty.add(self._folders[watch])
                    elif name and watch in self._folders:
                        path = f"{self._folders[watch]}/{name}"
                        touched[path] = touched.get(path, 0) | mask
        if self.dirty is not None:
            self.dirty.update(touched)
        for path, mask in touched.items():
            if mask & _IN_CLOSE_WRITE:
                self.write_closes[path] = self.write_closes.get(path, 0) + 1
            if mask & _IN_MODIFY:  # two writes in one clock tick leave the same time
                self.earlier.setdefault(path, self.entries.get(path))
        if touched or self._events is None:
            self._rescan(self.roots if self._events is None else _outermost(touched))

    @property
    def is_watching(self) -> bool:
        return self._events is not None

    def rescan(self) -> None:
        self._rescan(self.roots)

    def cost(self, path: str) -> int:
        return cost_of(path, self.entries.get(path))

    def relative(self, path: str) -> str:
        return path.removeprefix(self._prefix)

    def accept(self, paths: Iterable[str]) -> None:
        """Takes these files and their folders as they now are. Other changes stay to be reported."""
        self.refresh()
        for path in paths:
            self._unreported.discard(self.relative(path))
            while path:
                self.earlier.pop(path, None)
                path = path.rpartition("/")[0]

    def take_changes(self) -> tuple[list[str], int]:
        """Returns the first of the workspace's files that changed since the last take, and their count."""
        if not self.earlier:
            return [], 0
        changed = sorted(self._take_earlier())
        named = _first_page(changed)
        self._unreported.update(changed[len(named) :])
        return named, len(changed)

    def take_unreported(self) -> tuple[list[str], bool]:
        """Returns changed files that `take_changes` has not named, and whether there are more."""
        self._unreported.update(self._take_earlier())
        named = _first_page(sorted(self._unreported))
        self._unreported.difference_update(named)
        return named, bool(self._unreported)

    def _take_earlier(self) -> list[str]:
        changed = self.earlier
        self.earlier = {}
        files = []
        for path in changed:
            if not (now := self.entries.get(path)):
                self._unreported.discard(self.relative(path))
            elif (
                now.kind == stat.S_IFREG
                and path.startswith(self._prefix)
                and not _is_no_result(self.relative(path))
            ):
                files.append(self.relative(path))
        return files

    def _rescan(self, paths: list[str]) -> None:
        seen: dict[str, FileInfo] = {}
        pending = list(paths)
        while pending:
            path = pending.pop()
            if path in seen or path in self._mounts:
                continue
            with contextlib.suppress(OSError):  # gone again
                status = os.lstat(path)
                if not stat.S_ISDIR(status.st_mode):
                    kind = stat.S_IFMT(status.st_mode)
                    seen[path] = FileInfo(kind, status.st_size, status.st_mtime_ns, status.st_ino)
                    continue
                seen[path] = FileInfo(stat.S_IFDIR, 0, 0, status.st_ino)
                if status.st_mode & 0o500 != 0o500:
                    _open_up(path, status.st_mode | 0o500)
                self._watch(path)
                pending += [f"{path}/{name}" for name in os.listdir(path)]
        gone = [path for path in paths if path not in seen]
        below = [child for path in paths for child in self._inside.get(path, ())]
        while below:
            below += self._inside.get(path := below.pop(), ())
            if path not in seen:
                gone.append(path)
        for path in gone:
            self._record(path, None)
            self.write_closes.pop(path, None)
        for path, entry in seen.items():
            self._record(path, entry)

    def _record(self, path: str, entry: FileInfo | None) -> None:
        was = self.entries.get(path)
        if entry != was:
            self.changes += 1
            self.earlier.setdefault(path, was)
            if self.dirty is not None:
                self.dirty.add(path)
            self.used += cost_of(path, entry) - cost_of(path, was)
            folder = path.rpartition("/")[0]
            if entry:
                self.entries[path] = entry
                self._inside.setdefault(folder, set()).add(path)
            else:
                del self.entries[path]
                self._inside[folder].remove(path)
                if not self._inside[folder]:
                    del self._inside[folder]

    def _watch(self, folder: str) -> None:
        try:
            if self._events is not None:
                watch = kernel.call("inotify_add_watch", self._events, os.fsencode(folder), _WATCH)
                self._folders[watch] = folder
        except (FileNotFoundError, NotADirectoryError):
            raise
        except OSError:
            self._events = None
