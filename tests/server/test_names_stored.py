"""Named sessions outlast their server. Starting one is slow, so these tests go on with the same store."""

import functools
import signal
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from plain_http import Http, keyed, refusal
from serving import Served

from sandbox import SessionLost

SLEEPS = "import time; x = 'cut'; print(flush=True); time.sleep(25)"


@pytest.fixture(scope="module")
def storing(any_backend, tmp_path_factory):
    """The store must never be made anew. `old` is from a release in which only MCP had names."""
    folder = tmp_path_factory.mktemp("storing")
    with tarfile.open(Path(__file__).parents[1] / "cases/server-names-1.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    with Served("--backend", any_backend, "--store", folder / "store") as server:
        server.stored_id = (folder / "id").read_text()
        yield server
        assert "Traceback" not in server.log()


def test_stored_sessions_and_keys_open(storing):
    with Http(storing) as http:
        assert [http.get(name).json()["state"] for name in ("old", "new")] == ["asleep", "asleep"]
        assert http.get("old/files/a.txt").text == "kept" and http.value("old", "x") == "[1, 2]"
        assert refusal(http.call("new", "n = 1", key="first")) == (409, "already_ran")
        assert refusal(http.call("new", "n = 2", key="first")) == (422, "key_reused")
    with storing.box(name="new") as box:
        assert box.id == storing.stored_id


def test_a_request_that_comes_while_the_server_stops_runs_once_when_it_is_back(storing):
    with storing.box(name="stopped") as box, Http(storing) as http, ThreadPoolExecutor() as threads:
        box.python("x = 1")
        next(busy := http.events("busy", "import time; print(flush=True); time.sleep(0.5)"))
        storing.process.terminate()  # it lets that call finish
        late = threads.submit(lambda: (box.write_file("f", "hi"), box.python("x += 1; x, open('f').read()")))
        assert storing.stop() == 0 and list(busy)[-1][0] == "result"
        storing.start()
        assert late.result()[1].value == "(2, 'hi')" and box.python("x").state == "kept"


def call_tool(http, server, name, code):
    """Returns the structured content of a call over MCP."""
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    headers = {"Accept": "application/json, text/event-stream"}
    for method, params in (
        ("initialize", hello),
        ("tools/call", {"name": "python", "arguments": {"code": code}}),
    ):
        message = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
        reply = http.post(f"{server.url}/mcp/{name}", json=message, headers=headers)
        headers["Mcp-Session-Id"] = reply.headers["Mcp-Session-Id"]
    return reply.json()["result"]["structuredContent"]


def test_after_a_kill_no_call_runs_again_and_each_loss_is_told(storing):
    running = threading.Event()
    with (
        storing.box(name="shared") as first,
        storing.box(name="shared") as second,
        Http(storing) as http,
        ThreadPoolExecutor() as threads,
    ):
        assert http.value("shared", "x = 1") is None
        second.python("x = 2")
        second.flush()
        cut = threads.submit(first.python, SLEEPS, on_output=lambda text: running.set())
        assert http.call("a", "x = 1", key="done").is_success and http.post("a/flush").status_code == 204
        next(events := http.events("a", SLEEPS, key="cut"))
        assert running.wait(60)
        storing.stop(signal.SIGKILL)
        events.close()
        storing.start()

        assert "x = 'cut'" in cut.result().observation and cut.result().state == "lost"
        with pytest.raises(SessionLost, match="x = 'cut'"):
            second.save("never")
        result = second.python("x")
        assert (result.value, result.state) == ("2", "lost")
        with storing.box(name="shared") as third:
            assert third.python("x").observation == "2" and third.id == first.id
        assert refusal(http.post("shared/flush")) == (409, "session_lost")
        for call in lambda: http.call("shared", "x").json(), lambda: call_tool(http, storing, "shared", "x"):
            told = call()
            assert (told["value"], told["state"]) == ("2", "lost") and "x = 'cut'" in told["notes"][0]
            assert call()["state"] == "kept"
        assert second.python("x").state == "kept"

        for key, code in ("done", "x = 1"), ("cut", SLEEPS):
            assert refusal(http.call("a", code, key=key)) == (409, "already_ran")
        assert "is gone" in http.get("a/files").json()["notes"][0]
        assert refusal(http.post("a/flush")) == (409, "session_lost")
        fork = functools.partial(http.post, "a/fork", json={"name": "b"}, headers=keyed("fork"))
        assert refusal(refused := fork()) == (409, "session_lost") and "x = 'cut'" in refused.text
        result = http.call("a", "x").json()
        assert (result["value"], result["state"]) == ("1", "lost")
        assert fork().status_code == 201
