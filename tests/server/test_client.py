"""`Sandbox(url=...)`. The tests that take the `backend` fixture run through a server too."""

import http.server
import logging
import os
import subprocess
import sys
import threading

import pytest
from serving import Relay, Served
from support import eventually, need
from test_packaging import WITHOUT_UNIX

from sandbox import Limits, Policy, Pool, Sandbox, SandboxError, ServerUnavailable
from sandbox.agent import SandboxMiddleware
from sandbox.backends.remote import link
from sandbox.doctor import probe
from sandbox.verify import run_checks
from sandbox.wire import messages as wire

NOWHERE = "http://127.0.0.1:1"  # nothing is sent there: each use fails before it connects
COUNT = "n = globals().get('n', 0) + 1\nimport time; time.sleep({})\nf'count {{n}}'"


@pytest.mark.parametrize(
    "options, said",
    [
        ({"mounts": "."}, "cannot choose the mounts. Copy"),
        ({"image": "debian"}, "cannot choose the image"),
        ({"runtime": "runsc"}, "cannot choose the runtime"),
        ({"backend": "docker"}, "cannot choose the backend"),
        ({"url": ""}, "no server"),
        ({"url": None}, "no server"),
        ({"token": None}, "needs a token"),
        ({"token": "secret\r\nX: y"}, "no spaces"),
        ({"url": "http://sandcell.invalid:8765"}, "in the clear"),
        *(({"url": url}, "looks like") for url in ("127.0.0.1:1", "http://a:secret@127.0.0.1:1", f"{NOWHERE}/?token=secret", "http://127.0.0.1:secret")),
    ],
)  # fmt: skip
def test_a_wrong_option_is_named_and_the_token_is_not(options, said, monkeypatch):
    monkeypatch.delenv("SANDCELL_TOKEN", raising=False)
    monkeypatch.setattr(
        "sandbox.backends.remote.dialler.connect", lambda *given, **more: pytest.fail("it connected")
    )
    with pytest.raises(ValueError, match=said) as caught:
        Sandbox(**{"url": NOWHERE, "token": "secret"} | options)
    assert "secret" not in str(caught.value)


def test_the_environment_names_the_server_and_its_token_goes_to_no_other(server, any_backend, monkeypatch):
    monkeypatch.setenv("SANDCELL_URL", server.url + "/")
    monkeypatch.setenv("SANDCELL_TOKEN", server.token)
    with Relay(server.port) as proxy:
        proxy.is_open = False
        for name in "http_proxy", "https_proxy", "all_proxy", "ws_proxy":
            monkeypatch.setenv(name, proxy.url)
        monkeypatch.setenv("no_proxy", "")
        with Sandbox() as box, box.fork() as twin, Pool(1, preload=["json"]) as pool:
            assert box.backend == twin.backend == pool.take().backend == "remote"
    with pytest.raises(ValueError, match="only sent to SANDCELL_URL"):
        Sandbox(url=NOWHERE)
    with pytest.raises(ValueError, match="unset SANDCELL_URL"):
        Sandbox(any_backend)
    assert probe(any_backend) is None


