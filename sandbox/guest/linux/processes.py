"""Finds, measures and ends the processes below one process, through /proc."""

import contextlib
import os
import signal
import stat
import time
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from . import procfs

# gVisor has neither, and some kernels are built without.
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
SUMS_SHARES = os.path.exists("/proc/self/smaps_rollup")
_MAX_KEPT_OPEN = 40  # processes; enough for all the marks


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    alive: bool  # False for a zombie
    threads: int
    resident_pages: int
    reaped_ticks: int  # the processor time of the children that it has waited for


def read(path: str) -> bytes:
    """Returns a file of /proc, or nothing if its process is gone."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            data = b""
            # A shorter piece is the last, so no read is spent on learning that.
            while len(chunk := os.read(fd, 4096)) > 2048:
                data += chunk
            return data + chunk
        finally:
            os.close(fd)
    except OSError:
        return b""


def _listing(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:
        return []


def descendants(root: int, skip: Container[int] = ()) -> list[Process]:
    """Returns the processes below `root`, parents first, without those at or below one in `skip`."""
    return _walk(root, skip, stat_of, _children_of_task)


class ProcessTree:
    """Lists this process's descendants quickly, for a caller that asks after every call.

    Opening a file of /proc costs more than reading it, so those of the processes last found stay open.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._files: dict[int, tuple[int, int]] = {}  # each one's status, and its first thread's children
        self._open(self._pid)

    def descendants(self, skip: Container[int] = ()) -> list[Process]:
        found = _walk(self._pid, skip, self._stat, self._children)
        if len(self._files) > len(found) + 1:
            for pid in self._files.keys() - {self._pid, *(process.pid for process in found)}:
                self._close(pid)
        return found

    def _stat(self, pid: int) -> list[bytes]:
        if pid in self._files or self._open(pid):
            try:
                return os.pread(self._files[pid][0], 2048, 0).rpartition(b")")[2].split(None, 22)
            except OSError:  # it has ended, and another may have its number
                self._close(pid)
        return stat_of(pid)

    def _children(self, pid: int, task: int) -> list[int]:
        if task in self._files and len(text := os.pread(self._files[task][1], 4096, 0)) <= 2048:
            return list(map(int, text.split()))
        return _children_of_task(pid, task)

    def _open(self, pid: int) -> bool:
        if not _LISTS_CHILDREN or len(self._files) >= _MAX_KEPT_OPEN:
            return False
        fds = []
        try:
            for name in ("stat", f"task/{pid}/children"):
                fds.append(os.open(f"{procfs.root}/{pid}/{name}", os.O_RDONLY))
        except OSError:
            for fd in fds:
                os.close(fd)
            return False
        self._files[pid] = fds[0], fds[1]
        return True

    def _close(self, pid: int) -> None:
        for fd in self._files.pop(pid):
            os.close(fd)


def _walk(
    root: int,
    skip: Container[int],
    stat_of: Callable[[int], list[bytes]],
    children: Callable[[int, int], list[int]],
) -> list[Process]:
    found = []
    children = children if _LISTS_CHILDREN else _search_for_children()
    pending = children(root, root)
    while pending:
        pid = pending.pop()
        if pid in skip or not (fields := stat_of(pid)):
            continue
        threads = int(fields[17])
        alive = fields[0] != b"Z" or threads > 1
        pages = int(fields[21])
        for task in tasks(pid) if threads > 1 else (pid,):
            pending += children(pid, task)
            if alive and not pages:  # a main thread that has left shows no memory
                pages = int((read(f"{procfs.root}/{task}/statm") or b"0 0").split()[1])
        ticks = int(fields[13]) + int(fields[14])
        found.append(Process(pid, int(fields[1]), int(fields[2]), alive, threads, pages, ticks))
    return found


def stat_of(pid: int) -> list[bytes]:
    """Returns the fields of /proc/PID/stat after the name: state, parent, group and so on."""
    return read(f"{procfs.root}/{pid}/stat").rpartition(b")")[2].split()


def command_of(pid: int) -> list[str]:
    """Returns a process's program and arguments, or one empty word if it is gone."""
    return os.fsdecode(read(f"{procfs.root}/{pid}/cmdline")).split("\0")


def tasks(pid: int) -> list[int]:
    return list(map(int, _listing(f"{procfs.root}/{pid}/task")))


def is_stopped(pid: int) -> bool:
    """Whether each of its threads is stopped or has ended."""
    return all(state in b"TZX" for state in _thread_states(pid))


def is_killed(pid: int) -> bool:
    """Whether SIGKILL has been sent to it. gVisor does not say."""
    pending = read(f"{procfs.root}/{pid}/status").partition(b"\nShdPnd:")[2].split(None, 1)
    return bool(pending and int(pending[0], 16) & 1 << (signal.SIGKILL - 1))


def wants_a_processor(process: Process) -> bool:
    """Whether one of its threads runs, waits for its turn to, or waits for a disk."""
    return any(state in (b"R", b"D") for state in _thread_states(process.pid))


