"""A server in the sandbox, reached on the host's loopback."""

import http.client
import os
import socket
from urllib.parse import urlsplit

import pytest
from websockets.sync.client import connect

from sandbox import Policy, Sandbox, UsageError
from sandbox import port as ports
from sandbox.host import visitors

# A page, and as much of a WebSocket as it takes to send one short text back.
SERVER = """
import base64, hashlib, http.server, threading
seen = []
class Page(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def log_message(self, *words): pass
    def do_GET(self):
        seen.append(self.path)
        if not (key := self.headers["Sec-WebSocket-Key"]):
            self.wfile.write(b"HTTP/1.1 200 OK\\r\\nContent-Length: 4\\r\\n\\r\\npage")
            return
        proof = base64.b64encode(hashlib.sha1(key.encode() + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
        self.wfile.write(b"HTTP/1.1 101 OK\\r\\nUpgrade: websocket\\r\\nConnection: Upgrade\\r\\n"
            b"Sec-WebSocket-Accept: " + proof + b"\\r\\n\\r\\n")
        while (head := self.rfile.read(6))[:1] == b"\\x81":
            text = bytes(byte ^ head[2 + n % 4] for n, byte in enumerate(self.rfile.read(head[1] & 127)))
            self.wfile.write(bytes([0x81, len(text)]) + text)
        self.close_connection = True
def serve(port):
    threading.Thread(target=http.server.ThreadingHTTPServer(("127.0.0.1", port), Page).serve_forever).start()
"""


def get(port, path="/", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port.host_port, timeout=15)
    try:
        connection.request("GET", path, headers={k.replace("_", "-"): v for k, v in headers.items()})
        response = connection.getresponse()
        return response.status, response.getheader("Location") or response.read().decode()
    finally:
        connection.close()


def test_a_job_and_a_thread_serve_during_and_between_calls(backend, monkeypatch):
    with Sandbox(backend, policy=Policy(["*"])) as box:
        if backend == "restricted":
            with pytest.raises(UsageError, match="no sockets"):
                box.forward(8000)
            return
        box.write_file("page.py", SERVER)
        with box.forward(8000) as of_job:
            assert get(of_job) == (502, "No server answers on the sandbox's port 8000.\n")
            serve = "python3 -c 'import page, time; page.serve(8000); time.sleep(600)'"
            job = box.start(serve)
            assert get(of_job) == (200, "page")  # it is asked before it listens
            job.kill()
            box.start(serve)
            assert get(of_job) == (200, "page")  # and so is one that takes its place
            box.python("import page, time; page.serve(8001)")
            of_thread = box.forward(8001)
            monkeypatch.setattr(ports, "_STARTING_SECONDS", 0.1)
            assert get(box.forward(8002))[0] == 502
            for port in of_job, of_thread:
                with connect(port.url.replace("http", "ws"), proxy=None, close_timeout=0) as socket_:
                    heard = []

                    def talk(text, port=port, socket_=socket_, heard=heard):
                        socket_.send(text)
                        heard.append((socket_.recv(15), get(port)[0]))

                    talk("between")
                    box.python("print(end='during', flush=True); time.sleep(0.05)", on_output=talk)
                    assert heard == [("between", 200), ("during", 200)]
        with pytest.raises(ConnectionRefusedError):
            get(of_job)
    assert of_thread.closed


@pytest.fixture(scope="module")
def served(any_backend):
    with Sandbox(any_backend) as box:
        box.python(SERVER + "serve(8000)")
        yield box


def test_a_browser_gets_the_page_only_under_a_name_of_its_own(served):
    with served.forward(8000) as port, served.forward(8000) as other:
        visit = {"Sec_Fetch_Site": "none", "Sec_Fetch_Dest": "document", "Cookie": "login=canary"}
        status, place = get(port, "/refused?a=1", **visit)
        name = urlsplit(place).netloc
        assert status == 307 and place.endswith(f".localhost:{port.host_port}/refused?a=1")
        assert urlsplit(get(other, "/refused", **visit)[1]).hostname != urlsplit(place).hostname
        for headers in (
            {"Host": f"rebound.example:{port.host_port}"},
            {"Host": f"guess.localhost:{port.host_port}"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "null", "Host": name},
            {"Sec_Fetch_Site": "same-site", "Sec_Fetch_Dest": "script"},
        ):
            assert get(port, "/refused", **headers)[0] == 403, headers
        assert get(port, "/refused", Padding="x" * 70_000, Origin="null")[0] == 431
        assert get(port, "/own", Host=name, Origin=f"http://{name}", Sec_Fetch_Site="same-origin")[0] == 200
        assert served.python("seen").value == "['/own']"


def test_another_user_is_not_served(served, monkeypatch):
    with served.forward(8000) as port:
        if os.geteuid() == 0:  # a socket belongs to whoever made it
            os.seteuid(65534)
            try:
                theirs = socket.socket()
            finally:
                os.seteuid(0)
        else:
            theirs = socket.socket()
            monkeypatch.setattr(visitors.os, "geteuid", lambda: os.getuid() + 1)
        with theirs:
            theirs.settimeout(15)
            theirs.connect(("127.0.0.1", port.host_port))
            assert theirs.recv(100) == b""


def test_connections_are_bounded_and_bad_numbers_are_refused(served, monkeypatch):
    for number in (0, 65536, "8000", True):
        with pytest.raises(ValueError, match="1 to 65535"):
            served.forward(number)
    monkeypatch.setattr(ports, "MAX_CONNECTIONS", 1)
    with served.forward(8000) as port:
        address = ("127.0.0.1", port.host_port)
        with socket.create_connection(address) as first, socket.create_connection(address, 0.2) as second:
            second.sendall(b"GET /own HTTP/1.0\r\n\r\n")
            with pytest.raises(TimeoutError):
                second.recv(100)
            first.close()
            second.settimeout(15)
            assert second.recv(100).startswith(b"HTTP/1.1 200")
