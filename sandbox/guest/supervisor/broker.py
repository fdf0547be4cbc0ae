"""Decides the system calls that a filter cannot: forks, signals, and changes to a file's mode or times.

This is what holds the process limit without a cgroup, for root too, and what lets `chmod` work in the
workspace while it fails everywhere else.
"""

import contextlib
import errno
import os
import select
import stat
import struct
from collections.abc import Callable, Collection, Sequence

from ..linux import kernel, processes, procfs, seccomp, syscalls
from .loop import Loop
from .notifications import Notification

_FORKS = ("clone", "fork", "vfork")
_SIGNALS = ("kill", "tgkill", "tkill")
_FILE_CHANGES = ("chmod", "fchmod", "fchmodat", "utimensat", "truncate")  # Landlock does not cover these
_SA_RESTART = 0x10000000
_AT_FLAGS = 8  # in the kernel's struct sigaction


def brokered_calls(hides_paths: bool) -> frozenset[str]:
    calls = frozenset([*_FORKS, *_SIGNALS, *_FILE_CHANGES, "rt_sigaction"])
    if hides_paths:
        from . import visible_paths

        return calls.union(visible_paths.CALLS)
    return calls


class Broker:
    """Answers the system calls that seccomp hands over. With `visible`, other paths look absent."""

    def __init__(
        self, loop: Loop, writable: Sequence[str], may_fork: Callable[[], bool], visible: Sequence[str] | None
    ) -> None:
        self._loop = loop
        self._writable = writable
        self._may_fork = may_fork
        self.on_network_call: Callable[[str, Notification], None] | None = None  # it answers, now or later
        self.keepers: Collection[int] = ()  # of the jobs
        self._visible = None
        if visible is not None:
            from . import visible_paths

            self._visible = visible_paths.VisiblePaths(visible)

    def serve(self, listener: int) -> None:
        self._loop.watch(listener, lambda events: self._answer(listener, events))

    def _answer(self, listener: int, events: int) -> None:
        if not events & select.POLLIN:
            return self._loop.close(listener)
        with contextlib.suppress(OSError):  # the caller may be gone by now
            call = Notification(listener)
            result = None
            error = 0
            try:
                name = syscalls.names()[call.number]
                if self.on_network_call and name in seccomp.NETWORK_CALLS:
                    return self.on_network_call(name, call)
                result = self._decide(name, call)
            except OSError as refusal:
                error = refusal.errno or errno.EPERM
            except (OverflowError, ValueError):
                error = errno.EFAULT
            call.answer(result, error)

    def _decide(self, name: str, call: Notification) -> int | None:
        """Returns the call's result, or None to let the kernel go on. Raises OSError to fail it."""
        if name in _FORKS:
            if not self._may_fork():
                raise OSError(errno.EAGAIN, "")
        elif name in _SIGNALS:
            if not _is_ours(name, call.caller, call.int_at(0)):
                raise OSError(errno.ESRCH, "")
            if name == "kill" and self._is_a_jobs(target := call.int_at(0)):
                os.kill(target, call.int_at(1))  # Landlock lets no signal pass from one command to another
                return 0
        elif name in _FILE_CHANGES:
            # Done here on the caller's behalf: it could swap the path between our check and its call.
            self._change_file(name, call)
            return 0
        elif name == "rt_sigaction":
            with contextlib.suppress(OSError, OverflowError, struct.error):  # the kernel judges the call
                _have_dash_restart_calls(call)
        elif self._visible:
            return self._visible.decide(name, call)
        return None

    def _is_a_jobs(self, target: int) -> bool:
        found = (each for keeper in self.keepers for each in processes.descendants(keeper))
        return any(target in (each.pid, -each.group) for each in found)

    def _change_file(self, name: str, call: Notification) -> None:
        if name == "fchmod":
            folder = call.int_at(0)
            path = ""
            value = call.arguments[1]
        elif name in ("chmod", "truncate"):
            folder = kernel.AT_FDCWD
            path = call.path_at(0)
            value = call.arguments[1]
        else:
            folder = call.int_at(0)
            path = call.path_at(1)
            value = call.arguments[2]
        follow = name != "utimensat" or not path or not call.arguments[3] & kernel.AT_SYMLINK_NOFOLLOW
        if self._visible:
            self._visible.resolve(call, folder, path, follow)
        if path.startswith(("/proc/self/fd/", "/dev/fd/")):  # the caller's, and not ours
            path = f"{procfs.root}/{call.caller}/fd/{path.partition('/fd/')[2]}"
        start = call.link_to(folder)
        fd = os.open(
            os.path.join(start, path) if path else start, os.O_PATH | (0 if follow else os.O_NOFOLLOW)
        )
        try:
            pinned = f"/dev/fd/{fd}"
            if not any(f"{os.readlink(pinned)}/".startswith(f"{root}/") for root in self._writable):
                raise OSError(errno.EPERM, "")
            if name == "utimensat":
                times = call.read(value, 32).ljust(32, b"\0") if value else None
                kernel.call("utimensat", kernel.AT_FDCWD, pinned.encode(), times, 0)
            elif name == "truncate":
                os.truncate(pinned, value)
            else:  # a folder stays open to its owner, or it could hide files from the disk limit
                os.chmod(pinned, value & 0o777 | (0o500 if stat.S_ISDIR(os.fstat(fd).st_mode) else 0))
        finally:
            os.close(fd)


def _have_dash_restart_calls(call: Notification) -> None:
    """Adds SA_RESTART to the handler for SIGCHLD that dash, the usual `sh`, is about to set.

    A signal ends the wait for our answer, and without that flag the call fails with EINTR, as no real fork
    does. Nothing in dash needs a call to be cut short by SIGCHLD. Other programs may, and are left alone.
    """
    if os.path.basename(os.readlink(f"{procfs.root}/{call.caller}/exe")) == "dash":
        address = call.arguments[1] + _AT_FLAGS
        (flags,) = struct.unpack("Q", call.read(address, 8))
        call.write_word(address, flags | _SA_RESTART)


def _is_ours(name: str, caller: int, target: int) -> bool:
    if name == "tkill":
        return target == caller
    if target == 0:  # the caller's own group, which is in a session of the sandbox's own
        return True
    return any(target in (process.pid, -process.group) for process in processes.descendants(os.getpid()))
