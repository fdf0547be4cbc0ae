"""A sleeping fork of the interpreter, which takes over if the interpreter must be killed."""

import _signal  # type: ignore[import-not-found]  # `signal` would wrap each number in an enum, in every call
import _thread
import contextlib
import fcntl
import os
import select
import stat
import sys
import warnings
from collections.abc import Callable
from typing import Any

from . import kernel
from .desk import LINK_FD, ORDERS_FD, send

TAKE_OVER, DETACH = b"t", b"d"
_ALL_SIGNALS = _signal.valid_signals()
_fork, _waitpid = os.fork, os.waitpid


class Standby:
    def __init__(self, first_free_fd: int) -> None:
        self._pid = 0
        self._retired: list[int] = []
        self._buried: dict[int, int] = {}
        self._owner = os.getpid()
        self._descriptors = select.poll()
        self._candidates = frozenset(range(first_free_fd, 128))
        for fd in self._candidates:
            self._descriptors.register(fd, 0)
        for name in ("wait", "wait3", "wait4", "waitpid", "waitid"):
            if hasattr(os, name):
                setattr(os, name, self._hidden_from(getattr(os, name)))

    def save(self) -> bool:
        """Forks the standby. Returns False here, and True in the standby if it is ever woken."""
        self._retired = [pid for pid in (*self._retired, self._pid) if pid and not _reaped(pid, os.WNOHANG)]
        offsets, channels = self._open_files()
        random = sys.modules.get("random")
        random_state = random.getstate() if random and hasattr(random, "getstate") else None
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _ALL_SIGNALS)
        try:
            self._pid = _fork_quietly() if kernel.LINUX else -1
        except OSError:
            self._pid = -1
        woken = self._pid == 0
        if woken:
            _sleep(channels)
            self._retired, self._owner = [], os.getpid()
            for fd, offset in offsets.items():
                with contextlib.suppress(OSError):  # closed by the fork, as matplotlib's fonts are
                    os.lseek(fd, offset, os.SEEK_SET)
            if random and random_state:  # fork reseeds it
                random.setstate(random_state)
        else:
            self._pid = max(self._pid, 0)
            if self._pid:  # out of reach of a snippet that kills its own group
                os.setpgid(self._pid, self._pid)
            send(LINK_FD, {"op": "standby", "pid": self._pid, "fragile": bool(channels or _thread._count())})
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        return woken

    def bury(self, killed: list[int]) -> None:
        """Frees the places of children that the supervisor killed, keeping each status for a later wait."""
        for pid in killed:
            with contextlib.suppress(ChildProcessError):
                if (ended := _waitpid(pid, os.WNOHANG))[0]:
                    self._buried[pid] = ended[1]

    def _open_files(self) -> tuple[dict[int, int], list[int]]:
        """Where each file that is being read stands, and which descriptors are pipes or sockets."""
        closed = []
        with contextlib.suppress(OSError):  # only a short cut, which a low limit on open files forbids
            closed = [fd for fd, events in self._descriptors.poll(0) if events & select.POLLNVAL]
        offsets, channels = {}, []
        for fd in self._candidates.difference(closed):
            with contextlib.suppress(OSError):
                mode = os.fstat(fd).st_mode
                if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
                    channels.append(fd)
                elif stat.S_ISREG(mode) and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                    offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)
        return offsets, channels

    def _hidden_from(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        """A wait for "any child" must not see the standby. Moving it costs a fork, so it is done on need."""

        def wrapper(*arguments: Any, **options: Any) -> Any:
            pid = arguments[0] if arguments else options.get("pid", 0)
            names_one = wait.__name__ in ("waitpid", "wait4") and pid > 0
            if wait is _waitpid and pid in self._buried:
                return pid, self._buried.pop(pid)
            if not names_one and os.getpid() == self._owner:
                while self._retired:
                    _reaped(self._retired.pop(), 0)
                if self._pid:
                    send(LINK_FD, {"op": "detach"})
                    _reaped(self._pid, 0)
                    self._pid = 0
            return wait(*arguments, **options)

        return wrapper


def _fork_quietly() -> int:
    if sys.version_info < (3, 12):
        return _fork()
    with warnings.catch_warnings(action="ignore"):  # of threads: this fork is not the snippet's doing
        return _fork()


def _reaped(pid: int, options: int) -> bool:
    try:
        return _waitpid(pid, options)[0] != 0
    except ChildProcessError:
        return True


def _sleep(channels: list[int]) -> None:
    try:
        for fd in channels:  # a copy held here would keep the other end from ever seeing it close
            useless = os.open("/", os.O_PATH)
            os.dup2(useless, fd, inheritable=False)
            os.close(useless)
        while (order := os.read(ORDERS_FD, 1)) == DETACH:
            if pid := _fork_quietly():
                send(LINK_FD, {"op": "standby", "pid": pid})
                break
        if order == TAKE_OVER:
            kernel.prctl(kernel.PR_SET_PDEATHSIG, _signal.SIGKILL)
            return
    except BaseException:
        pass
    os._exit(0)
