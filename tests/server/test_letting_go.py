"""What a crowd or a slow client took, the server gets back."""

import contextlib
import ctypes
import json
import os
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import websocket
from kernels import api
from serving import TOKENS, Served
from support import eventually, missing

HEAD = b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nAuthorization: token %b\r\n" % TOKENS["ann"].encode()


@pytest.fixture(scope="module")
def hasty(any_backend):
    constants = {
        "anyio._backends._asyncio._threadpool.max_idle_time": 0.2,
        "guard._BODY_SECONDS": 1,
        "connections._SILENT_SECONDS": 1,
        "listening._PING_SECONDS": 0.1,
        "listening._PONG_SECONDS": 1.5,
        "listening._TCP_OPTIONS": {socket.TCP_USER_TIMEOUT: 1000},
    }
    with Served("--backend", any_backend, constants=constants) as server:
        yield server
        assert "Traceback" not in server.log()


def thread_count(server):
    return len(os.listdir(f"/proc/{server.process.pid}/task"))


def test_a_crowds_threads_end_and_its_calls_and_sessions_outlast_them(hasty):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(16) as threads:
        before, busiest = thread_count(hasty), []
        boxes = [stack.enter_context(hasty.box()) for _ in range(16)]
        all_running = threading.Barrier(16, action=lambda: busiest.append(thread_count(hasty)))

        def call(number):
            code = f"x = {number}; print(end='.', flush=True)\nimport time; time.sleep(3); x"
            return boxes[number].python(code, on_output=lambda text: all_running.wait(30)).value

        numbers = [str(number) for number in range(16)]
        assert list(threads.map(call, range(16))) == numbers and busiest[0] >= before + 8
        assert eventually(lambda: thread_count(hasty) <= before + 2)
        assert [box.python("x").value for box in boxes] == numbers


@pytest.mark.parametrize(
    "sent, reply",
    [(b"", b""), (HEAD, b""), (HEAD + b"Content-Length: 10\r\n\r\nhalf", b"HTTP/1.1 408")],
    ids=["nothing", "half the headers", "half the body"],
)
def test_a_client_that_stops_sending_is_dropped(hasty, sent, reply):
    with socket.create_connection(("127.0.0.1", hasty.port), 30) as client, client.makefile("rb") as stream:
        client.sendall(sent)
        assert stream.read()[:12] == reply


def test_a_client_that_stops_reading_is_dropped_and_holds_up_nobody(hasty):
    kernel_id = api(hasty, "POST").json()["id"]

    def connections():
        return api(hasty, "GET", f"/{kernel_id}").json()["connections"]

    # Unlike Channels, this client reads nothing in the background.
    url = f"ws://127.0.0.1:{hasty.port}/api/kernels/{kernel_id}/channels?token={hasty.token}"
    small_buffer = [(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)]
    client = websocket.create_connection(url, sockopt=small_buffer, http_no_proxy=["*"])
    with contextlib.closing(client.sock), hasty.box() as other:
        assert connections() == 1
        header = {"msg_id": "1", "msg_type": "execute_request"}
        client.send(json.dumps({"header": header, "content": {"code": "#" * 100_000}}))  # it is echoed
        assert other.python("6 * 7").value == "42"
        assert eventually(lambda: connections() == 0)
    assert api(hasty, "DELETE", f"/{kernel_id}").status_code == 204


def test_an_idle_jupyter_client_that_answers_no_ping_stays_and_a_dead_one_goes(hasty):
    kernel_id = api(hasty, "POST").json()["id"]
    url = f"ws://127.0.0.1:{hasty.port}/api/kernels/{kernel_id}/channels?token={hasty.token}"
    idle, dead = (websocket.create_connection(url, http_no_proxy=["*"], timeout=30) for _ in range(2))
    with contextlib.closing(idle.sock), contextlib.closing(dead.sock):
        # A filter that drops each packet for this socket, as if its machine were off.
        drop_all, attach_filter = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0)), 26
        program = struct.pack("HP", 1, ctypes.addressof(drop_all))
        try:
            dead.sock.setsockopt(socket.SOL_SOCKET, attach_filter, program)
        except PermissionError:
            missing("this kernel lets only root put a filter on a TCP socket")
        time.sleep(2)
        assert eventually(lambda: api(hasty, "GET", f"/{kernel_id}").json()["connections"] == 1)
        idle.send(json.dumps({"header": {"msg_id": "1", "msg_type": "kernel_info_request"}}))
        assert [json.loads(idle.recv())["msg_type"] for _ in range(2)] == ["status", "kernel_info_reply"]
    api(hasty, "DELETE", f"/{kernel_id}")
