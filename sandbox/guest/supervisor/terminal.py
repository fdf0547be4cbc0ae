"""Runs commands, and keeps the folder and the variables from one to the next."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ...wire.messages import MAX_CASE_OUTPUT, CallEnded, Cause, GuestConfig, RunShell, Stop, TerminalState
from .calls import CallRunner
from .capture import WholeCapture
from .loop import Loop

if TYPE_CHECKING:
    from .jobs import Jobs


class Terminal:
    def __init__(
        self, loop: Loop, config: GuestConfig, calls: CallRunner, jobs: Callable[[], "Jobs"]
    ) -> None:
        self._loop = loop
        self._config = config
        self._calls = calls
        self._jobs = jobs
        self.state = TerminalState()  # replaced and never changed, as checkpoints keep it

    def run(self, request: RunShell) -> CallEnded:
        from .command import Command  # a sandbox that runs none starts sooner

        if request.is_one_off and not request.job:
            return self._run_one_off(request)
        command = Command(self._loop, self._config, self._calls, request, self._calls.captures())
        try:
            if request.job:
                return command.start(self.state, self._jobs())
            ended, self.state = command.run(self.state, jobs=self._jobs)
            return ended
        finally:
            if not command.job:
                command.close()

    def _run_one_off(self, request: RunShell) -> CallEnded:
        """Runs a command from a new terminal's state, and gives all of its output as the payload."""
        from .command import Command

        stdout, stderr = (WholeCapture(self._loop, MAX_CASE_OUTPUT) for _ in range(2))

        def check() -> Cause | None:
            return "output" if stdout.size + stderr.size > MAX_CASE_OUTPUT else None

        command = Command(self._loop, self._config, self._calls, request, [stdout, stderr])
        try:
            ended, _ = command.run(TerminalState(), check, self._jobs)
            if cause := check():  # it may have ended between two checks
                ended.stop = ended.stop or Stop(cause=cause)
            ended.stdout_bytes = min(stdout.size, MAX_CASE_OUTPUT)
            ended.payload = stdout.data(MAX_CASE_OUTPUT) + stderr.data(MAX_CASE_OUTPUT - ended.stdout_bytes)
            return ended
        finally:
            for capture in (stdout, stderr):  # a job may go on printing
                capture.go_on_as_text(self._config.output_chars)
            if not command.job:
                command.close()
