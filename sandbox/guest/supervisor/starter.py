"""Starts commands from one small locked process, which sleeps between them.

Forking the supervisor and locking the copy takes three times as long as bash's own start, and longer with
libraries preloaded. So that is done once, and each command inherits the lock through `posix_spawn`, which
copies no memory. The starter has a command's rights and no more, and only tells how a command ended.
If its command becomes a job, it stays with that as the job's keeper, and another takes its place.
"""

import _socket
import contextlib
import functools
import gc
import marshal
import os
import signal
import struct
from collections.abc import Callable, Sequence

from ..linux import kernel, processes
from .children import Children
from .loop import Loop
from .usage import UsageMeter

_LINE_FD = 3  # in the starter
_MAX_FDS = 8
_LARGE_INPUT = 1 << 20
# The exit code, a note, microseconds of processor time, kilobytes, and whether the command has left
# processes running. Their own end is then told next.
_ENDING = struct.Struct("hBQQ?")
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def encode_command(
    arguments: list[str], environment: dict[str, str], folders: list[str], numbers: list[int]
) -> bytes:
    """Encodes a program for the starter, to run in the first of `folders` that it can enter.

    `numbers` are those that its descriptors are to have.
    """
    return marshal.dumps((arguments, environment, folders, numbers))


class Keeper:
    """The supervisor's handle on a starter that holds a job."""

    def __init__(self, loop: Loop, pid: int, line: _socket.socket) -> None:
        self._loop = loop
        self.pid = pid
        self._line = line

    def listen(self, on_end: Callable[[int | None], None], waits_for_all: bool) -> None:
        """Has `on_end` given the exit code, or None if the keeper is killed.

        With `waits_for_all`, the end comes only once all that the command has left running has ended too.
        """
        first_failure = 0

        def hear(events: int) -> None:
            nonlocal first_failure
            if not (end := _read_end(self._line)):
                return on_end(None)
            code, *_, has_left_some = end
            first_failure = first_failure or code
            if not (has_left_some and waits_for_all):
                on_end(first_failure)

        self._loop.watch(self._line.fileno(), hear)

    def close(self) -> None:
        self._loop.forget(self._line.fileno())
        self._line.close()


class Starter:
    """The supervisor's handle on the starter process.

    While that runs a command it is a process like any other, so it ends with a command that is killed.
    It runs `serve`, and has `more_fds` after its line to us.
    """

    def __init__(
        self, loop: Loop, children: Children, meter: UsageMeter, serve: Callable[[], None], *more_fds: int
    ) -> None:
        self._loop = loop
        self._children = children
        self._meter = meter
        self._serve = serve
        self._more_fds = more_fds
        self.note = 0  # what the last command left for us, if it is a kind that can
        self._line: _socket.socket | None = None
        self._pid = 0
        self._is_kept = True
        self._code: int | None = None
        self.has_left_some = False  # the command has ended, and processes of its own run on

    @property
    def pids(self) -> tuple[int, ...]:
        """The starter's pid while it lives, or none."""
        return (self._pid,) if self._pid and self._children.exit_code(self._pid) is None else ()

    def start(self, command_fd: int, fds: Sequence[int], input_size: int) -> None:
        """Starts the encoded command that `command_fd` leads to. Raises what `Children.spawn` does."""
        self._code = None
        self.note = 0
        self.has_left_some = False
        rights = struct.pack(f"{1 + len(fds)}i", command_fd, *fds)
        message = [b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)]
        if self._line and self._pid in self._children.protected:
            self._children.protected.discard(self._pid)
            with contextlib.suppress(OSError):  # it has been killed
                self._line.sendmsg(*message)
                return
        self._is_kept = input_size < _LARGE_INPUT  # a fork would hold on to its copy of that
        self._renew().sendmsg(*message)

    def exit_code(self) -> int | None:
        """Returns the command's exit code, or that of a starter that ended with it; None while it runs."""
        return self._children.exit_code(self._pid) if self._code is None else self._code

    def retire(self) -> None:
        """Ends the starter's process, so that the next command gets a new one."""
        self._children.protected.discard(self._pid)
        processes.kill(self.pids)

    def hand_over(self) -> Keeper:
        """Leaves the starter to its command. The next command gets a new one."""
        assert self._line
        keeper = Keeper(self._loop, self._pid, self._line)
        self._line = None
        self._pid = 0
        self.has_left_some = False
        return keeper

    def _renew(self) -> _socket.socket:
        if self._line:
            self._loop.forget(self._line.fileno())
            self._line.close()
            self._children.forget(self._pid)
        self._line = None
        self._pid = 0
        ours, theirs = _socket.socketpair()
        silence = os.open(os.devnull, os.O_WRONLY)
        try:
            self._pid = self._children.spawn(
                self._serve,
                [silence, silence, theirs.fileno(), *self._more_fds],
                adopts_orphans=self._serve is serve_commands,
            )
        finally:
            theirs.close()
            os.close(silence)
        ours.setblocking(False)
        self._loop.watch(ours.fileno(), lambda _: self._hear(ours))
        self._line = ours
        return ours

    def _hear(self, line: _socket.socket) -> None:
        if not (end := _read_end(line)):
            self._loop.forget(line.fileno())
        elif self._code is None:
            self._code, self.note, microseconds, kilobytes, self.has_left_some = end
            self._meter.add_reaped(microseconds / 1e6, kilobytes << 10)
            if self.has_left_some:  # it ends with them, unless it is handed over
                self._loop.forget(line.fileno())
            elif self._is_kept:
                self._children.protected.update(self.pids)


