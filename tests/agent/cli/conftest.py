import io
import logging
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from scripted import ScriptedServer

from sandbox.agent.cli import main

COMMAND = [sys.executable, "-m", "sandbox.agent.cli"]


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    """An empty current folder, and none of the developer's own settings."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "SANDCELL_DEBUG", "PYTHONUNBUFFERED", "FORCE_COLOR", "NO_COLOR")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def sandcell(capsys, monkeypatch, any_backend):
    """Runs the command in this process, which spares each test the import of LangChain."""
    logger = logging.getLogger("sandcell")
    monkeypatch.setattr(logger, "handlers", [])
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}

    def run(command, *arguments, stdin=b"", backend=any_backend):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            status = main([command, *map(str, arguments), *(["--backend", backend] if backend else [])])
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    yield run
    logger.setLevel(logging.NOTSET)
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def spawn(any_backend):
    """Starts the command as a process with pipes."""
    started = []

    def start(*arguments):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        started.append(subprocess.Popen([*COMMAND, *arguments, "--backend", any_backend], text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


class Terminal:
    """The command on a real pseudo-terminal, and the screen that a user would see."""

    def __init__(self, arguments):
        pexpect, pyte = pytest.importorskip("pexpect"), pytest.importorskip("pyte")
        environment = {**os.environ, "TERM": "xterm-256color"}
        self.process = pexpect.spawn(
            COMMAND[0], [*COMMAND[1:], *arguments], dimensions=(200, 80), env=environment
        )
        self.process.delaybeforesend = None
        self.screen = pyte.Screen(80, 200)
        self.screen.write_process_input = self.process.send  # Answers "where is the cursor?"
        self._stream = pyte.ByteStream(self.screen)
        self._pexpect = pexpect
        self.raw = b""

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def _read_until(self, condition):
        for _ in range(3000):
            try:
                data = self.process.read_nonblocking(65536, 0.02)
                self.raw += data
                self._stream.feed(data)
            except self._pexpect.TIMEOUT:
                if condition():
                    return True
            except self._pexpect.EOF:
                return None
        pytest.fail(f"gave up waiting; the screen shows:\n{self.text}")

    def see(self, text):
        assert self._read_until(lambda: text in self.text) or text in self.text, self.text

    def type(self, keys, at=">"):
        """Waits until the last line is the prompt `at`."""
        assert self._read_until(lambda: self.text.split("\n")[-1].endswith(at)), self.text
        before = self.text
        self.process.send(keys)
        self._read_until(lambda: self.text != before)

    def wait(self):
        self._read_until(lambda: False)
        return self.process.wait()


@pytest.fixture
def terminal(any_backend):
    opened = []

    def start(*arguments):
        opened.append(Terminal([*arguments, "--backend", any_backend]))
        return opened[-1]

    yield start
    for each in opened:
        each.process.close(force=True)


@pytest.fixture
def model(monkeypatch):
    """A scripted server that the environment points at. Tests fill its `script`."""
    with ScriptedServer() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server
