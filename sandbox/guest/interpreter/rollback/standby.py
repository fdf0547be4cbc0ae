"""Sleeping forks of the interpreter: the standby that takes over if it is killed, and checkpoints' marks."""

import _signal  # type: ignore[import-not-found]  # `signal` would wrap each number in an enum, in every call
import _thread
import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from os import _exit, close, fork, getpid, pipe, read, setpgid, waitpid, write
from typing import Any

from ....wire.blocking import receive, send
from ....wire.frames import FrameReader
from ....wire.messages import (
    DETACH,
    LINK_FD,
    ORDERS_FD,
    TAKE_OVER,
    DetachStandby,
    Forked,
    Region,
    StandbyMade,
    StandbyMoved,
)
from ...linux import kernel
from .. import seeds
from ..commands import programs
from ..questions import new_question_socket
from . import shared_memory
from .handles import OpenFiles

WAITS = ("wait", "wait3", "wait4", "waitpid", "waitid")
_ALL_SIGNALS = _signal.valid_signals()


class ForkSnapshot:
    """What a fork loses or shares, noted just before it."""

    def __init__(self, open_files: OpenFiles, just_flushed: bool) -> None:
        self.has_threads = _thread._count() > 0
        self.files = open_files.snapshot(just_flushed, self.has_threads)
        self.random = random = sys.modules.get("random")
        self.random_state = random.getstate() if random and hasattr(random, "getstate") else None
        self.children = programs.note_children()
        self.shared = shared_memory.note_contents()


