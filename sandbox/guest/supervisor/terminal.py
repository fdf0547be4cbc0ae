"""Runs commands, and keeps the folder and the variables from one to the next."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ...wire.messages import CallEnded, GuestConfig, RunShell, TerminalState
from .calls import CallRunner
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

        command = Command(self._loop, self._config, self._calls, request, self._calls.captures())
        try:
            if request.job:
                return command.start(self.state, self._jobs())
            ended, self.state = command.run(self.state, jobs=self._jobs)
            return ended
        finally:
            if not command.job:
                command.close()
