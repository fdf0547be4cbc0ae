"""Each way to use a stored session, in a process of its own, behind one interface.

`run` gives all that the user is shown, `rest` has the session sleep if it can, and `start` follows a kill.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
from kernels import Channels, api
from scripted import ScriptedServer
from serving import Served

from sandbox import SandboxError

STORE_MB = 4
IDLE_SECONDS = 0.3
# A sandbox outlives a template that is replaced. The server adopts it, so that a test can still find it.
SERVE = "import ctypes, sys, sandbox.agent.cli; ctypes.CDLL(None).prctl(36, 1); sys.exit(sandbox.agent.cli.main())"
TESTS = Path(__file__).parents[1]


class Program:
    process = None

    def __init__(self, backend, disk):
        self.backend, self.disk, self.store = backend, disk, disk.folder / "store"

    def start(self):
        command = [
            sys.executable,
            TESTS / "stateful/host.py",
            self.kind,
            self.backend,
            self.store,
            str(STORE_MB),
        ]
        self.spawn(command, {"PYTHONPATH": str(TESTS)})

    def spawn(self, command, environment, **options):
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self.disk.folder.parent,
            env=os.environ | environment,
            **options,
        )

    def run(self, code):
        print(code, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def kill(self):
        with contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()

    close = kill


class Named(Program):
    kind = "named"

    def rest(self):
        self.run("")


class Agent(Program):
    kind = "agent"

    def rest(self):
        time.sleep(3 * IDLE_SECONDS)


class Chat(Program):
    def __init__(self, backend, disk):
        super().__init__(backend, disk)
        self.store, self.model = disk.folder / "sandcell/chats", ScriptedServer().__enter__()

    def start(self):
        flags = ["--resume" if self.process else "--name", "it", "--store-mb", str(STORE_MB)]
        command = [sys.executable, "-m", "sandbox.agent.cli", "chat", "--backend", self.backend, *flags]
        environment = self.model.env | {"XDG_STATE_HOME": str(self.disk.folder), "COLUMNS": "2000"}
        self.spawn(command, environment, stderr=subprocess.STDOUT)

    def run(self, code):
        if self.process.poll() is not None:  # it could not be resumed
            self.kill()
            self.start()
        with contextlib.suppress(BrokenPipeError):
            print(f"/python {code}\n/help", file=self.process.stdin, flush=True)
        shown = ""
        while (line := self.process.stdout.readline()) and "Ctrl-C stops a step" not in line:
            shown += line
        if not line:
            self.process.wait()
        return shown

    def rest(self):
        """A chat sleeps by ending, which a person would not do while it says that it is not kept."""
        if self.process.poll() is None and self.is_saved():
            self.process.stdin.close()
            self.process.wait(60)
            self.kill()
            self.start()

    def close(self):
        self.kill()
        self.model.__exit__(None, None, None)


class Server:
    client = None

    def __init__(self, backend, disk):
        self.store = disk.folder / "store"
        flags = "--store", self.store, "--store-mb", STORE_MB, "--idle-seconds", IDLE_SECONDS
        self.server = Served("--backend", backend, *flags)
        self.server.program = ["-c", SERVE]

    @property
    def process(self):
        return self.server.process

    def start(self):
        self.server.start()

    def rest(self):
        time.sleep(3 * IDLE_SECONDS)

    def kill(self):
        self.server.stop(signal.SIGKILL)

    def close(self):
        log = self.server.log()
        self.server.__exit__()
        assert "Traceback" not in log, log


class Native(Server):
    def run(self, code):
        try:
            self.client = self.client or self.server.box()
            return self.client.python(code).observation
        except SandboxError as error:
            return f"error: {error}"

    def close(self):
        self.client.close()
        super().close()


class Mcp(Server):
    def run(self, code):
        call = {"name": "python", "arguments": {"code": code}}
        if not self.client:
            self.client = {
                "Authorization": f"Bearer {self.server.token}",
                "Accept": "application/json, text/event-stream",
            }
            hello = {
                "protocolVersion": "2025-06-18",
                "capabilities": {},
                "clientInfo": {"name": "a", "version": "1"},
            }
            self.client["Mcp-Session-Id"] = self._post("initialize", hello).headers["Mcp-Session-Id"]
        result = self._post("tools/call", call).json()["result"]
        text = "\n".join(block["text"] for block in result["content"])
        return f"error: {text}" if result["isError"] else text

    def _post(self, method, params):
        message = {"jsonrpc": "2.0", "id": os.urandom(8).hex(), "method": method, "params": params}
        return httpx.post(
            f"{self.server.url}/mcp", json=message, headers=self.client, timeout=60, verify=False
        )


class Jupyter(Server):
    def run(self, code):
        self.client = self.client or api(self.server, "POST").json()["id"]
        with Channels(self.server, self.client) as channels:
            answer = channels.run(code)
        errors = (f"error: {' '.join(error['traceback'])}" for error in answer.all("error"))
        return "\n".join([answer.text(), answer.text("stderr"), *errors])


FRONTS = {front.__name__.lower(): front for front in (Named, Agent, Chat, Native, Mcp, Jupyter)}
