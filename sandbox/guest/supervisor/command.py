"""One run of the terminal: bash, its input, its questions to the host, and the state that it ends in."""

import _socket
import contextlib
import errno
import functools
import os
import select
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...wire.messages import (
    MAX_RUNNING_JOBS,
    Allowed,
    CallEnded,
    CheckCommand,
    Finished,
    GuestConfig,
    Message,
    Refused,
    RunShell,
    TerminalState,
)
from ..libraries import CANNOT_INSTALL, live_folder, live_variables
from ..linux import bash
from . import shell_state
from .calls import CallRunner, Check
from .capture import Capture
from .loop import Loop
from .starter import encode_command

if TYPE_CHECKING:
    from .jobs import Jobs, RunningJob

_REPORT_FD = 200  # in bash, clear of those that scripts and programs pick; the questions' follow it
_CHUNK = 1 << 16
_STRAGGLER_SECONDS = 0.1  # for a program's helpers to follow it, before they count as a job
_TOO_MANY_JOBS = f"{MAX_RUNNING_JOBS} jobs are running, which is the most. End one first."
# On one line, so that bash's line numbers stay the script's.
_CD = (
    'cd() { local from=$PWD; builtin cd "${@:-$WORKSPACE}" || return; '
    'case $PWD/ in "$WORKSPACE"/*|"$TMPDIR"/*) return; esac; builtin cd "$from"; '
    'echo "cd: $*: outside the workspace, $WORKSPACE" >&2; return 1; }; '
)
# These read files of the host's, which some backends close.
_STAND_INS = (
    'whoami() { command whoami "$@" 2>/dev/null || echo "$USER"; }; '
    'df() { if { : </proc/mounts; } 2>&-; then command df "$@"; else command df "$@" .; fi; }; '
)
# For the whole shell. They run, since installing from a file may work.
_INSTALLING = ("pip", "pip3", "uv", "conda", "apt", "apt-get")
_INSTALLERS = (
    '__install() { PIP_RETRIES=0 command "$@" && return; local status=$?; '
    "[[ ${2-} == install || ${3-} == install ]] && "
    f'echo {bash.quote(CANNOT_INSTALL)} >&2; return "$status"; }}; '
) + "".join(f'{name}() {{ __install {name} "$@"; }}; ' for name in _INSTALLING)
# For the whole shell while there are jobs, which a new bash knows nothing of.
_ABOUT_JOBS = (
    "job() { echo 'Write `jobs`, or `job read N`, `job wait N` or `job kill N`, alone in a call.' >&2; "
    'return 2; }; kill() { builtin kill "$@" && return; [[ $1 == -0 ]] || job; return 1; }; '
)


def _pythons_that_find(folder: str) -> str:
    """Returns bash after which Python imports from the folder, even if the script sets PYTHONPATH anew."""
    path = "PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}" + bash.quote(folder)
    return "".join(
        f'{name}() {{ {path} command {name} "$@"; }}; ' for name in ("python", "python3", "pytest")
    )


@functools.cache
def _own_environment() -> dict[str, str]:
    """Returns the guest's environment. It is cached, as `os.environ` decodes all of it at each reading."""
    return dict(os.environ)


