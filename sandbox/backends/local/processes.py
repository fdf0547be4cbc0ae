"""A guest that is a process of this machine."""

import contextlib
import os
import select
import selectors
import signal
import socket
import subprocess
from collections.abc import Callable

from ... import forks
from ...errors import CannotStart
from ...guest.linux import processes
from ...text import printable
from ...wire.messages import STREAM_WINDOW, GuestConfig
from ..sockets import is_ready, send_all
from . import cgroups


class LocalJail:
    """A guest that is a process on this machine.

    `ended` is a descriptor that `poll` reports, for `events`, once the process has ended.
    """

    def __init__(self, channel: socket.socket, pid: int, ended: int, events: int) -> None:
        self.channel = channel
        self.pid = pid
        channel.settimeout(1)  # so that `send` keeps its deadline before anything is received
        self._ended = select.poll()
        self._ended.register(ended, events)
        self._cgroup: cgroups.Cgroup | None = None

    def confine(self, config: GuestConfig) -> None:
        """Gives it a cgroup, where there is one to give. Raises SandboxError, and is then closed."""
        try:
            if config.network:  # a download then needs fewer switches between the two processes
                self.channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, STREAM_WINDOW)
            with forks.postponed():
                self._cgroup = cgroups.confine(self.channel, config)
        except BaseException:
            self.close()
            raise

    def send(self, data: bytes, seconds: float) -> None:
        send_all(self.channel, data, seconds)

    def send_with_descriptor(self, data: bytes, fd: int, seconds: float) -> None:
        if not is_ready(self.channel, seconds, selectors.EVENT_WRITE):
            raise TimeoutError("the guest stopped reading")
        self.send(data[socket.send_fds(self.channel, [data], [fd]) :], seconds)

    def receive(self, seconds: float) -> bytes:
        self.channel.settimeout(seconds)
        if data := self.channel.recv(1 << 17):
            return data
        raise EOFError("the guest ended")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)  # reaches the guest even if a fork of ours holds a copy
        self.channel.close()
        if not self._ended.poll(2000):
            self._kill()
        if self._cgroup:
            self._cgroup.remove()

    def error_output(self) -> str:
        return ""

    def has_ended(self) -> bool:
        return bool(self._ended.poll(0))

    def _kill(self) -> None:
        processes.kill([self.pid], signal.SIGSTOP)  # it stays the parent of every orphan until they are dead
        for _ in range(1000):
            if not (living := [each.pid for each in processes.descendants(self.pid) if each.alive]):
                break
            processes.kill(living)
        processes.kill([self.pid])
        self._ended.poll(2000)


class ForkedJail(LocalJail):
    """A template's child. `handle` is its pidfd."""

    def __init__(self, channel: socket.socket, pid: int, handle: int) -> None:
        super().__init__(channel, pid, handle, select.POLLIN)
        self.after_close: list[Callable[[], object]] = [lambda: os.close(handle)]  # the last runs first

    def close(self) -> None:
        if self.after_close:
            super().close()
        while self.after_close:
            self.after_close.pop()()


class StartedJail(LocalJail):
    """A guest that is this process's own child. Raises CannotStart."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        self._stderr = b""
        with forks.postponed():  # Popen, too, waits until every copy of a pipe of its own is closed
            ours, theirs = socket.socketpair()
            forks.keep_from_children(ours)
            try:
                # A session of its own: Ctrl-C at the terminal is the host's to pass on.
                self._process = subprocess.Popen(
                    command,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.PIPE,
                    env=environment,
                    cwd="/",
                    start_new_session=True,
                )
            except BaseException as error:
                ours.close()
                if isinstance(error, OSError):
                    raise CannotStart(f"Cannot start {command[0]}: {error.strerror}.") from None
                raise
            finally:
                theirs.close()
        assert self._process.stderr
        super().__init__(ours, self._process.pid, self._process.stderr.fileno(), 0)

    def close(self) -> None:
        if (stderr := self._process.stderr) and not stderr.closed:
            with stderr:
                super().close()
                os.set_blocking(stderr.fileno(), False)
                self._stderr = stderr.read() or b""
            self._process.wait()

    def error_output(self) -> str:
        words = printable(self._stderr.decode(errors="replace").strip().rpartition("\n")[2][:500])
        if words.startswith("bwrap:") and ("permi" in words.lower() or "namespace" in words):
            words += ". This system may not allow user namespaces; see docs/backends.md."
        return words
