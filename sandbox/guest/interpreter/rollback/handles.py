"""What a fork does not copy of open files, and how a standby that takes over makes up for it.

A standby shares each file, and its position, with the interpreter whose call is then killed. On waking:

- a reader goes back to where it stood;
- a plain writer goes on after whatever the killed call wrote;
- an archive, or a library's own writer, has its file cut back to what it remembers writing;
- a database that held a lock goes on only if its files are unchanged, and is otherwise closed.
"""

import _thread
import contextlib
import fcntl
import os
import stat
import struct
import sys
from os import fstat, lseek, pread, readlink
from typing import Any

from ....wire.messages import Handle
from ...linux import descriptors
from .writers import Writers, instances

CLOSED: list[str] = []  # the files whose handles a rollback has closed
_LOCK = struct.Struct("hhqqi4x")  # struct flock: kind, whence, start, length, owner
_HEADER = 96  # databases count their commits here; a file's time may not move within one clock tick
_WITNESS = 4096
_LONGEST_REST = 1 << 20
_STUCK_SECONDS = 0.5
_HAVE_POSITIONS = (stat.S_IFREG, stat.S_IFDIR)  # `os.scandir` holds a folder open


class OpenFiles:
    """The descriptors that snippets have opened."""

    def __init__(self, first_fd: int) -> None:
        self._scanner = descriptors.Scanner(first_fd)
        self.writers = Writers()
        self._none_open = False
        self._had_threads = False  # at the last flush

    def flush(self) -> bool:
        """Flushes every writer. Returns whether any file is open for writing."""
        self._had_threads = _thread._count() > 0
        survey = self._survey()
        self._none_open = not any(survey)
        if not survey[2]:
            return False
        self.writers.flush_logs()
        self.writers.flush()
        return True

    def descriptors(self) -> list[int]:
        return self._scanner.scan()

    def snapshot(self, just_flushed: bool, has_threads: bool) -> "FilesSnapshot | None":
        """Notes the open files for a fork, or returns None if there is none.

        Without threads, the fork gets empty buffers. With them, it empties its own when it wakes.
        """
        if not has_threads:
            if self._had_threads or not just_flushed:  # one may have written since, and then ended
                self.flush()
            if self._none_open:
                return None
        channels, offsets, written = self._survey()
        self._none_open = not (channels or offsets or written)
        files = []
        for fd in written:
            with contextlib.suppress(OSError):  # a thread has just closed it
                files.append(_Written(fd, self.writers))
        return FilesSnapshot(channels, offsets, files, self.writers)

    def _survey(self) -> tuple[dict[int, int], dict[int, int], dict[int, int]]:
        """Maps descriptors to pipes' and sockets' inodes, readers' positions, and written files' inodes."""
        channels = {}
        offsets = {}
        written = {}
        for fd in self._scanner.scan():
            with contextlib.suppress(OSError):
                status = fstat(fd)
                if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
                    channels[fd] = status.st_ino
                elif (
                    stat.S_IFMT(status.st_mode) not in _HAVE_POSITIONS
                    or (flags := fcntl.fcntl(fd, fcntl.F_GETFL)) & os.O_PATH
                ):
                    continue
                elif flags & os.O_ACCMODE == os.O_RDONLY:
                    offsets[fd] = lseek(fd, 0, os.SEEK_CUR)
                else:
                    written[fd] = status.st_ino
        if written or self.writers.plain or self.writers.formatted:
            self.writers.update(written)
        return channels, offsets, written


class _Written:
    """One descriptor that is open for writing, as it was at the fork."""

    def __init__(self, fd: int, writers: Writers) -> None:
        flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        self.fd = fd
        self.path = readlink(f"/dev/fd/{fd}")
        self.offset = lseek(fd, 0, os.SEEK_CUR)
        self.size = fstat(fd).st_size
        self.locks = _locks(fd, 0, sys.maxsize)
        is_native = fd not in writers.plain and fd not in writers.formatted
        self.may_be_database = is_native and flags & os.O_ACCMODE == os.O_RDWR
        self._signs = self._look()
        self._end: tuple[int, bytes] | None = None
        self.is_formatted = fd in writers.formatted or (
            is_native and not self.may_be_database and not flags & os.O_APPEND
        )
        # Closing a second descriptor would drop the locks.
        if self.is_formatted and not self.locks and self.size - self.offset <= _LONGEST_REST:
            start = max(min(self.offset, self.size) - _WITNESS, 0)
            with contextlib.suppress(OSError):
                self._end = start, self._read(start, self.size - start)

    def has_changed(self) -> bool:
        return self._look() != self._signs

    def holds_a_lock(self) -> bool:
        """Whether the file is locked. A flock belongs to the open file, so another opening meets it."""
        if self.locks:
            return True
        try:
            with open(f"/dev/fd/{self.fd}", "rb") as other:
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def cut_back(self) -> bool:
        """Undoes what the killed call wrote.

        False if it did more than write on from the writer's position.
        """
        if not self._end:
            return False
        start, end = self._end
        kept = min(self.offset, self.size) - start
        if self._read(start, kept) != end[:kept]:
            return False
        os.ftruncate(self.fd, start + kept)
        os.pwrite(self.fd, end[kept:], start + kept)  # a zip's directory lies after its position
        return True

    def go_on(self) -> None:
        if self.offset == self.size and not self.is_formatted:
            lseek(self.fd, 0, os.SEEK_END)
        else:
            lseek(self.fd, self.offset, os.SEEK_SET)
        for lock in self.locks:  # a fork inherits none
            fcntl.fcntl(self.fd, fcntl.F_SETLK, lock)

    def _look(self) -> tuple[object, ...]:
        status = fstat(self.fd)
        header = pread(self.fd, _HEADER, 0) if self.may_be_database else b""
        return status.st_size, status.st_mtime_ns, status.st_nlink, header

    def _read(self, start: int, size: int) -> bytes:
        with open(f"/dev/fd/{self.fd}", "rb") as readable:
            return pread(readable.fileno(), size, start)