class Command:
    """One run of bash, with the pipes and sockets that it needs. Closing it closes `output` too."""

    def __init__(
        self, loop: Loop, config: GuestConfig, calls: CallRunner, request: RunShell, output: list[Capture]
    ) -> None:
        self._loop = loop
        self._config = config
        self._calls = calls
        self._request = request
        self.output = output
        self._closers: list[Callable[[], object]] = [capture.close for capture in self.output]
        self._report = b""
        self.refusal = ""
        self._is_over = False
        self._input: int | None = None  # our end of a job's
        self._ask_host: Callable[[CheckCommand, Callable[[Message], None]], None] = calls.ask_host
        self.job: RunningJob | None = None  # what it has become; the job's end closes it

    def start(self, state: TerminalState, jobs: "Jobs") -> CallEnded:
        """Starts the script from `state` as a job, whose two streams of output share a pipe."""
        request = self._request
        starter = self._calls.starter
        if not jobs.has_room:
            return self._calls.report(Finished(status="error", hint=_TOO_MANY_JOBS), None, [])
        self._ask_host = functools.partial(jobs.check, request.job)
        theirs, self._input = os.pipe()
        try:
            os.set_blocking(self._input, False)
            fds = {0: theirs, 1: self.output[0].write_fd, 2: self.output[0].write_fd}
            if request.checks_later:
                fds.update(enumerate(self._serve_questions(), start=_REPORT_FD + 1))
            command_fd = self._feed(self._encode(state, list(fds)))
            stop = self._calls.begin_job(lambda: starter.start(command_fd, list(fds.values()), 0))
        finally:
            os.close(theirs)
        if not stop:
            self._become_job(jobs)
        return self._calls.report(Finished(), stop, [])

    def run(
        self, state: TerminalState, check: Check | None = None, jobs: Callable[[], "Jobs"] | None = None
    ) -> tuple[CallEnded, TerminalState]:
        """Runs the script from `state`. Returns how it ended, and the terminal's new state.

        With `jobs`, whatever the whole shell leaves running becomes a job.
        """
        request = self._request
        jobs = jobs if request.trust == "all" else None
        starter = self._calls.starter
        # By their numbers in bash.
        fds = {number: capture.write_fd for number, capture in enumerate(self.output, start=1)}
        if request.payload:
            fds[0] = self._feed(request.payload)
        if request.checks_later:
            fds.update(enumerate(self._serve_questions(), start=_REPORT_FD + 1))
        report = None
        if not request.is_one_off and shell_state.may_change(request, state, self._config):
            report, fds[_REPORT_FD] = self._listen_for_report()
        command_fd = self._feed(self._encode(state, list(fds)))

        def read_the_report() -> None:
            while report and not self.job and self._read_report(report):
                pass

        def exit_code() -> int | None:
            if starter.has_left_some and jobs and jobs().has_room:
                read_the_report()  # now, as the job's end closes its socket
                self._become_job(jobs())
            return starter.exit_code()

        code, stop = self._calls.in_new_process(
            request,
            lambda: starter.start(command_fd, list(fds.values()), len(request.payload)),
            exit_code,
            check,
        )
        if (job := self.job) and jobs and "&" not in request.label:
            self._loop.until(lambda: job.has_ended, _STRAGGLER_SECONDS)
            if job.status.ending == "exited":
                jobs().forget(job)
        read_the_report()
        code = 128 - code if code and code < 0 else code
        finished = Finished(status="error" if code else "ok", exit_code=code)
        if self.refusal:
            hint = f"Refused, so the script stopped there; what came before had run: {self.refusal}"
            finished = Finished(status="denied", hint=hint)
        elif self._report:
            state, finished.hint = shell_state.read(self._report, state, self._config, self._request.trust)
        if starter.has_left_some and jobs and not stop:
            finished.status = "error"
            finished.hint = f"What the command left running was killed: {_TOO_MANY_JOBS}"
        self._is_over = True
        return self._calls.report(finished, stop, self.output, is_last=not job or job.has_ended), state

    def write_input(self, data: bytes) -> int:
        """Writes as much to a job's input as fits. Raises OSError."""
        if self._input is None:
            raise OSError(errno.EPIPE, "The job has ended, or its input is closed")
        try:
            return os.write(self._input, data)
        except BlockingIOError:
            return 0

    def close_input(self) -> None:
        if self._input is not None:
            os.close(self._input)
            self._input = None

    def _become_job(self, jobs: "Jobs") -> None:
        for capture in self.output:
            capture.mute()
        self.job = jobs.add(self._request, self._calls.starter.hand_over(), self)

    def close(self) -> None:
        self.close_input()
        self._is_over = True
        while self._closers:
            self._closers.pop()()

    def _watch(self, fd: int, handler: Callable[[], object], events: int = select.POLLIN) -> None:
        self._loop.watch(fd, lambda _: handler(), events)
        self._closers.append(lambda: self._loop.forget(fd))

    def _listen_for_report(self) -> tuple[_socket.socket, int]:
        report, theirs = _socket.socketpair()
        report.setblocking(False)
        self._closers += [report.close, theirs.close]
        self._watch(report.fileno(), lambda: self._read_report(report))
        return report, theirs.fileno()

    def _read_report(self, socket: _socket.socket) -> bool:
        try:
            data = socket.recv(_CHUNK)
        except BlockingIOError:
            return False
        if len(self._report) < shell_state.MAX_REPORT_BYTES:
            self._report += data
        return bool(data)

    def _feed(self, data: bytes) -> int:
        """Returns a pipe from which `data` can be read."""
        theirs, ours = os.pipe()
        os.set_blocking(ours, False)
        rest = memoryview(data)
        still_open = [ours]

        def end() -> None:
            if still_open:
                self._loop.close(still_open.pop())

        def write() -> None:
            nonlocal rest
            with contextlib.suppress(BlockingIOError):
                rest = rest[os.write(ours, rest[:_CHUNK]) :]
            if not rest:
                end()

        self._loop.watch(ours, lambda _: write(), select.POLLOUT)
        self._closers += [lambda: os.close(theirs), end]
        write()
        return theirs

    def _serve_questions(self) -> list[int]:
        """Relays the script's checks of its programs to the host. Returns the descriptors for bash."""
        questions = bash.CheckSockets()
        socket = questions.ours
        unsent = b""
        socket.setblocking(False)
        self._closers.append(questions.close)

        def hear() -> None:
            data = socket.recv(_CHUNK)
            if self.refusal:  # bash must finish its question before it reads the answer
                return
            question = questions.hear(data)
            if isinstance(question, CheckCommand):
                self._loop.forget(socket.fileno())  # one at a time
                self._ask_host(question, answer)
            elif question:
                answer(question)

        def answer(message: Message) -> None:
            nonlocal unsent
            if not self._is_over:
                if not isinstance(message, Allowed):
                    self.refusal = message.reason if isinstance(message, Refused) else "No answer came."
                unsent = questions.reply(message)
                send()

        def send() -> None:
            nonlocal unsent
            with contextlib.suppress(BlockingIOError):
                unsent = unsent[socket.send(unsent) :]
            step, events = (send, select.POLLOUT) if unsent else (hear, select.POLLIN)
            self._loop.watch(socket.fileno(), lambda _: step(), events)

        self._watch(socket.fileno(), hear)
        return [each.fileno() for each in questions.theirs]

    def _encode(self, state: TerminalState, numbers: list[int]) -> bytes:
        request = self._request
        workspace = self._config.workspace
        prelude = _STAND_INS + (_INSTALLERS if request.trust == "all" else _CD)
        if request.trust == "all" and self._calls.children.keepers:
            prelude += _ABOUT_JOBS
        if request.checks_later:
            prelude += bash.CheckSockets.prelude(*range(_REPORT_FD + 1, _REPORT_FD + 4))
        if _REPORT_FD in numbers:
            prelude += shell_state.reporter(request.trust, _REPORT_FD)
        live = live_folder(self._config.writable)
        # In the background a function is a process of its own, which `$!` and `kill` would take for Python.
        manages_processes = any(word in request.script for word in ("$!", "kill "))
        if "PYTHONPATH=" in request.script and not manages_processes and os.path.exists(live):
            prelude += _pythons_that_find(live)
        if request.trust == "all":
            state = shell_state.with_packages(state, live)
        restore, values = shell_state.restore(state, request.trust)
        script = prelude + restore + request.script
        folder = shell_state.folder_of(state, self._config)
        own = _own_environment()
        # The folder is writable, so under a policy no program's name may lead there.
        own = own | live_variables(live, own, request.trust == "all")
        environment = {**own, "PWD": folder, "WORKSPACE": workspace}  # bash drops a PWD that is not so
        arguments, environment = bash.command_line(script, environment, request.trust, own)
        if request.job or "&" in request.label:  # or a server's first words would come only with its end
            environment["PYTHONUNBUFFERED"] = "1"
        return encode_command([*arguments, *values], environment, [folder, workspace], numbers)