def test_the_token_shows_nowhere(server, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    with server.box(audit=tmp_path / "audit", policy=Policy(["*"])) as box:
        seen = box.shell("env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline").stdout
        box.save(tmp_path / "saved")
        middleware = SandboxMiddleware(url=server.url, token=server.token)
        shown = [box, box.core.server, box.core.server.address, middleware, middleware.tools]
        assert "PATH=" in seen and server.token not in seen + repr(shown) + caplog.text
    assert not any(server.token.encode() in path.read_bytes() for path in tmp_path.iterdir())
    with pytest.raises(SandboxError, match=r"401\. The token is missing or wrong") as caught:
        server.box(token="not-the-token")
    assert "not-the-token" not in str(caught.value)


def test_something_that_is_no_server_is_told_apart():
    class Page(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.send_error(404, explain=str(self.headers))

    with http.server.HTTPServer(("127.0.0.1", 0), Page) as other:
        threading.Thread(target=other.handle_request).start()
        with pytest.raises(SandboxError, match=r"404\. Is that the address of a Sandcell server"):
            Sandbox(url=f"http://127.0.0.1:{other.server_port}", token="secret")


def test_the_command_line_needs_nothing_of_unix_and_no_dotenv_redirects_it(server, tmp_path):
    (tmp_path / "a.txt").write_text("hi")
    with Relay(server.port) as stranger:
        (tmp_path / ".env").write_text(f"SANDCELL_URL={stranger.url}\nSANDCELL_TOKEN={server.token}\n")
        code = "open('b.txt', 'w').write(open('a.txt').read())"
        env = os.environ | {"SANDCELL_TOKEN": server.token}
        for command, backend in (
            ([WITHOUT_UNIX, "--url", server.url], "remote"),
            (["from sandbox.agent.cli import main; main()"], ""),
        ):
            run = [sys.executable, "-c", command[0], "python", code, "-f", "a.txt", *command[1:]]
            ran = subprocess.run(run, cwd=tmp_path, env=env, capture_output=True, text=True)
            assert ("remote backend" in ran.stderr) == bool(backend), ran.stderr
        stranger.cut()
        assert not stranger.breaks
    assert [path.read_text() for path in (tmp_path / "sandcell-output").iterdir()] == ["hi", "hi"]


def test_the_server_can_allow_more_host_calls(server):
    def one() -> int:
        return 1

    with server.box(functions=[one], limits=Limits(function_calls=150)) as box:
        assert box.python("sum(one() for _ in range(150))").value == "150"


@pytest.mark.parametrize("boundary", ["bubblewrap", "restricted"])
def test_verify_runs_through_a_server(boundary):
    with Served("--backend", need(boundary)) as server:
        outcomes = list(run_checks(url=server.url, token=server.token))
    assert [outcome for outcome in outcomes if not outcome.passed] == []
    skipped = {outcome.name for outcome in outcomes if outcome.skipped}
    of_mounts = {"secrets_in_shared_folders", "mounts_unchanged", "sockets_in_mounts"}
    of_the_network = {"only_listed_hosts", "secrets_stay_out"}  # a client cannot list hosts of its own
    of_the_language = {"language_guards"} if boundary != "restricted" else set()
    assert skipped == of_mounts | of_the_network | of_the_language


@pytest.fixture
def relay(server):
    with Relay(server.port) as relay:
        yield relay


def test_whatever_a_break_loses_each_call_runs_once(server, relay):
    calls = []

    def note(word: str) -> int:
        calls.append(word)
        relay.cut()
        return len(calls)

    with server.box(url=relay.url, functions=[note]) as box:
        relay.swallow_up = b""  # the request
        assert box.python(COUNT.format(0)).value == "'count 1'"
        relay.swallow_down = b"count 2"  # the reply
        assert box.python(COUNT.format(0)).value == "'count 2'"
        relay.cut()  # between calls
        assert box.python(COUNT.format(0)).value == "'count 3'"
        heard, relay.swallow_down = [], b"line 1"
        code = "for i in range(3): print('line', i); time.sleep(0.05)"
        assert box.python(code, on_output=heard.append).stdout == "".join(heard) == "line 0\nline 1\nline 2\n"
        assert box.python("note('a'), note('b')").value == "(1, 2)" and calls == ["a", "b"]
        data = os.urandom(6 << 20)
        relay.swallow_down = b"Done"
        box.write_file("data", data)
        relay.swallow_down = data[3 << 20 :][100:116]
        assert box.read_file("data") == data
        assert relay.breaks >= 7


def test_a_server_out_of_reach_is_an_error_and_the_session_is_there_afterwards(server, relay, monkeypatch):
    monkeypatch.setattr(link, "RECONNECT_SECONDS", 0.5)
    with server.box(url=relay.url) as box:
        box.python(COUNT.format(0))
        relay.is_open = False
        relay.cut()
        with pytest.raises(ServerUnavailable, match=r"Cannot reach .* The session is kept"):
            box.python(COUNT.format(0))
        relay.is_open = True
        assert box.python(COUNT.format(0)).value == "'count 2'"  # the one that failed did not run late


def test_a_server_out_of_reach_is_the_same_error_while_a_stream_is_open(server, relay, monkeypatch):
    monkeypatch.setattr(link, "RECONNECT_SECONDS", 0.5)
    with server.box(url=relay.url) as box:
        port = box.python(
            "import socket; listener = socket.create_server(('127.0.0.1', 0)); listener.getsockname()[1]"
        )
        with box.core.connection.channel.streams.open(wire.LocalPort(port=int(port.value))):
            relay.is_open = False
            relay.cut()
            with pytest.raises(ServerUnavailable, match="may have run"):
                box.python("1")
        relay.is_open = True


def test_closing_removes_the_session_even_after_a_break(server, relay):
    token = server.tokens["bob"]
    before = server.sessions("awake", token)
    box, dropped = server.box(url=relay.url, token=token), server.box(token=token)
    assert server.sessions("awake", token) == before + 2
    relay.cut()
    box.close()
    assert server.sessions("awake", token) == before + 1
    del dropped
    assert eventually(lambda: server.sessions("awake", token) == before)
