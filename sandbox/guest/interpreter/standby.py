"""A sleeping fork of the interpreter, which takes over if the interpreter must be killed."""

import _signal  # type: ignore[import-not-found]  # `signal` would wrap each number in an enum, in every call
import _thread
import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from os import _exit, fork, getpid, read, setpgid, waitpid
from typing import Any

from ...wire.messages import (
    DETACH,
    LINK_FD,
    ORDERS_FD,
    TAKE_OVER,
    DetachStandby,
    Handle,
    StandbyMade,
    StandbyMoved,
)
from ..linux import kernel
from .handles import OpenFiles, Snapshot
from .link import send

_ALL_SIGNALS = _signal.valid_signals()


class Standby:
    def __init__(self, open_files: OpenFiles) -> None:
        self._open_files = open_files
        self._pid = 0
        self._retired: list[int] = []
        self._statuses: dict[int, int] = {}  # of children that the supervisor killed
        self._handles: list[Handle] = []  # what waking did to open files, until that is told
        self._owner = getpid()
        for name in ("wait", "wait3", "wait4", "waitpid", "waitid"):
            setattr(os, name, self._hidden_from(getattr(os, name)))

    def save(self, just_flushed: bool) -> bool:
        """Forks the standby. Returns False here, and True in the standby if it is ever woken."""
        self._retired = [pid for pid in (*self._retired, self._pid) if pid and not _reaped(pid, os.WNOHANG)]
        has_threads = _thread._count() > 0
        snapshot = self._open_files.snapshot(nothing_ran=just_flushed and not has_threads)
        random = sys.modules.get("random")
        random_state = random.getstate() if random and hasattr(random, "getstate") else None
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _ALL_SIGNALS)
        try:
            self._pid = _fork_quietly()
        except OSError:
            self._pid = -1
        woken = self._pid == 0
        if woken:
            _sleep(snapshot)
            self._retired, self._owner = [], getpid()
            self._handles = snapshot.restore(has_threads) if snapshot else []
            if random and random_state:  # fork reseeds it
                random.setstate(random_state)
        else:
            self._pid = max(self._pid, 0)
            if self._pid:  # out of reach of a snippet that kills its own group
                setpgid(self._pid, self._pid)
            made = StandbyMade(pid=self._pid)
            if (fragile := has_threads or bool(snapshot and snapshot.channels)) or self._handles:
                made.fragile, made.handles = fragile, self._handles
                self._handles = []
            send(LINK_FD, made)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        return woken

    def reap(self, killed: Sequence[int]) -> None:
        """Frees the places of children that the supervisor killed, keeping each status for a later wait."""
        for pid in killed:
            with contextlib.suppress(ChildProcessError):
                if (ended := waitpid(pid, os.WNOHANG))[0]:
                    self._statuses[pid] = ended[1]

    def _hidden_from(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        """A wait for "any child" must not see the standby. Moving it costs a fork, so it is done on need."""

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


def _fork_quietly() -> int:
    if sys.version_info < (3, 12):
        return fork()
    with warnings.catch_warnings(action="ignore"):  # of threads: this fork is not the snippet's doing
        return fork()


def _reaped(pid: int, options: int) -> bool:
    try:
        return waitpid(pid, options)[0] != 0
    except ChildProcessError:
        return True


def _sleep(snapshot: Snapshot | None) -> None:
    try:
        if snapshot:
            snapshot.release_channels()
        while (order := read(ORDERS_FD, 1)) == DETACH:
            if pid := _fork_quietly():
                send(LINK_FD, StandbyMoved(pid=pid))
                break
        if order == TAKE_OVER:
            kernel.prctl(kernel.PR_SET_PDEATHSIG, _signal.SIGKILL)
            return
    except BaseException:
        pass
    _exit(0)
