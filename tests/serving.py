"""The real `sandcell serve`, in a process of its own, and ways to come at it."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import urllib.request
from pathlib import Path

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from sandbox import Limits, Policy, Sandbox
from sandbox.backends.remote import protocol
from sandbox.host.remote import fields_of
from sandbox.wire.frames import encode

TOKENS = {"ann": "ann-0123456789abcdef", "bob": "bob-0123456789abcdef"}
WITH_CONSTANTS = """
import ast, sys, unittest.mock, sandbox.agent.cli
for name, value in ast.literal_eval(sys.argv.pop(1)).items():
    unittest.mock.patch(name if name.startswith("anyio.") else f"sandbox.server.{name}", value).start()
sys.exit(sandbox.agent.cli.main())
"""


def port_to_keep():
    """For a server that restarts. It lies below those that the kernel could hand to another meanwhile."""
    for port in random.SystemRandom().sample(range(20_000, 32_000), 50):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


class Served:
    """`constants` replace the server's own or anyio's, such as {"guard._BODY_SECONDS": 1}, to shorten a wait."""

    def __init__(self, *flags, tokens=TOKENS, env=None, constants=None, open_files=None):
        self.program = ["-c", WITH_CONSTANTS, repr(constants)] if constants else ["-m", "sandbox.agent.cli"]
        self._limited = ["sh", "-c", f'ulimit -n {open_files} && exec "$@"', "sh"] if open_files else []
        self.flags, self.tokens, self.env = [*map(str, flags)], tokens or {}, env or {}
        self.token = next(iter(self.tokens.values()), None)
        self.port, self.process = port_to_keep() if "--store" in self.flags else 0, None
        self._folder = tempfile.TemporaryDirectory(prefix="served-")
        self.folder = Path(self._folder.name)
        if tokens:
            (self.folder / "tokens").write_text(
                "".join(f"{name} {token}\n" for name, token in tokens.items())
            )
            self.flags += ["--tokens", str(self.folder / "tokens")]

    def start(self):
        command = [
            *self._limited,
            sys.executable,
            *self.program,
            "serve",
            "--port",
            str(self.port),
            *self.flags,
        ]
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

    def box(self, **options):
        return Sandbox(**{"url": self.url, "token": self.token} | options)

    def sessions(self, state, token=None):
        """How many of the token's are "awake" or "asleep"."""
        request = urllib.request.Request(
            f"{self.url}/metrics", headers={"Authorization": f"Bearer {token or self.token}"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            lines = response.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if f'state="{state}"' in line)

    def log(self):
        return (self.folder / "log").read_text()

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()
        self._folder.cleanup()


class ByHand:
    """A client that speaks the wire itself, and so can say what ours would not."""

    def __init__(self, server, token=None, first=None, **asked):
        self._stack, self.outbox = contextlib.ExitStack(), protocol.Outbox()
        headers = {"Authorization": f"Bearer {token or server.token}"}
        url = server.url.replace("http", "ws") + protocol.PATH
        self.socket = self._stack.enter_context(
            connect(url, additional_headers=headers, proxy=None, max_size=None)
        )
        fields = {"limits": vars(Limits()), "policy": fields_of(Policy(["*"])), "functions": {}}
        self.socket.send(encode(first or protocol.Open(**fields | {"packages": [], "imports": []} | asked)))
        self.greeting = protocol.decode(self.socket.recv(60))

    def send(self, message):
        self.outbox.add(encode(message))
        self.socket.send(self.outbox.next_message())

    def receive(self):
        frame = self.outbox.frame_in(self.socket.recv(60))
        self.outbox.received += 1
        return protocol.decode(frame)

    def ask(self, message):
        self.send(message)
        return self.receive()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self._stack, contextlib.suppress(ConnectionClosed):
            self.send(protocol.End())
            while True:
                self.socket.recv(60)


class Relay:
    """Stands between a client and the server, on loopback, and breaks when told to."""

    def __init__(self, port):
        self._port, self._sockets = port, []
        self.is_open = True
        self.swallow_up = self.swallow_down = (
            None  # bytes; what holds them is lost, and the connections break
        )
        self.breaks = 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        sockets, self._sockets = self._sockets, []
        self.breaks += bool(sockets)
        for each in sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                if not self.is_open:
                    client.close()
                    continue
                server = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [client, server]
                for pair in (client, server, "swallow_up"), (server, client, "swallow_down"):
                    threading.Thread(target=self._pass, args=pair, daemon=True).start()

    def _pass(self, source, target, swallow):
        with source, contextlib.suppress(OSError):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if (sign := getattr(self, swallow)) is not None and sign in data:
                    setattr(self, swallow, None)
                    return self.cut()
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
