"""Runs commands, and keeps the folder and the variables from one to the next."""

from ...wire.messages import CallEnded, GuestConfig, RunShell, TerminalState
from .calls import CallRunner
from .loop import Loop


class Terminal:
    def __init__(self, loop: Loop, config: GuestConfig, calls: CallRunner) -> None:
        self._loop = loop
        self._config = config
        self._calls = calls
        self.state = TerminalState()  # replaced and never changed, as checkpoints keep it

    def run(self, request: RunShell) -> CallEnded:
        from .command import Command  # a sandbox that runs none starts sooner

        command = Command(self._loop, self._config, self._calls, request, self._calls.captures())
        try:
            ended, self.state = command.run(self.state)
            return ended
        finally:
            command.close()
