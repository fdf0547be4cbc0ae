"""The files' side of checkpoints: copies that no snippet can reach, made and put back where files changed."""

import contextlib
import errno
import mmap
import os
import stat
from collections.abc import Iterable

from ..linux.trees import remove_tree
from .disk import BLOCK, DiskTracker, FileInfo, cost_of
from .files import Files

_CHUNK = 1 << 20


class FileContent:
    """A file's bytes in the supervisor's memory. They count as disk while a checkpoint needs them."""

    def __init__(self, fd: int, size: int, disk: DiskTracker) -> None:
        self._disk = disk
        self._cost = 0
        self.data = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
        self.data.madvise(mmap.MADV_DONTFORK)  # commands would carry it, and be charged for it
        self.size = 0
        with memoryview(self.data) as view:
            while self.size < size and (count := os.readv(fd, [view[self.size : size]])):
                self.size += count
        self._cost = _rounded(size)
        disk.used += self._cost

    def __del__(self) -> None:
        self._disk.used -= self._cost

    def equals(self, fd: int, size: int) -> bool:
        starts = range(0, size, _CHUNK)
        return size == self.size and all(
            os.pread(fd, _CHUNK, at) == self.data[at : at + _CHUNK] for at in starts
        )


class Node:
    """One file, folder or link as it was. The names of one file share a Node."""

    __slots__ = ("content", "is_linked", "kind", "mode", "target", "times")

    def __init__(self, status: os.stat_result) -> None:
        self.kind = stat.S_IFMT(status.st_mode)
        self.mode = stat.S_IMODE(status.st_mode)
        self.times = status.st_atime_ns, status.st_mtime_ns
        self.is_linked = _is_linked(status)
        self.content: FileContent | None = None
        self.target = ""


Tree = dict[str, Node]


