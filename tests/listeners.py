"""Servers on this machine's loopback for a sandbox to reach, and a stand-in for every other address."""

import base64
import contextlib
import errno
import glob
import gzip
import importlib.util
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from support import missing


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, dict(self.headers), body))
        address = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(address.query).items()}
        seen = self.headers.get("Authorization", "")
        if seen.startswith("Basic "):
            seen += " " + base64.b64decode(seen[6:]).decode()
        echo = json.dumps({"seen": seen, "path": self.path, "query": query}).encode()
        match address.path:
            case "/table.csv":
                self.reply(b"a,b\n1,2\n3,4\n")
            case "/zeros":
                self.reply(bytes(int(query["size"])))
            case "/redirect":
                self.reply(b"", 302, Location=query["to"])
            case "/packed":
                self.reply(gzip.compress(echo), **{"Content-Encoding": query["as"]})
            case "/bytewise":
                self.send_response(200)
                self.send_header("Transfer-Encoding", "chunked")
                self.end_headers()
                for byte in echo:
                    self.wfile.write(b"1\r\n%c\r\n" % byte)
                self.wfile.write(b"0\r\n\r\n")
            case "/kept":
                self.reply_in_part(self.server.kept, int(query.get("most", 1 << 30)))
            case "/cut-short":
                self.reply(b"a,b\n1,2\n", **{"Content-Length": query["size"]})
                self.close_connection = True
            case "/then-close":
                self.reply(echo)
                self.connection.shutdown(socket.SHUT_RDWR)
                self.close_connection = True
                self.server.has_closed.set()
            case path if path.startswith("/files/"):
                file = self.server.folder / path.removeprefix("/files/")
                self.reply(file.read_bytes()) if file.is_file() else self.reply(b"", 404)
            case _:
                self.reply(echo, **{"X-Seen": seen})

    do_POST = do_HEAD = do_GET

    def reply_in_part(self, body, most):
        """Answers with the first range that is asked for, or with its first `most` bytes."""
        asked = self.headers["x-ms-range"] or self.headers["Range"] or self.headers["Own-Range"]
        first, last = asked.removeprefix("bytes=").split(",")[0].split("-")
        start = int(first) if first else max(len(body) - int(last), 0)
        part = body[start : int(last) + 1 if first and last else None][:most]
        if not part:
            return self.reply(b"", 416)
        self.reply(part, 206, **{"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(body)}"})

    def reply(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class WebServer(ThreadingHTTPServer):
    """Echoes each request's credentials, and keeps the request in `requests`."""

    request_queue_size = 128

    def __init__(self, certificate=None, address="127.0.0.1"):
        super().__init__((address, 0), Handler)
        self.port, self.requests, self.folder = self.server_address[1], [], None
        self.kept = b""  # the body of /kept
        self.has_closed = threading.Event()
        if certificate:
            certificate.configure_cert(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # clients that are cut off are part of the tests

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


@contextlib.contextmanager
def http_server(handler):
    """Serves requests with that handler class on the loopback, and yields the port."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextlib.contextmanager
def without_proxies():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("no_proxy", "none.test")  # with no variable at all, macOS's settings would count
        yield patch


@contextlib.contextmanager
def postgres_server():
    """Starts a real PostgreSQL that trusts the role `analyst`, and yields its port."""
    initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if not initdb or not importlib.util.find_spec("psycopg"):
        missing("needs PostgreSQL and psycopg")
    programs = os.path.dirname(os.path.realpath(initdb))
    as_user = {"user": "nobody", "cwd": "/"} if os.getuid() == 0 else {}  # it refuses to run as root
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        if as_user:
            shutil.chown(folder, "nobody")
        setup = [
            f"{programs}/initdb",
            "--no-sync",
            "--no-locale",
            "-E",
            "UTF8",
            "-A",
            "trust",
            "-U",
            "analyst",
            folder,
        ]
        subprocess.run(setup, check=True, capture_output=True, **as_user)
        command = [f"{programs}/postgres", "-D", folder, "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **as_user) as server:
            try:
                assert any("ready to accept connections" in line for line in server.stderr)
                yield port
            finally:
                server.send_signal(signal.SIGINT)  # its fast shutdown


class World:
    """Takes the place of the host's resolver and dialler. It connects only to listeners on the loopback."""

    def __init__(self, patch):
        from sandbox.network import dialling

        self.names = {}  # each one's addresses
        self.listeners = {}  # for an address and a port, the loopback's port that stands for them
        self.looked_up, self.dialled = [], []
        self.before_dial = lambda: None
        patch.setattr(dialling, "resolve", self.resolve)
        patch.setattr(dialling, "dial", self.dial)

    def resolve(self, name, port):
        self.looked_up.append(name)
        if name not in self.names:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return self.names[name]

    def dial(self, address, port, seconds):
        self.dialled.append((address, port))
        self.before_dial()
        if (address, port) not in self.listeners:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        return socket.create_connection(("127.0.0.1", self.listeners[address, port]), seconds)

    def add(self, name, port, listener, address="93.184.216.34"):
        self.names[name] = [address]
        self.listeners[address, port] = listener
