"""The real `sandcell serve`, in a process of its own."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

TOKENS = {"ann": "ann-0123456789abcdef", "bob": "bob-0123456789abcdef"}


class Served:
    def __init__(self, *flags, tokens=TOKENS, env=None):
        self.flags, self.tokens, self.env = [*map(str, flags)], tokens or {}, env or {}
        self.token = next(iter(self.tokens.values()), None)
        self.port, self.process = 0, None
        self._folder = tempfile.TemporaryDirectory(prefix="served-")
        self.folder = Path(self._folder.name)
        if tokens:
            (self.folder / "tokens").write_text(
                "".join(f"{name} {token}\n" for name, token in tokens.items())
            )
            self.flags += ["--tokens", str(self.folder / "tokens")]

    def start(self):
        command = [sys.executable, "-m", "sandbox.agent.cli", "serve", "--port", str(self.port), *self.flags]
        env = {**os.environ, "TMPDIR": str(self.folder), **self.env}
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=env)
        self.url = self.process.stdout.readline().strip().removeprefix("SANDCELL_URL=")
        assert self.url, self.log()
        self.port = int(self.url.rpartition(":")[2])
        return self

    def stop(self, number=signal.SIGTERM):
        """Gives its exit status."""
        self.process.send_signal(number)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()
            self.process.stdout.close()

    def log(self):
        return (self.folder / "log").read_text()

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()
        self._folder.cleanup()
