"""What a sandbox's threads are waiting for, and so how long it is sure to do nothing by itself.

Code that means to can look as if it waited for ever, and still wake. So the answer is good for stopping the
processes until then, which honest code cannot notice, and not for leaving them unwatched.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import os
import struct
import time
from collections.abc import Iterable

from . import processes, procfs, syscalls

FOR_EVER = float("inf")
_UNTIMED = frozenset(["read", "readv", "recvfrom", "recvmsg", "accept", "accept4", "wait4", "waitid"])
# For each other call that waits, which argument is its timeout.
_MILLISECONDS = {"poll": 2, "epoll_wait": 3, "epoll_pwait": 3}
_POINTER = {"futex": 3, "ppoll": 2, "select": 4, "pselect6": 4}
_FUTEX_WAIT_BITSET, _FUTEX_REALTIME, _FUTEX_COMMAND, _TIMER_ABSTIME = 9, 0x100, 0x7F, 1
_CLOCK_REALTIME, _CLOCK_MONOTONIC = 0, 1
# A handler for the first may have an alarm set, which /proc does not show. The others would hear of a stop.
_TELLING_SIGNALS = sum(1 << number - 1 for number in (_signal.SIGALRM, _signal.SIGCHLD, _signal.SIGCONT))
_TIMED_DESCRIPTORS = ("anon_inode:[timerfd]", "anon_inode:[signalfd]")


class WaitInspector:
    """Reads in /proc which system call each thread waits in, and for how long."""

    def __init__(self) -> None:
        # After a stop some calls go on under another number, with the same arguments.
        self._seen: dict[int, tuple[str, list[bytes]]] = {}

    def quiet_seconds(self, pids: Iterable[int]) -> float:
        """Returns the time until the first timeout; 0 if a thread may be busy, or if that cannot be told."""
        seconds = FOR_EVER
        seen = {}
        for pid in pids:
            if (
                not (fields := processes.stat_of(pid))
                or int(fields[31]) & _TELLING_SIGNALS
                or _has_timers(pid)
            ):
                return 0
            for task in processes.tasks(pid):
                number, *words = processes.read(f"{procfs.root}/{pid}/task/{task}/syscall").split() or [b""]
                name = syscalls.names().get(int(number), "") if number.isdigit() else ""
                if name == "restart_syscall" and task in self._seen and self._seen[task][1] == words:
                    name = self._seen[task][0]
                seen[task] = name, words
                if (seconds := min(seconds, _left(pid, name, [int(word, 16) for word in words]))) <= 0:
                    return 0
        self._seen = seen
        return seconds


def has_signal_timers(pid: int) -> bool:
    """Whether a process has a POSIX timer, which can send any signal, even the one that ends a stop."""
    return bool(processes.read(f"{procfs.root}/{pid}/timers"))


def alarm_has_rung(pid: int) -> bool:
    """Whether an unhandled SIGALRM is pending, which ends the process once it is no longer stopped."""
    status = processes.read(f"{procfs.root}/{pid}/status")
    pending, blocked, caught = (
        int(status.partition(name)[2].partition(b"\n")[0] or b"0", 16)
        for name in (b"\nShdPnd:", b"\nSigBlk:", b"\nSigCgt:")
    )
    return bool(pending & ~blocked & ~caught & 1 << _signal.SIGALRM - 1)


def _has_timers(pid: int) -> bool:
    folder = f"{procfs.root}/{pid}/fd"
    try:
        targets = [os.readlink(f"{folder}/{fd}") for fd in os.listdir(folder)]
    except OSError:
        return True
    return has_signal_timers(pid) or any(target in _TIMED_DESCRIPTORS for target in targets)


def _left(pid: int, name: str, arguments: list[int]) -> float:
    if name in _UNTIMED or (name in _POINTER and not arguments[_POINTER[name]]):
        return FOR_EVER
    if name in _MILLISECONDS:
        return FOR_EVER if arguments[_MILLISECONDS[name]] & 1 << 31 else 0
    # Python's sleeps and locks name the moment at which they end. Of other timeouts, the start is not known.
    if name == "clock_nanosleep" and arguments[1] & _TIMER_ABSTIME:
        return _until(pid, arguments[0], arguments[2])
    if name == "futex" and arguments[1] & _FUTEX_COMMAND == _FUTEX_WAIT_BITSET:
        clock = _CLOCK_REALTIME if arguments[1] & _FUTEX_REALTIME else _CLOCK_MONOTONIC
        return _until(pid, clock, arguments[3])
    return 0


def _until(pid: int, clock: int, address: int) -> float:
    if clock in (_CLOCK_REALTIME, _CLOCK_MONOTONIC):
        with (
            contextlib.suppress(OSError, OverflowError, struct.error),
            open(f"{procfs.root}/{pid}/mem", "rb", buffering=0) as memory,
        ):
            seconds, nanoseconds = struct.unpack("qq", os.pread(memory.fileno(), 16, address))
            return float(seconds + nanoseconds / 1e9 - time.clock_gettime(clock))
    return 0
