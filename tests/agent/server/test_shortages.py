"""A server that is short of open files, or whose launches fail for a while."""

import contextlib
import http.client
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import websocket
from kernels import api
from serving import Served
from support import eventually

from sandbox import SandboxError, backends
from sandbox.agent.server.supply import WARM, Supply

OPEN_FILES = 128


@pytest.fixture(scope="module")
def short(any_backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("short")
    flags = "--backend", any_backend, "--store", folder / "store", "--audit", folder / "audit"
    with Served(*flags, open_files=OPEN_FILES) as server:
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
    broken, failures = threading.Event(), []

    def launch(name, spec):
        if broken.is_set():
            failures.append(name)
            raise SandboxError("the engine is away")
        return backends.launch(name, spec)

    def take():
        return supply.take(None, "ann", lambda status, seconds: None)

    with contextlib.closing(Supply({"backend": any_backend, "launcher": launch}, 8)) as supply:
        assert eventually(lambda: supply._pool.warm == WARM, 60)
        broken.set()
        with pytest.raises(SandboxError, match="the engine is away"):
            for _ in range(WARM + 1):
                take().close()
        assert eventually(lambda: len(failures) > 3 * WARM)
        broken.clear()
        take().close()
        assert eventually(lambda: supply._pool.warm == WARM, 60)
        broken.set()  # so only a warm one can be had
        with take() as box:
            assert box.python("6 * 7").value == "42"