class FilesSnapshot:
    """The open files as they were at a fork, which the standby puts back when it wakes."""

    def __init__(
        self, channels: dict[int, int], offsets: dict[int, int], files: list[_Written], writers: Writers
    ) -> None:
        self.channels = channels
        self._offsets = offsets
        self._files = files
        self._writers = writers

    def release_channels(self) -> None:
        """Closes the standby's pipes and sockets, or their other ends would never see them close."""
        for fd, inode in self.channels.items():
            with contextlib.suppress(OSError):
                if (
                    fstat(fd).st_ino == inode
                ):  # a library may have made its own anew at the fork, as Arrow does
                    descriptors.revoke(fd)

    def restore(self, had_threads: bool) -> list[Handle]:
        for fd, offset in self._offsets.items():
            with contextlib.suppress(OSError):  # closed by the fork, as matplotlib's fonts are
                lseek(fd, offset, os.SEEK_SET)
        files = [file for file in self._files if descriptors.is_open(file.fd)]
        changed = [file for file in files if file.has_changed()]
        # A database's journal has its name, and an ending.
        stale = tuple(
            file.path
            for file in files
            if file.may_be_database
            and any(other.path.startswith(file.path) for other in changed)
            and file.holds_a_lock()
        )
        connections = _sqlite_connections(stale)
        fates: dict[str, Handle] = {}
        for file in files:
            if file.may_be_database and file.path.startswith(stale):
                path = min((path for path in stale if file.path.startswith(path)), key=len)
            elif self._resume(file, file in changed, had_threads):
                if file.is_formatted and file in changed:
                    fates[file.path] = Handle(path=file.path, fate="cut_back")
                continue
            else:
                path = file.path
            descriptors.revoke(file.fd)
            fates[path] = Handle(path=path, fate="closed")
        for each in connections:  # only now: closing must not touch the files, which it no longer knows
            with contextlib.suppress(Exception):
                each.close()
        CLOSED.extend(path for path, handle in fates.items() if handle.fate == "closed")
        return list(fates.values())

    def _resume(self, file: _Written, has_changed: bool, had_threads: bool) -> bool:
        try:
            if file.is_formatted and has_changed and not file.cut_back():
                return False
            file.go_on()
            return not had_threads or self._settle(file)
        except OSError:
            return False

    def _settle(self, file: _Written) -> bool:
        """Empties what a thread buffered just before the fork. False if it was in the middle of a write."""
        done = _thread.allocate_lock()
        done.acquire()

        def flush() -> None:
            if self._writers.flush(only=[file.fd]):  # it fails if this thread has the lost one's number
                done.release()

        with contextlib.ExitStack() as stack:
            if file.fd in self._writers.plain and not file.locks:  # the thread may have written it since
                stack.callback(os.close, real := os.dup(file.fd))
                stack.callback(os.close, nowhere := os.open(os.devnull, os.O_WRONLY))
                stack.callback(os.dup2, real, file.fd, inheritable=False)
                os.dup2(nowhere, file.fd)
            _thread.start_new_thread(flush, ())  # a lock that the lost thread held is never released
            return done.acquire(timeout=_STUCK_SECONDS)


def _locks(fd: int, start: int, end: int) -> list[bytes]:
    """Returns this process's record locks in a range. F_GETLK would pass over a process's own."""
    if start >= end:
        return []
    try:
        found = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _LOCK.pack(fcntl.F_WRLCK, 0, start, end - start, 0))
    except OSError:
        return []
    kind, _, first, length, owner = _LOCK.unpack(found)
    if kind == fcntl.F_UNLCK:
        return []
    others = _locks(fd, start, first) + (_locks(fd, first + length, end) if length else [])
    return [found, *others] if owner == os.getpid() else others


def _sqlite_connections(paths: tuple[str, ...]) -> list[Any]:
    """Returns the connections to `paths`, after their cursors. An open one believes that it has its locks."""
    module = sys.modules.get("_sqlite3")
    if not paths or not module:
        return []
    found = instances([module.Cursor, module.Connection])
    connections = []
    for each in found:
        with contextlib.suppress(Exception):  # closed, or another thread's
            if isinstance(each, module.Connection):
                rows = module.Cursor(each).execute("PRAGMA database_list").fetchall()
                connections += [each] if any(os.fsdecode(row[2]) in paths for row in rows) else []
    cursors = [each for each in found if isinstance(each, module.Cursor) and each.connection in connections]
    return [*cursors, *connections]
