"""Starting processes under the lock, and ending them."""

import _socket
import contextlib
import fcntl
import os
import resource
import signal
import struct
import sys
import time
from collections.abc import Callable, Container
from typing import NoReturn

from . import kernel, landlock, processes, seccomp
from .broker import Broker
from .frames import Message
from .loop import Loop

_MOST_OPEN_FILES = 1024


def send_fd(socket: _socket.socket, fd: int) -> None:
    socket.sendmsg([b"f"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", fd))])


def receive_fd(socket: _socket.socket) -> int | None:
    _, extras, _, _ = socket.recvmsg(1, _socket.CMSG_SPACE(4))
    return struct.unpack("i", extras[0][2])[0] if extras else None


class Children:
    """Creating one also hardens the supervisor, which becomes the parent of every orphan."""

    def __init__(self, loop: Loop, config: Message, may_fork: Callable[[], bool]) -> None:
        self._config = config
        self._exits: dict[int, int | None] = {}
        self._filter = b""
        if config["socket_families"] is not None:
            self._filter = seccomp.build(config["socket_families"], config["brokered"])
        self._broker = Broker(loop, config["writable"], may_fork) if config["brokered"] else None
        self._harden_supervisor()
        wake_up, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)

        def child_ended(events: int) -> None:
            os.read(wake_up, 4096)
            self._reap()

        loop.watch(wake_up, child_ended)

    def spawn(self, run: Callable[[], object], fds: list[int]) -> int:
        """Calls `run` in a locked child, whose descriptors from 1 up are `fds` and no others."""
        ours, theirs = _socket.socketpair()
        pid = os.fork()
        if pid == 0:
            self._become_child(run, fds, theirs)
        theirs.close()
        if (listener := receive_fd(ours)) is not None and self._broker:
            self._broker.serve(listener)
        ours.close()
        self.follow(pid)
        return pid

    def follow(self, pid: int) -> None:
        self._exits[pid] = None

    def exit_code(self, pid: int) -> int | None:
        return self._exits[pid]

    def forget(self, pid: int) -> None:
        del self._exits[pid]

    def kill(self, spare: Container[int] = (), spare_with_children: Container[int] = ()) -> set[int]:
        """Ends every other process, or else the sandbox. Returns those that a spared parent must reap."""
        if not kernel.LINUX:  # no /proc: the most that can be done is to end each child's group
            processes.kill(-pid for pid, code in self._exits.items() if code is None and pid not in spare)
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            found = processes.descendants(os.getpid(), spare_with_children)
            # A dead child of ours may have forked after the search passed it, so look again.
            victims = [p.pid for p in found if p.pid not in spare and (p.alive or p.parent == os.getpid())]
            processes.kill(victims)
            self._reap()
            if not victims:
                return {process.pid for process in found if process.pid not in spare}
            time.sleep(0.0005)
        sys.exit("the sandbox's processes could not be stopped")

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._exits:
                    self._exits[ended[0]] = os.waitstatus_to_exitcode(ended[1])

    def _file_rules(self) -> list[tuple[str, int]]:
        return [
            *((path, landlock.READ) for path in self._config["readable"]),
            *((path, landlock.WRITE) for path in self._config["writable"]),
            *((f"/dev/{name}", landlock.DEVICE) for name in ("null", "zero", "random", "urandom")),
        ]

    def _harden_supervisor(self) -> None:
        kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
        kernel.prctl(kernel.PR_SET_DUMPABLE, 0)  # closes our memory and descriptors to the children
        kernel.drop_privileges()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (self._config["disk_backstop"],) * 2)
        if self._config["readable"] is not None:
            rules = [*self._file_rules(), ("/proc", landlock.READ)]
            if own := self._config["own_folder"]:
                rules += [(own, landlock.WRITE), (os.path.dirname(own), landlock.REMOVE_DIR)]
            landlock.restrict(rules)

    def _become_child(self, run: Callable[[], object], fds: list[int], parent: _socket.socket) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.setsid()
            kernel.prctl(kernel.PR_SET_DUMPABLE, 1)  # or the supervisor could not measure us
            kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
            with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
                score.write("500")  # the kernel must pick us before the supervisor
            if self._config["readable"] is not None:
                landlock.restrict(self._file_rules())
            else:
                landlock.scope_signals()
            if self._filter:
                listener = seccomp.install(self._filter, bool(self._broker))
                if self._broker:
                    send_fd(parent, listener)
            # Moved out of the way first, since a wanted number may be in use by another of them.
            wanted = [os.open(os.devnull, os.O_RDONLY), *fds]
            for target, fd in enumerate([fcntl.fcntl(fd, fcntl.F_DUPFD, len(wanted)) for fd in wanted]):
                os.dup2(fd, target)
            os.closerange(len(wanted), os.sysconf("SC_OPEN_MAX"))
            # Pipes and sockets take kernel memory, which only a cgroup can count.
            most = min(_MOST_OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            run()
        except BaseException as error:
            os.write(2, f"sandcell: {error!r}\n".encode())
        finally:
            os._exit(126)
