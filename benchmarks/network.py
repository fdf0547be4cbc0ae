"""A download, and a request on a kept connection, from a sandbox and directly, over the loopback.

python benchmarks/network.py [--backends NAME ...]

The same client runs on both sides, in turns, against a server in a process of its own.
"""

import ast
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import trustme
from measure import Samples, argument_parser, table

from sandbox import Limits, Sandbox, Secret
from sandbox.backends import NAMES

MEGABYTES = 100
ROUNDS = 3
SERVER = f"""
import http.server, ssl, sys
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    def log_message(self, *arguments): pass
    def do_GET(self):
        piece, count = (bytes(1 << 20), {MEGABYTES}) if self.path == "/large" else (b"ok", 1)
        head = b"HTTP/1.1 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n" % (len(piece) * count)
        self.wfile.write(head + piece)
        for _ in range(count - 1):
            self.wfile.write(piece)
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
if sys.argv[1:]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(sys.argv[1])
    server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_address[1], flush=True)
server.serve_forever()
"""
CLIENT = f"""
import http.client, os, time
def measure(port, is_secure):
    kind = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
    connection, headers = kind("localhost", port), {{"Authorization": os.environ.get("TOKEN", "none")}}
    def fetch(path, size):
        began = time.perf_counter()
        connection.request("GET", path, headers=headers)
        reply, read = connection.getresponse(), 0
        while piece := reply.read(1 << 20):
            read += len(piece)
        assert read == size
        return (time.perf_counter() - began) * 1000
    fetch("/", 2)
    times = [round(fetch("/", 2), 3) for _ in range(200)], fetch("/large", {MEGABYTES} << 20)
    connection.close()
    return times
"""


def compare(backend: str, title: str, port: int, is_secure: bool, has_secret: bool) -> None:
    host, call = f"localhost:{port}", f"measure({port}, {is_secure})"
    secrets = {"TOKEN": Secret("a-value-of-the-usual-length-0123456789", hosts=host)} if has_secret else {}
    here: dict[str, Any] = {}
    exec(CLIENT, here)
    requests: Samples = {"direct": [], backend: []}
    downloads: Samples = {"direct": [], backend: []}
    with Sandbox(backend, network=[host], secrets=secrets, limits=Limits(timeout=120)) as box:
        box.python(CLIENT)
        for _ in range(ROUNDS):
            if not (result := box.python(call)).ok:
                raise SystemExit(result.observation)
            found = {backend: ast.literal_eval(result.value or ""), "direct": eval(call, here)}
            for name, (small, large) in found.items():
                requests[name] += small
                downloads[name].append(large)
    table(f"{title}: a request on a kept connection", requests, ["direct"])
    table(f"{title}: a download of {MEGABYTES} MB", downloads, ["direct"])
    slower = statistics.median(requests[backend]) - statistics.median(requests["direct"])
    share = statistics.median(downloads["direct"]) / statistics.median(downloads[backend])
    print(
        f"\n{backend}, {title}: a request is {slower:.2f} ms slower; a download has {share:.2f} of the rate."
    )


def main() -> None:
    arguments = argument_parser(__doc__, backends=NAMES).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        authority, chain = trustme.CA(), Path(folder, "server.pem")
        authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(str(chain))
        authority.cert_pem.write_to_path(trusted := os.path.join(folder, "ca.pem"))
        os.environ["SSL_CERT_FILE"] = trusted
        cases = [("HTTP", False, False), ("HTTPS", True, False), ("HTTPS with a secret", True, True)]
        for title, is_secure, has_secret in cases:
            command = [sys.executable, "-c", SERVER, *([str(chain)] if is_secure else [])]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
                try:
                    assert server.stdout
                    port = int(server.stdout.readline())
                    for backend in arguments.backends:
                        compare(backend, title, port, is_secure, has_secret)
                finally:
                    server.kill()


if __name__ == "__main__":
    main()