def _read_end(line: _socket.socket) -> tuple[int, int, int, int, bool] | None:
    said = b""
    with contextlib.suppress(OSError):
        said = line.recv(_ENDING.size)
    return _ENDING.unpack(said) if len(said) == _ENDING.size else None


def open_line() -> _socket.socket:
    """Returns a starter's own end of its line to the supervisor."""
    os.set_inheritable(_LINE_FD, False)
    return _socket.socket(fileno=_LINE_FD)


def receive(line: _socket.socket) -> tuple[bytes, list[int]] | None:
    """Waits for the next encoded command and its descriptors. Returns None once the supervisor is gone."""
    if not (extras := line.recvmsg(1, _socket.CMSG_SPACE(4 * _MAX_FDS), _socket.MSG_CMSG_CLOEXEC)[1]):
        return None
    command_fd, *fds = memoryview(extras[0][2]).cast("i")
    encoded = b"".join(iter(functools.partial(os.read, command_fd, 1 << 16), b""))
    os.close(command_fd)
    return encoded, fds


def await_end(pid: int) -> tuple[int, int, int]:
    """Waits for a child. Returns its exit code, its microseconds of processor time and its peak kilobytes."""
    while (ended := os.wait4(-1, 0))[0] != pid:  # an orphan
        pass
    _, status, usage = ended
    return os.waitstatus_to_exitcode(status), round((usage.ru_utime + usage.ru_stime) * 1e6), usage.ru_maxrss


def report(
    line: _socket.socket, ending: tuple[int, int, int], note: int = 0, has_left_some: bool = False
) -> None:
    code, microseconds, kilobytes = ending
    line.send(_ENDING.pack(code, note, microseconds, kilobytes, has_left_some))


def _reap_orphans(options: int) -> tuple[int, bool]:
    """Returns the first of their exit codes that is not 0, and whether any of them still runs."""
    failure = 0
    try:
        while (ended := os.waitpid(-1, options))[0]:
            failure = failure or os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return failure, False
    return failure, True


def end_with_the_supervisor() -> list[int]:
    """Has this starter end when the supervisor does, with the process group that is put in the list."""
    running: list[int] = []

    def end(number: int, frame: object) -> None:
        with contextlib.suppress(OSError, IndexError):
            os.killpg(running[0], signal.SIGKILL)
        os._exit(128 + number)

    signal.signal(signal.SIGHUP, end)
    kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGHUP)
    return running


def serve_commands() -> None:
    gc.disable()  # the supervisor's garbage has sockets, whose numbers mean others here
    line = open_line()
    running = end_with_the_supervisor()
    while received := receive(line):
        encoded, fds = received
        try:
            running.append(_spawn(fds, *marshal.loads(encoded)))
        except OSError as error:
            words = f"The terminal cannot start bash for this command: {error.strerror}\n"
            os.write(fds[1], words.encode())
        for fd in fds:
            os.close(fd)
        ending = await_end(running[0]) if running else (127, 0, 0)
        failure, has_left_some = _reap_orphans(os.WNOHANG)
        if has_left_some:
            report(line, ending, has_left_some=True)
            ending = _reap_orphans(0)[0] or failure, 0, 0
        running.clear()
        report(line, ending)


def _spawn(
    fds: list[int], arguments: list[str], environment: dict[str, str], folders: list[str], numbers: list[int]
) -> int:
    for folder in folders:
        with contextlib.suppress(OSError, ValueError):
            os.chdir(folder)
            break
    moves = [(os.POSIX_SPAWN_DUP2, fd, number) for fd, number in zip(fds, numbers, strict=True)]
    return os.posix_spawn(
        arguments[0], arguments, environment, file_actions=moves, setpgroup=0, setsigdef=_IGNORED_BY_PYTHON
    )