def _thread_states(pid: int) -> Iterable[bytes]:
    stats = (read(f"{procfs.root}/{pid}/task/{task}/stat") for task in tasks(pid))
    return (each.rpartition(b") ")[2][:1] for each in stats)


def cpu_seconds(pid: int) -> float:
    """Returns the processor time of all of a process's threads, or 0 if it is gone."""
    try:
        return time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid makes it
    except OSError:
        return 0


def reaped_seconds(pid: int) -> float:
    """Returns the processor time of the children that a process has waited for."""
    return sum(map(int, stat_of(pid)[13:15])) / os.sysconf("SC_CLK_TCK")


def _children_of_task(pid: int, task: int) -> list[int]:
    return list(map(int, read(f"{procfs.root}/{pid}/task/{task}/children").split()))


def _search_for_children() -> Callable[[int, int], list[int]]:
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdecimal, _listing(procfs.root))):
        if fields := stat_of(pid):
            children.setdefault(int(fields[1]), []).append(pid)
    return lambda pid, task: children.pop(pid, [])


def living_parent(pid: int) -> int | None:
    """Returns the parent of a process, or None if the process has ended."""
    fields = stat_of(pid)
    return int(fields[1]) if fields and fields[0] != b"Z" else None


def session_of(pid: int) -> int | None:
    fields = stat_of(pid)
    return int(fields[3]) if fields else None


def kill(pids: Iterable[int], number: int | None = None) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number or signal.SIGKILL)  # Windows imports this module, and has no such name


def _sums_of(pid: int) -> bytes:
    return read(f"{procfs.root}/{pid}/smaps_rollup")


def memory(
    members: list[Process], standbys: Container[int], sums_of: Callable[[int], bytes] = _sums_of
) -> int:
    """Returns the bytes of memory that the processes use, counting a shared page once.

    Of a standby that is not among `members`, only the pages that it shares with them count.
    `sums_of` reads a process's `smaps_rollup`, or its `smaps`.
    """
    if not SUMS_SHARES:
        # gVisor cannot tell what is shared. Standbys share nearly all, and the container's cap holds them.
        pages = sum(each.resident_pages for each in members if each.pid not in standbys)
        return pages * os.sysconf("SC_PAGE_SIZE")
    total = sum(_share(process, sums_of, whole=True) for process in members)
    # Listed only now: one that was forked meanwhile has taken a share of the pages above.
    counted = {process.pid for process in members}
    others = (process for process in descendants(os.getpid()) if process.pid not in counted)
    return total + sum(_share(process, sums_of, whole=process.pid not in standbys) for process in others)


def memory_together(members: list[Process]) -> int:
    """Returns the bytes that some of the sandbox's processes hold, counting a shared page at most once."""
    largest = max(members, key=lambda each: each.resident_pages)
    shares = 0
    # Pages that they share with a standby count only in part above, so the largest is also taken whole.
    around_largest = largest.resident_pages * os.sysconf("SC_PAGE_SIZE")
    for process in members:
        sums = _sums_of(process.pid)
        shares += _bytes_in(sums, b"Pss")
        if process is not largest:
            around_largest += _private_bytes(sums)
    return max(shares, around_largest)


def high_water_bytes(pid: int) -> int:
    """Returns the most memory that a process has ever held, or 0 if it is gone."""
    return _bytes_in(read(f"{procfs.root}/{pid}/status"), b"VmHWM")


def _bytes_in(text: bytes, name: bytes) -> int:
    return sum(int(rest.split(None, 1)[0]) for rest in text.split(b"\n%b:" % name)[1:]) * 1024


def _private_bytes(sums: bytes) -> int:
    return _bytes_in(sums, b"Private_Clean") + _bytes_in(sums, b"Private_Dirty")


def _share(process: Process, sums_of: Callable[[int], bytes], whole: bool) -> int:
    """Returns a process's proportional set size; unless `whole`, without the pages that are its alone."""
    if sums := sums_of(process.pid):
        return _bytes_in(sums, b"Pss") - (0 if whole else _private_bytes(sums))
    is_there = read(f"{procfs.root}/{process.pid}/statm")[:1] not in (b"", b"0") or process.threads > 1
    if whole and is_there:  # but its sums are closed to us
        return process.resident_pages * os.sysconf("SC_PAGE_SIZE")
    return 0


def deleted_file_bytes(members: list[Process], but: tuple[int, int] | None = None) -> int:
    """Returns the space held by files that are open but have no name, `but` for that device and inode."""
    sizes = {}
    for process in members:
        for fd in _listing(f"{procfs.root}/{process.pid}/fd"):
            with contextlib.suppress(OSError):
                status = os.stat(f"{procfs.root}/{process.pid}/fd/{fd}")
                if stat.S_ISREG(status.st_mode) and not status.st_nlink:
                    sizes[status.st_dev, status.st_ino] = status.st_size
    return sum(size for file, size in sizes.items() if file != but)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
