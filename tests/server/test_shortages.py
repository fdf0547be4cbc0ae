"""A server that is short of open files, or whose launches fail for a while."""

import contextlib
import http.client
import os
import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import websocket
from kernels import api
from serving import Served
from support import eventually

from sandbox import SandboxError
from sandbox.server.factory import WARM_SANDBOXES

OPEN_FILES = 128


@pytest.fixture(scope="module")
def short(any_backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("short")
    flags = "--backend", any_backend, "--store", folder / "store", "--audit", folder / "audit"
    with Served(*flags, tokens={"ann": "ann-0123456789abcdef"}, open_files=OPEN_FILES) as server:
        yield server
        assert len(server.log().splitlines()) <= 11 and "Too many open files" not in server.log()


def processor_seconds(server):
    with open(f"/proc/{server.process.pid}/stat") as file:
        return sum(map(int, file.read().rpartition(")")[2].split()[11:13])) / os.sysconf("SC_CLK_TCK")


def test_sessions_are_refused_by_the_limits_name_and_those_let_in_work_among_idle_connections(short):
    with contextlib.ExitStack() as stack:
        boxes = []
        with pytest.raises(SandboxError, match=f"ulimit -n allows it {OPEN_FILES} open files"):
            for _ in range(OPEN_FILES):
                boxes.append(stack.enter_context(short.box()))
        assert f"capped at {len(boxes)}, " in short.log()
        for _ in range(OPEN_FILES // 4):
            stack.enter_context(socket.create_connection(("127.0.0.1", short.port)))
        code = "import time; x = bytes(1 << 20); time.sleep(0.5); len(x)"
        with ThreadPoolExecutor(len(boxes)) as threads:
            assert set(threads.map(lambda box: box.python(code).value, boxes)) == {str(1 << 20)}
    with short.box() as box:
        assert box.python("1").ok


def test_idle_connections_make_way_and_cost_no_time(short):
    with contextlib.ExitStack() as stack:
        before = processor_seconds(short)
        for _ in range(OPEN_FILES):
            stack.enter_context(socket.create_connection(("127.0.0.1", short.port)))
        assert api(short, "GET").status_code == 200
        assert processor_seconds(short) - before < 1


def test_connections_in_use_are_refused_by_the_limits_name(short):
    kernels = [api(short, "POST").json()["id"] for _ in range(3)]
    with contextlib.ExitStack() as stack:
        with pytest.raises(websocket.WebSocketBadStatusException, match=r"503(.|\n)*ulimit -n"):
            for kernel in kernels * 16:
                url = f"ws://127.0.0.1:{short.port}/api/kernels/{kernel}/channels?token={short.token}"
                stack.callback(websocket.create_connection(url, http_no_proxy=["*"]).shutdown)
        with pytest.raises(SandboxError, match="ulimit -n"):
            short.box()
        assert [api(short, "DELETE", f"/{kernel}").status_code for kernel in kernels] == [204] * 3


def test_what_is_no_request_does_not_flood_the_log(short):
    for _ in range(50):
        with socket.create_connection(("127.0.0.1", short.port), 30) as client:
            client.sendall(b"hello\r\n\r\n")
            with http.client.HTTPResponse(client) as response:
                response.begin()
                assert response.status == 400
    assert 1 <= short.log().count("Invalid HTTP request") <= 10


def test_the_warm_sandboxes_come_back_after_launches_have_failed(any_backend):
    if any_backend == "docker":
        pytest.skip("it counts the server's handles on local processes")

    def sandboxes():
        with os.scandir(f"/proc/{server.process.pid}/fd") as entries, contextlib.suppress(FileNotFoundError):
            return sum("pidfd" in os.readlink(entry) for entry in entries)

    with Served("--backend", any_backend) as server, httpx.Client(trust_env=False, timeout=60) as client:
        kernels = f"{server.url}/api/kernels?token={server.token}"
        assert eventually(lambda: sandboxes() == WARM_SANDBOXES, 60) and client.get(kernels).is_success
        usual = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, usual[1]))  # no launch can work
        assert "Too many open files" in [client.post(kernels).text for _ in range(WARM_SANDBOXES + 1)][-1]
        with socket.create_connection(("127.0.0.1", server.port)):  # nor can this be accepted
            assert eventually(lambda: "cannot start a sandbox" in server.log())
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, usual)
        taken = server.sessions("awake")
        assert eventually(lambda: sandboxes() == taken + WARM_SANDBOXES, 60)
        with server.box() as box:
            assert box.python("6 * 7").value == "42"
        assert len(server.log().splitlines()) < 20, server.log()
