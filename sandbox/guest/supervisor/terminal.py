"""Keeps what lasts from one command to the next."""

from ...wire.messages import CallEnded, GuestConfig, RunShell, TerminalState
from .calls import Calls
from .loop import Loop


class Terminal:
    def __init__(self, loop: Loop, config: GuestConfig, calls: Calls) -> None:
        self._loop, self._config, self._calls = loop, config, calls
        self.state = TerminalState()  # replaced and never changed, as checkpoints keep it

    def run(self, request: RunShell) -> CallEnded:
        from .command import Command  # a sandbox that runs none starts sooner

        command = Command(self._loop, self._config, self._calls, request)
        try:
            ended, self.state = command.run(self.state)
            return ended
        finally:
            command.close()
