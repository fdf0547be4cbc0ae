"""What is in the writable folders: the space it takes, and what changed.

inotify keeps the cost in step with the changes, not with the number of files. Where the user has no
inotify instance left, each refresh walks the folders instead.
"""

import contextlib
import os
import stat
import struct
from typing import NamedTuple

from . import kernel
from .files import Files

_MODIFY, _OVERFLOW = 0x2, 0x4000
_WATCH = _MODIFY | 0x8 | 0x40 | 0x80 | 0x100 | 0x200 | 0x2000000  # closed, moved, made, deleted; no links
BLOCK = 4096
_LONGEST_PATH = 3000


class Entry(NamedTuple):
    kind: int
    size: int
    modified: int
    inode: int


def _cost(path: str, entry: Entry | None) -> int:
    if entry is None:
        return 0
    if len(os.fsencode(path)) > _LONGEST_PATH:
        return 1 << 60  # nothing can be seen much below this, so it must not be kept
    return max(BLOCK, -(-entry.size // BLOCK) * BLOCK)


class Ledger:
    def __init__(self, roots: list[str], mounts: list[str]) -> None:
        self._roots, self._mounts = roots, set(mounts)
        self._entries: dict[str, Entry] = {}
        self._earlier: dict[str, Entry | None] = {}  # for each changed path, what it was
        self._folders: dict[int, str] = {}
        self.used = 0
        self._events: int | None = None
        with contextlib.suppress(OSError):
            self._events = kernel.call("inotify_init1", os.O_NONBLOCK)
        self._rescan(roots)
        self._earlier.clear()

    def refresh(self) -> None:
        touched: dict[str, int] = {}
        with contextlib.suppress(BlockingIOError):
            while self._events is not None and len(touched) < 100_000:
                data, offset = os.read(self._events, 1 << 16), 0
                while offset < len(data):
                    watch, mask, _, size = struct.unpack_from("iIII", data, offset)
                    name = os.fsdecode(data[offset + 16 : offset + 16 + size].rstrip(b"\0"))
                    offset += 16 + size
                    if mask & _OVERFLOW:
                        touched.update(dict.fromkeys(self._roots, 0))
                    elif name and watch in self._folders:
                        path = f"{self._folders[watch]}/{name}"
                        touched[path] = touched.get(path, 0) | mask
        for path, mask in touched.items():
            if mask & _MODIFY:  # two writes in one clock tick leave the same time
                self._earlier.setdefault(path, self._entries.get(path))
        self._rescan(self._roots if self._events is None else list(touched))

    def cost(self, path: str) -> int:
        return _cost(path, self._entries.get(path))

    def take_changes(self, folder: str) -> list[str]:
        """The files under `folder` that were made or changed since the last take."""
        changed, self._earlier = self._earlier, {}
        files = (path for path in changed if (now := self._entries.get(path)) and now.kind == stat.S_IFREG)
        return sorted(path[len(folder) + 1 :] for path in files if path.startswith(f"{folder}/"))

    def shrink(self, limit: int, files: Files) -> None:
        """Undoes recent growth, the largest first, until `limit` holds. Older data is never touched."""
        self.refresh()
        growth = {p: self.cost(p) - _cost(p, was) for p, was in self._earlier.items()}
        # A file that was only renamed or linked looks new, but is the user's.
        older = {was.inode: was.size for was in self._earlier.values() if was and was.kind == stat.S_IFREG}
        excess = self.used - limit
        for path in sorted(growth, key=lambda path: (growth[path], len(path)), reverse=True):
            if excess <= 0 or growth[path] <= 0:
                break
            entry = self._entries[path]
            with contextlib.suppress(OSError):
                if entry.kind == stat.S_IFREG and entry.inode in older:
                    kept = entry._replace(size=min(entry.size, older[entry.inode]))
                    files.truncate(path, kept.size)
                    excess -= _cost(path, entry) - _cost(path, kept)
                elif self._earlier[path] is None:
                    files.remove(path, whole_tree=growth[path] >= 1 << 60)
                    excess -= growth[path] if growth[path] < 1 << 60 else 0
        self.refresh()

    def _rescan(self, paths: list[str]) -> None:
        seen: dict[str, Entry] = {}
        pending = list(paths)
        while pending:
            path = pending.pop()
            if path in seen or path in self._mounts:
                continue
            with contextlib.suppress(OSError):  # gone again
                status = os.lstat(path)
                if not stat.S_ISDIR(status.st_mode):
                    kind = stat.S_IFMT(status.st_mode)
                    seen[path] = Entry(kind, status.st_size, status.st_mtime_ns, status.st_ino)
                    continue
                seen[path] = Entry(stat.S_IFDIR, 0, 0, status.st_ino)
                if status.st_mode & 0o500 != 0o500:
                    os.chmod(path, status.st_mode | 0o500, follow_symlinks=False)
                self._watch(path)
                pending += [f"{path}/{name}" for name in os.listdir(path)]
        gone = [path for path in paths if path not in seen]
        if folders := {p for p in paths if (was := self._entries.get(p)) and was.kind == stat.S_IFDIR}:
            prefixes = tuple(f"{folder}/" for folder in folders)
            gone += [path for path in self._entries if path not in seen and path.startswith(prefixes)]
        for path in gone:
            self._record(path, None)
        for path, entry in seen.items():
            self._record(path, entry)

    def _record(self, path: str, entry: Entry | None) -> None:
        was = self._entries.get(path)
        if entry != was:
            self._earlier.setdefault(path, was)
            self.used += _cost(path, entry) - _cost(path, was)
            if entry:
                self._entries[path] = entry
            else:
                del self._entries[path]

    def _watch(self, folder: str) -> None:
        try:
            if self._events is not None:
                watch = kernel.call("inotify_add_watch", self._events, os.fsencode(folder), _WATCH)
                self._folders[watch] = folder
        except (FileNotFoundError, NotADirectoryError):
            raise
        except OSError:
            self._events = None
