"""The HTTP, Jupyter and MCP fronts beside a real Jupyter Server, and how their costs grow with the job.

python benchmarks/fronts.py [--only calls sessions files growth] [--backend NAME]
"""

import asyncio
import contextlib
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import httpx2
from http_session import Connection, HttpSession
from jupyter_server import SANDCELL, Address, Kernel, jupyter_server, sandcell_server
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from measure import (
    SNIPPET,
    Samples,
    argument_parser,
    cost_to,
    table,
    timed_snippet,
)

THEIRS, THEIRS_UNDELAYED = "Jupyter Server", "Jupyter Server, quick ACKs"


class McpSession:
    """As plain a client as `Kernel` is, so that the two are timed alike."""

    def __init__(self, address: Address) -> None:
        self._connection, self._count = Connection(address), 0
        self._headers = {
            "Authorization": f"Bearer {address.token}",
            "Accept": "application/json, text/event-stream",
            "Content-Type": "application/json",
        }
        client = {"name": "benchmark", "version": "1"}
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
        self._post(method="initialize", params=hello, id=0)
        self._post(method="notifications/initialized")

    def run(self, code: str) -> str:
        self._count += 1
        call = {"name": "python", "arguments": {"code": code}}
        return self._post(method="tools/call", params=call, id=self._count)["result"]["content"][0]["text"]

    def _post(self, **message: object) -> Any:
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self._connection.request("POST", "/mcp", body, self._headers)
        response = self._connection.getresponse()
        self._headers.setdefault("Mcp-Session-Id", response.headers["Mcp-Session-Id"])
        return json.loads(response.read() or "null")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._connection.request("DELETE", "/mcp", headers=self._headers)
        self._connection.getresponse().read()
        self._connection.close()


Start = Callable[[], Kernel | McpSession | HttpSession]
Starts = dict[str, Start]


@contextlib.contextmanager
def both(backend: str) -> Iterator[Starts]:
    with sandcell_server(backend) as ours, jupyter_server() as theirs:
        yield {
            "Sandcell, HTTP": lambda: HttpSession(ours),
            "Sandcell, HTTP with idempotency keys": lambda: HttpSession(ours, uses_keys=True),
            "Sandcell, kernel API": lambda: Kernel(ours),
            "Sandcell, MCP": lambda: McpSession(ours),
            THEIRS: lambda: Kernel(theirs),
            THEIRS_UNDELAYED: lambda: Kernel(theirs, quick_acks=True),
        }


def calls(starts: Starts) -> None:
    samples: Samples = {name: [] for name in starts}
    with contextlib.ExitStack() as stack:
        clients = {name: stack.enter_context(start()) for name, start in starts.items()}
        for _ in range(5):  # in turns, so that a busy moment falls on all alike
            for name, client in clients.items():
                samples[name] += [timed_snippet(client.run) for _ in range(10 if name == THEIRS else 100)]
    table("A small call over loopback", samples, [THEIRS, THEIRS_UNDELAYED])


def first_result(start: Start) -> float:
    with contextlib.ExitStack() as stack:
        return timed_snippet(lambda code: stack.enter_context(start()).run(code))


def sessions(starts: Starts) -> None:
    samples: Samples = {name: [] for name in starts if name != THEIRS}
    for _ in range(7):
        for name in samples:
            time.sleep(0.3)  # the pool fills again, as it would between users
            samples[name].append(first_result(starts[name]))
    table("A new session, to its first result", samples, [THEIRS_UNDELAYED])


def files(backend: str) -> None:
    print("\n### A file over plain HTTP\n\n| MB | way | ms | MB a second | server's rise, MB |")
    print("| --- " * 5 + "|")
    piece = os.urandom(1 << 20)
    with sandcell_server(backend) as address:
        server = Path("/proc", str(address.pid))
        for megabytes in 20, 200:
            with HttpSession(address) as session:
                session.run(SNIPPET)
                with cost_to(server) as up:
                    session.send("PUT", "/files/large", itertools.repeat(piece, megabytes)).read()
                with cost_to(server) as saving:
                    session.send("POST", "/flush").read()
                with cost_to(server) as down:
                    response = session.send("GET", "/files/large")
                    is_whole = all(response.read(len(piece)) == piece for _ in range(megabytes))
                assert is_whole and not response.read()
            for way, cost in {"up": up, "into the store": saving, "down": down}.items():
                speed = megabytes / cost.milliseconds * 1000
                print(
                    f"| {megabytes} | {way} | {cost.milliseconds:.0f} | {speed:.0f} | {cost.megabytes:.0f} |"
                )