class FileCopies:
    """Copies the writable folders for a checkpoint, and puts them back. Unchanged files are shared."""

    def __init__(self, disk: DiskTracker, files: Files, limit: int) -> None:
        self._disk = disk
        self._files = files
        self._limit = limit
        self._base: Tree = {}  # the files are as this says, but for the disk tracker's dirty paths

    def take(self, mapped: Iterable[str]) -> Tree:
        """Returns the files as they are now. Raises OSError if there is no room.

        `mapped` names the files that may have changed with no event.
        """
        dirty = self._dirty(mapped)
        tree = dict(self._base)
        made = dict[tuple[int, int], Node]()
        try:
            for path in dirty:
                tree.pop(path, None)
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    if path in self._disk.entries:
                        tree[path] = self._node(path, made)
        except OSError:
            self._disk.dirty = dirty
            raise
        self._base = tree
        return tree

    def has_room_for(self, tree: Tree) -> bool:
        growth = 0
        for path in self._differing(tree, self._disk.dirty or ()):
            node = tree.get(path)
            entry = FileInfo(node.kind, node.content.size if node.content else 0, 0, 0) if node else None
            growth += cost_of(path, entry) - self._disk.cost(path)
        return self._disk.used + growth <= self._limit or growth <= 0

    def put_back(self, tree: Tree, mapped: Iterable[str]) -> None:
        """Makes the files as `tree` has them. No other process may be running. Raises OSError."""
        paths = self._differing(tree, self._dirty(mapped))
        paths |= {os.path.dirname(path) for path in paths}.intersection(self._disk.entries)
        ordered = sorted(paths)  # a folder before what it holds
        self._base = tree
        self._disk.dirty = set(paths)  # until they are right
        removed = {path for path in ordered if self._make_way(path, tree.get(path))}
        first_names: dict[Node, str] = {}
        for path in ordered:
            if node := tree.get(path):
                _make(path, node, first_names, exists=path not in removed)
        for path in reversed(ordered):
            if node := tree.get(path):
                if node.kind != stat.S_IFLNK:
                    os.chmod(path, node.mode)
                os.utime(path, ns=node.times, follow_symlinks=False)
        self._disk.accept(ordered)
        self._disk.dirty = set()

    def forget(self) -> None:
        """Stops following changes, once no checkpoint is left."""
        self._base = {}
        self._disk.dirty = None

    def _dirty(self, mapped: Iterable[str]) -> set[str]:
        disk = self._disk
        disk.refresh()
        dirty = disk.dirty
        disk.dirty = set()
        if dirty is None or not disk.is_watching:
            return {*disk.entries, *self._base}
        dirty.update(path for path in mapped if path in disk.entries)
        dirty |= {os.path.dirname(path) for path in dirty}.intersection(disk.entries)
        # A write through one name of a file gives no event for its others.
        nodes = {node for path in dirty if (node := self._base.get(path)) and node.is_linked}
        inodes = {status.st_ino for path in dirty if (status := _status(path)) and _is_linked(status)}
        if nodes or inodes:
            dirty.update(path for path, entry in disk.entries.items() if entry.inode in inodes)
            dirty.update(path for path, node in self._base.items() if node in nodes)
        return dirty

    def _differing(self, tree: Tree, dirty: Iterable[str]) -> set[str]:
        changed = () if tree is self._base else (path for path, _ in tree.items() ^ self._base.items())
        return {*dirty, *changed}

    def _node(self, path: str, made: dict[tuple[int, int], Node]) -> Node:
        status = os.lstat(path)
        if _is_linked(status) and (node := made.get((status.st_dev, status.st_ino))):
            return node
        node = Node(status)
        if node.kind == stat.S_IFLNK:
            node.target = os.readlink(path)
        elif node.kind == stat.S_IFREG:
            with self._files.opened_to_read(path) as fd:
                earlier = was.content if (was := self._base.get(path)) else None
                if earlier and earlier.equals(fd, status.st_size):
                    node.content = earlier
                elif self._disk.used + _rounded(status.st_size) > self._limit:
                    raise OSError(errno.ENOSPC, "No room")
                else:
                    node.content = FileContent(fd, status.st_size, self._disk)
        made[status.st_dev, status.st_ino] = node
        return node

    def _make_way(self, path: str, node: Node | None) -> bool:
        """Removes what cannot become `node` in place, and makes the rest writable. True if it is gone."""
        # What lies behind a link that has taken a folder's place is not this path.
        if not _has_no_link(os.path.dirname(path)) or not (status := _status(path)):
            return True
        kind = stat.S_IFMT(status.st_mode)
        if (
            node
            and kind == node.kind
            and kind != stat.S_IFLNK
            and not node.is_linked
            and not _is_linked(status)
        ):
            os.chmod(path, status.st_mode | (0o700 if kind == stat.S_IFDIR else 0o600))
            return False
        (remove_tree if kind == stat.S_IFDIR else os.unlink)(path)
        return True


def _make(path: str, node: Node, first_names: dict[Node, str], exists: bool) -> None:
    if first_names.setdefault(node, path) != path:
        os.link(first_names[node], path, follow_symlinks=False)
    elif node.content:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with open(fd, "wb") as file, memoryview(node.content.data) as view:
            if not (exists and node.content.equals(fd, os.fstat(fd).st_size)):
                file.write(view[: node.content.size])
                file.truncate()
    elif node.kind == stat.S_IFLNK:
        os.symlink(node.target, path)
    elif not exists and node.kind == stat.S_IFDIR:
        os.mkdir(path, 0o700)
    elif not exists:
        os.mknod(path, node.kind | 0o600)


def _has_no_link(folder: str) -> bool:
    """Whether no part of the path is a link. It asks the kernel, as realpath recurses and is slow."""
    try:
        fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    except OSError:
        return False
    try:
        return os.readlink(f"/dev/fd/{fd}") == folder
    finally:
        os.close(fd)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def _is_linked(status: os.stat_result) -> bool:
    return status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode)


def _rounded(size: int) -> int:
    return size + -size % BLOCK
