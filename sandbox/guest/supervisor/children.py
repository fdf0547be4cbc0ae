"""Starts processes under the lock (Landlock, seccomp and the cgroup), and ends them."""

import _signal as signal  # type: ignore[import-not-found]  # its enums would be more pages to copy in each fork
import _socket
import contextlib
import errno
import fcntl
import os
import resource
import sys
import time
from collections.abc import Callable, Container, Iterable
from typing import NoReturn

from ...wire.messages import FilesystemConfig, GuestConfig
from ..linux import cgroups, descriptors, devices, kernel, landlock, processes, procfs, seccomp
from .broker import Broker, brokered_calls
from .loop import Loop

_KILL_SECONDS = 10
_LOCKED = b"\0"  # a child's first word; any other byte is the number of its error


class StartError(Exception):
    """This machine lacks something that calls need. The message gives the remedy."""


def filter_for(layout: FilesystemConfig, brokered: bool, hide_paths: bool) -> bytes:
    """Returns the seccomp filter. It is cached, so a template builds it once for all its sandboxes."""
    calls = brokered_calls(hide_paths) if brokered else frozenset()
    if brokered and isinstance(layout, GuestConfig) and layout.network:
        calls |= seccomp.NETWORK_CALLS
    return seccomp.build(tuple(layout.socket_families or ()), calls, hide_paths)