def jobs(tenths: int) -> dict[str, tuple[str, dict[str, Any]]]:
    """By their names at full size."""
    files, megabytes = 1000 * tenths, 10 * tenths
    return {
        "print 100 MB": ("python", {"code": f"for _ in range({megabytes}): print('x' * 999_999)"}),
        "make 10,000 files": ("python", {"code": f"for n in range({files}): open(f'{{n}}', 'w').write('x')"}),
        "list them": ("list_files", {}),
        "`ls` them": ("terminal", {"command": "ls"}),
        "a small call beside them": ("python", {"code": SNIPPET}),
        "write 20 MB": ("write_file", {"path": "large", "content": "x" * (2_000_000 * tenths)}),
        "read its end": ("read_file", {"path": "large", "offset": 2_000_000 * tenths - 100}),
    }


def server_folder() -> Path:
    """In /proc, of this process's only child."""
    (child,) = (
        pid for task in Path("/proc/self/task").iterdir() for pid in (task / "children").read_text().split()
    )
    return Path("/proc", child)


async def measured(transport: Any, tenths: int) -> dict[str, tuple[float, float]]:
    """Each job's milliseconds, and how far the server's memory rose during it."""
    found = {}
    async with Client(transport) as client:
        await client.list_tools()
        await client.call_tool("terminal", {"command": "ls"})
        server = server_folder()
        for name, call in jobs(tenths).items():
            with cost_to(server) as cost:
                reply = await client.call_tool(*call)
            found[name] = cost.milliseconds, cost.megabytes
            assert not reply.is_error, reply
    return found


async def over_streams(backend: str, tenths: int) -> dict[str, tuple[float, float]]:
    arguments = [*SANDCELL[1:], "mcp", "--backend", backend]
    return await measured(
        StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ)), tenths
    )


async def over_http(backend: str, tenths: int) -> dict[str, tuple[float, float]]:
    with sandcell_server(backend) as address:
        async with httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {address.token}"}, timeout=60
        ) as http:
            url = f"http://127.0.0.1:{address.port}/mcp"
            return await measured(streamable_http_client(url, http_client=http), tenths)


def growth(backend: str, repeats: int) -> None:
    print(f"\n### The MCP tools at two sizes (official client, median of {repeats})\n")
    print("| job | over | a tenth, ms | all, ms | × | server's rise at a tenth, MB | at all, MB |")
    print("| --- " * 7 + "|")
    for way, run in {"standard streams": over_streams, "HTTP": over_http}.items():
        sizes = [[asyncio.run(run(backend, tenths)) for _ in range(repeats)] for tenths in (1, 10)]
        for name in sizes[0][0]:
            (small, low), (large, high) = (
                map(statistics.median, zip(*(found[name] for found in runs), strict=True)) for runs in sizes
            )
            times = f"{small:.1f} | {large:.1f} | {large / small:.1f}"
            print(f"| {name} | {way} | {times} | {low:.0f} | {high:.0f} |")


def main() -> None:
    parser = argument_parser(__doc__, parts=["calls", "sessions", "files", "growth"], backend=True)
    parser.add_argument("--repeats", type=int, default=3, help="of each job of `growth`")
    arguments = parser.parse_args()
    if beside_jupyter := [part for part in (calls, sessions) if part.__name__ in arguments.only]:
        with both(arguments.backend) as starts:
            for part in beside_jupyter:
                part(starts)
    if "files" in arguments.only:
        files(arguments.backend)
    if "growth" in arguments.only:
        growth(arguments.backend, arguments.repeats)


if __name__ == "__main__":
    main()
