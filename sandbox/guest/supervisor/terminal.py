"""Runs a checked script, and keeps what lasts from one command to the next."""

import os

from ...wire.messages import CallEnded, Finished, GuestConfig, RunShell, TerminalState
from ..linux import bash
from .calls import Calls
from .capture import Capture
from .loop import Loop


class Terminal:
    def __init__(self, loop: Loop, config: GuestConfig, calls: Calls) -> None:
        self._loop, self._config, self._calls = loop, config, calls
        self.state = TerminalState()  # replaced and never changed, as checkpoints keep it

    def run(self, request: RunShell) -> CallEnded:
        workspace = self._config.workspace
        output = [self._calls.capture(), self._calls.capture()]
        folder = Capture(self._loop, 4096, lambda text: None)
        try:
            code, stop = self._calls.in_new_process(
                request,
                lambda: bash.run(
                    request.script, os.path.normpath(os.path.join(workspace, self.state.folder)), workspace
                ),
                [capture.write_fd for capture in (*output, folder)],
            )
            if ended_in := folder.take().head:
                self.state = TerminalState(folder=os.path.relpath(ended_in, workspace))
            code = 128 - code if code and code < 0 else code
            return self._calls.report(
                Finished(status="error" if code else "ok", exit_code=code), stop, output
            )
        finally:
            for capture in (*output, folder):
                capture.close()