class Children:
    """The supervisor's child processes. Creating this hardens the supervisor, which adopts every orphan."""

    def __init__(
        self, loop: Loop, config: GuestConfig, may_fork: Callable[[], bool], shares_host_root: bool
    ) -> None:
        self._config = config
        self._shares_host_root = shares_host_root
        self._exits: dict[int, int | None] = {}
        self.protected: set[int] = set()  # checkpoints' marks, which `kill` passes by
        self.keepers: set[int] = set()  # of jobs, which `kill` passes by with all below them
        self.reaped_seconds = 0.0  # the processor time of all that have ended
        self._filter = b""
        self.broker = None
        hide_paths = shares_host_root and config.readable is not None
        if config.brokered or config.network:
            visible = [path for path, _ in self._file_rules()] if hide_paths else None
            self.broker = Broker(loop, config.writable, may_fork, visible)
            self.broker.keepers = self.keepers
        if config.socket_families is not None:
            self._filter = filter_for(config, config.brokered, hide_paths)
        self._harden_supervisor()
        wake_up, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)

        def child_ended(events: int) -> None:
            os.read(wake_up, 4096)
            self._reap()

        loop.watch(wake_up, child_ended)

    def spawn(self, run: Callable[[], object], fds: list[int], adopts_orphans: bool = False) -> int:
        """Runs `run` in a locked child, whose descriptors from 1 up are `fds` and no others.

        Raises:
            OSError: there is no room for a process.
            StartError: the child could not be locked, and so ran nothing.
        """
        ours, theirs = _socket.socketpair()
        try:
            if (pid := os.fork()) == 0:
                self._become_child(run, fds, theirs, adopts_orphans)
            theirs.close()
            word, listener = descriptors.receive(ours)
        finally:
            ours.close()
            theirs.close()
        if word and word != _LOCKED:
            cause = "another seccomp listener is in force" if word[0] == errno.EBUSY else os.strerror(word[0])
            remedy = "Use the docker backend" + (", with no network." if self._config.network else ".")
            raise StartError(
                f"the kernel would not lock it ({cause}), as happens on gVisor, and on WSL 2 with mirrored "
                f"networking. {remedy}"
            )
        if listener is not None and self.broker:
            self.broker.serve(listener)
        self.follow(pid)
        return pid

    def follow(self, pid: int) -> None:
        self._exits[pid] = None

    def exit_code(self, pid: int) -> int | None:
        return self._exits[pid]

    def forget(self, pid: int) -> None:
        del self._exits[pid]

    def kill(self, spare: Container[int] = (), spare_with_children: Iterable[int] = ()) -> set[int]:
        """Ends every other process, or else the sandbox. Returns those that a spared parent must reap."""
        spare_with_children = self.keepers.union(spare_with_children)
        deadline = time.monotonic() + _KILL_SECONDS
        while time.monotonic() < deadline:
            found = processes.descendants(os.getpid(), spare_with_children)
            # A dead child of ours may have forked after the search passed it, so look again.
            found = [each for each in found if each.pid not in self.protected]
            victims = [p.pid for p in found if p.pid not in spare and (p.alive or p.parent == os.getpid())]
            processes.kill(victims)
            self._reap()
            if not victims:
                return {process.pid for process in found if process.pid not in spare}
            time.sleep(0.0005)
        sys.exit("the sandbox's processes could not be stopped")

    def end_job(self, keeper: int) -> None:
        """Ends a job's keeper and all below it, or else the sandbox."""
        self.keepers.discard(keeper)
        deadline = time.monotonic() + _KILL_SECONDS
        while time.monotonic() < deadline:
            self._reap()
            if self._exits[keeper] is None:  # it goes last, so that no orphan gets away from under it
                found = processes.descendants(keeper)
                victims = [each.pid for each in found if each.alive] or [keeper]
            else:  # a job that has killed its keeper can still be known by its session
                found = processes.descendants(os.getpid(), self.keepers)
                victims = [each.pid for each in found if processes.session_of(each.pid) == keeper]
            if not victims:
                return self.forget(keeper)
            processes.kill(victims)
            time.sleep(0.0005)
        sys.exit("a job's processes could not be stopped")

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                self.reaped_seconds += ended[2].ru_utime + ended[2].ru_stime
                self.protected.discard(ended[0])
                if ended[0] in self._exits:
                    self._exits[ended[0]] = os.waitstatus_to_exitcode(ended[1])

    def _file_rules(self) -> list[tuple[str, int]]:
        return [
            *((path, landlock.READ) for path in self._config.readable or ()),
            *((path, landlock.WRITE) for path in self._config.writable),
            *((path, landlock.DEVICE) for path in devices.NODES),
        ]

    def _harden_supervisor(self) -> None:
        kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
        kernel.prctl(kernel.PR_SET_DUMPABLE, 0)  # closes our memory and descriptors to the children
        kernel.drop_privileges()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (self._config.disk_backstop,) * 2)
        if self._shares_host_root and (own := self._config.own_folder):
            removal = [(own, landlock.WRITE), (os.path.dirname(own), landlock.REMOVE_DIR)]
            landlock.restrict([*self._file_rules(), *removal, ("/proc", landlock.READ | landlock.DEVICE)])

    def _become_child(
        self, run: Callable[[], object], fds: list[int], parent: _socket.socket, adopts_orphans: bool
    ) -> NoReturn:
        try:
            try:
                if adopts_orphans:
                    kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
                self._lock(parent)
            except OSError as error:
                parent.send(bytes([error.errno or errno.EPERM]))
                os._exit(126)
            # Moved out of the way first, since a wanted number may be in use by another of them.
            wanted = [os.open(os.devnull, os.O_RDONLY), *fds]
            for target, fd in enumerate([fcntl.fcntl(fd, fcntl.F_DUPFD, len(wanted)) for fd in wanted]):
                os.dup2(fd, target)
            os.closerange(len(wanted), os.sysconf("SC_OPEN_MAX"))
            # Pipes and sockets take kernel memory, which only a cgroup can count.
            most = min(descriptors.MAX_OPEN, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            run()
        except BaseException as error:
            os.write(2, f"sandcell: {error!r}\n".encode())
        finally:
            os._exit(126)

    def _lock(self, parent: _socket.socket) -> None:
        """Confines this new child for good, and tells its parent that it has."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, lambda number, frame: None)  # it may come before the child is ready
        os.setsid()
        cgroups.join()
        kernel.prctl(kernel.PR_SET_DUMPABLE, 1)  # or the supervisor could not measure us
        kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):
            procfs.write("oom_score_adj", b"500")  # the kernel must pick us before the supervisor
        if self._config.readable is not None:
            landlock.restrict(self._file_rules())
        else:
            landlock.scope_signals()
        listener = None
        if self._config.brokered:
            listener = seccomp.install(self._filter, brokered=True)
        else:
            if self._config.network:  # first, as the other filter allows no further one
                listener = seccomp.install(seccomp.handing_over_network(), brokered=True)
            if self._filter:
                seccomp.install(self._filter, brokered=False)
        if listener is None:
            parent.send(_LOCKED)
        else:
            descriptors.send(parent, listener)
