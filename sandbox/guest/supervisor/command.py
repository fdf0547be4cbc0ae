"""One run of the terminal: bash, its input, its questions to the host, and the state that it ends in."""

import _socket
import contextlib
import functools
import os
import select
from collections.abc import Callable

from ...wire.messages import (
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

_REPORT_FD = 200  # in bash, clear of those that scripts and programs pick; the questions' follow it
_CHUNK = 1 << 16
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
        self._output = output
        self._closers: list[Callable[[], object]] = [capture.close for capture in self._output]
        self._report = b""
        self._refusal = ""
        self._is_over = False

    def run(self, state: TerminalState, check: Check | None = None) -> tuple[CallEnded, TerminalState]:
        """Runs the script from `state`. Returns how it ended, and the terminal's new state."""
        request = self._request
        starter = self._calls.starter
        # By their numbers in bash.
        fds = {number: capture.write_fd for number, capture in enumerate(self._output, start=1)}
        if request.payload:
            fds[0] = self._feed(request.payload)
        if request.checks_later:
            fds.update(enumerate(self._serve_questions(), start=_REPORT_FD + 1))
        report = None
        if shell_state.may_change(request, state, self._config):
            report, fds[_REPORT_FD] = self._listen_for_report()
        command_fd = self._feed(self._encode(state, list(fds)))
        code, stop = self._calls.in_new_process(
            request,
            lambda: starter.start(command_fd, list(fds.values()), len(request.payload)),
            starter.exit_code,
            check,
        )
        while report and self._read_report(report):
            pass
        code = 128 - code if code and code < 0 else code
        finished = Finished(status="error" if code else "ok", exit_code=code)
        if self._refusal:
            hint = f"Refused, so the script stopped there; what came before had run: {self._refusal}"
            finished = Finished(status="denied", hint=hint)
        elif self._report:
            state, finished.hint = shell_state.read(self._report, state, self._config, self._request.trust)
        self._is_over = True
        return self._calls.report(finished, stop, self._output), state

    def close(self) -> None:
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
            if self._refusal:  # bash must finish its question before it reads the answer
                return
            question = questions.hear(data)
            if isinstance(question, CheckCommand):
                self._loop.forget(socket.fileno())  # one at a time
                self._calls.ask_host(question, answer)
            elif question:
                answer(question)

        def answer(message: Message) -> None:
            nonlocal unsent
            if not self._is_over:
                if not isinstance(message, Allowed):
                    self._refusal = message.reason if isinstance(message, Refused) else "No answer came."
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
        if request.checks_later:
            prelude += bash.CheckSockets.prelude(*range(_REPORT_FD + 1, _REPORT_FD + 4))
        if _REPORT_FD in numbers:
            prelude += shell_state.reporter(request.trust, _REPORT_FD)
        restore, values = shell_state.restore(state, request.trust)
        script = prelude + restore + request.script
        folder = shell_state.folder_of(state, self._config)
        own = _own_environment()
        # The folder is writable, so under a policy no program's name may lead there.
        own = own | live_variables(live_folder(self._config.writable), own, request.trust == "all")
        environment = {**own, "PWD": folder, "WORKSPACE": workspace}  # bash drops a PWD that is not so
        arguments, environment = bash.command_line(script, environment, request.trust, own)
        return encode_command([*arguments, *values], environment, [folder, workspace], numbers)