class Standby:
    """The interpreter's side of rollback: it forks standbys and marks, and repairs one that wakes."""

    def __init__(self, open_files: OpenFiles) -> None:
        self._open_files = open_files
        self._pid = 0
        self._retired: list[int] = []
        self._statuses: dict[int, int] = {}  # of children that the supervisor killed
        self._wake_report: StandbyMade | None = None  # what waking found, until that is told
        self._owner = getpid()
        for name in WAITS:
            setattr(os, name, self._hidden_from(getattr(os, name)))

    def is_alive(self) -> bool:
        return self._pid != 0 and not _reaped(self._pid, os.WNOHANG)

    def save(self, just_flushed: bool) -> bool:
        """Forks the standby. Returns False here, and True in the standby if it is ever woken."""
        snapshot = ForkSnapshot(self._open_files, just_flushed)
        self._retired = [pid for pid in (*self._retired, self._pid) if pid and not _reaped(pid, os.WNOHANG)]
        try:
            self._pid = fork_quietly()
        except OSError:
            self._pid = -1
        woken = self._pid == 0
        if woken:
            self._wake(snapshot, _sleep(snapshot))
        else:
            self._pid = max(self._pid, 0)
            if self._pid:  # out of reach of a snippet that kills its own group
                setpgid(self._pid, self._pid)
            made = self._wake_report or StandbyMade(pid=0)
            self._wake_report = None
            made.pid = self._pid
            if snapshot.has_threads or (snapshot.files and snapshot.files.channels):
                made.fragile = True
            send(LINK_FD, made)
        return woken

    def mark(self, regions: Sequence[Region]) -> bool:
        """Forks a mark, which forks a standby for each rewind. Returns True in those, once woken."""
        from .pinned import PinnedResources

        snapshot = ForkSnapshot(self._open_files, just_flushed=False)
        pinned = PinnedResources(self._open_files.descriptors(), regions)
        line = new_question_socket()
        try:
            if pid := _fork_orphan():
                send(line, Forked(pid=pid))
                return False
            lost_threads = _sleep(snapshot, line)
            pinned.restore()
            self._wake(snapshot, lost_threads)
            return True
        finally:
            close(line)

    def report_left_out(self, left_out: list[str]) -> None:
        """Adds to what the rollback could not bring back, if this process has just woken."""
        if self._wake_report and left_out:
            self._wake_report.left_out = [*self._wake_report.left_out, *left_out]

    def reap(self, killed: Sequence[int]) -> None:
        """Frees the places of children that the supervisor killed, keeping each status for a later wait."""
        for pid in killed:
            with contextlib.suppress(ChildProcessError):
                if (ended := waitpid(pid, os.WNOHANG))[0]:
                    self._statuses[pid] = ended[1]

    def _wake(self, snapshot: ForkSnapshot, lost_threads: int) -> None:
        self._pid = 0
        self._retired = []
        self._owner = getpid()
        self._wake_report = StandbyMade(pid=0)
        if lost_threads:
            from . import threads

            self._wake_report.is_stranded = threads.recover(lost_threads)
        if snapshot.files:
            self._wake_report.handles = snapshot.files.restore(snapshot.has_threads)
        programs.end_children(snapshot.children)
        if snapshot.shared:
            self.report_left_out(snapshot.shared.restore())
        if snapshot.random and snapshot.random_state:  # fork reseeds it
            seeds.put_back(snapshot.random.setstate, snapshot.random_state)

    def _hidden_from(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a wait so that "any child" never means the standby.

        Moving that costs a fork, so it is lazy.
        """

        def wrapper(*arguments: Any, **options: Any) -> Any:
            pid = arguments[0] if arguments else options.get("pid", 0)
            names_one = wait.__name__ in ("waitpid", "wait4") and pid > 0
            if wait is waitpid and pid in self._statuses:
                return pid, self._statuses.pop(pid)
            if not names_one and getpid() == self._owner:
                while self._retired:
                    _reaped(self._retired.pop(), 0)
                if self._pid:
                    send(LINK_FD, DetachStandby())
                    _reaped(self._pid, 0)
                    self._pid = 0
            return wait(*arguments, **options)

        return wrapper


def fork_quietly() -> int:
    if sys.version_info < (3, 12):
        return fork()
    with warnings.catch_warnings(action="ignore"):  # of threads: this fork is not the snippet's doing
        return fork()


def _fork_orphan() -> int:
    """Forks a child that the supervisor adopts. Returns as `fork` does. Raises OSError."""
    read_end, write_end = pipe()
    try:
        if not (parent := fork_quietly()):
            try:
                if not (pid := fork_quietly()):
                    setpgid(0, 0)
                    return 0
                write(write_end, pid.to_bytes(4))
            except BaseException:
                write(write_end, bytes(4))
            _exit(0)
        _reaped(parent, 0)
        os.set_blocking(read_end, False)
        if not (pid := int.from_bytes(read(read_end, 4))):
            raise BlockingIOError("there is no room for another process")
        return pid
    finally:
        close(read_end)
        close(write_end)


def reap(pid: int) -> int:
    """Waits for a child of the guest's own. Returns its status, or 0 if a snippet's thread took that."""
    try:
        return waitpid(pid, 0)[1]
    except ChildProcessError:
        return 0


def _reaped(pid: int, options: int) -> bool:
    try:
        return waitpid(pid, options)[0] != 0
    except ChildProcessError:
        return True


def _sleep(snapshot: ForkSnapshot, marks_line: int | None = None) -> int:
    """Sleeps until told to take over, or else exits. Returns how many threads the state may have lost."""
    try:
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _ALL_SIGNALS)
        if snapshot.files:
            snapshot.files.release_channels()
        while marks_line is not None and receive(marks_line, FrameReader()):
            try:
                if not (pid := _fork_orphan()):
                    break
            except OSError:
                pid = 0
            send(marks_line, Forked(pid=pid))
        while (order := read(ORDERS_FD, 2)) == DETACH:
            if pid := fork_quietly():
                send(LINK_FD, StandbyMoved(pid=pid))
                break
        if order.startswith(TAKE_OVER):
            kernel.prctl(kernel.PR_SET_PDEATHSIG, _signal.SIGKILL)
            while _signal.sigtimedwait(_ALL_SIGNALS, 0):  # they were meant for the call that was killed
                pass
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
            return order[1]
    except BaseException:
        pass
    _exit(0)
