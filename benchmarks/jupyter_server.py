"""Starts `sandcell serve` or a real Jupyter Server on loopback, and has a small kernel client for both."""

import contextlib
import http.client
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import websocket

SANDCELL = [sys.executable, "-m", "sandbox.agent.cli"]


class Address(NamedTuple):
    port: int  # on 127.0.0.1
    token: str
    pid: int = 0  # the server's

    def ask(self, method: str, path: str) -> Any:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, path, headers={"Authorization": f"token {self.token}"})
            response = connection.getresponse()
            body = response.read()
        if response.status >= 400:
            raise RuntimeError(f"{method} {path}: {response.status} {body!r}")
        return json.loads(body or "null")


@contextlib.contextmanager
def listening(
    command: list[str], token_variable: str, at: Address | None = None, **more: str
) -> Iterator[Address]:
    """Runs a server, whose port goes last in its command, until the block ends. `at` is an earlier one's."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = at or Address(free.getsockname()[1], secrets.token_hex())
    environment = {**os.environ, token_variable: address.token, **more}
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen([*command, str(address.port)], env=environment, stdout=log, stderr=log)
        try:
            for _ in range(1200):
                with contextlib.suppress(ConnectionError):
                    address.ask("GET", "/api/kernelspecs")
                    break
                if server.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(log.read().decode())
                time.sleep(0.05)
            yield address._replace(pid=server.pid)
        finally:
            server.terminate()
            server.wait()


def sandcell_server(
    backend: str, *flags: str, at: Address | None = None
) -> contextlib.AbstractContextManager[Address]:
    os.environ.pop("SANDCELL_URL", None)  # or a sandbox that is meant to be local would run there
    return listening([*SANDCELL, "serve", "--backend", backend, *flags, "--port"], "SANDCELL_TOKEN", at)


@contextlib.contextmanager
def jupyter_server() -> Iterator[Address]:
    """With its default settings, and none of the user's."""
    with tempfile.TemporaryDirectory() as home:
        # -P, or in this folder the name would mean this file.
        command = [sys.executable, "-P", "-m", "jupyter_server", "--allow-root", "--ip=127.0.0.1"]
        command += [f"--ServerApp.root_dir={home}", "--ServerApp.port_retries=0", "--port"]
        with listening(command, "JUPYTER_TOKEN", HOME=home) as address:
            yield address


class Kernel:
    """A new kernel with its WebSocket open. A session has begun once `run` has returned.

    Jupyter Server leaves Nagle's algorithm on, so an ordinary client's delayed ACK costs each call 40 ms.
    `quick_acks` takes that wait out, and leaves the server's own work.
    """

    def __init__(self, address: Address, quick_acks: bool = False) -> None:
        self._address, self._quick_acks = address, quick_acks
        self._path = f"/api/kernels/{address.ask('POST', '/api/kernels')['id']}"
        self._socket = websocket.create_connection(
            f"ws://127.0.0.1:{address.port}{self._path}/channels?session_id={secrets.token_hex(8)}",
            header={"Authorization": f"token {address.token}"},
            suppress_origin=True,
            skip_utf8_validation=True,  # it is done in Python, and would be most of a small call
        )

    def run(self, code: str) -> str:
        """What it printed, and its value. Like a notebook, waits for the reply and the idle status."""
        name, output, awaited = secrets.token_hex(8), "", {"execute_reply", "idle"}
        header = {"msg_id": name, "msg_type": "execute_request", "session": "bench", "version": "5.3"}
        content = {"code": code, "silent": False, "allow_stdin": False}
        request = {"header": header, "parent_header": {}, "metadata": {}, "content": content}
        self._socket.send(json.dumps(request | {"channel": "shell"}))
        while awaited:
            if self._quick_acks:
                self._socket.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            message = json.loads(self._socket.recv())
            if message["parent_header"].get("msg_id") != name:
                continue
            kind, said = message["header"]["msg_type"], message["content"]
            if kind == "error":
                raise RuntimeError("\n".join(said["traceback"]))
            output += said.get("text", "") + said.get("data", {}).get("text/plain", "")
            awaited.discard(said.get("execution_state", kind))
        return output

    def close(self) -> None:
        self._socket.close()
        self._address.ask("DELETE", self._path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
