"""The tokens file changes under a running server."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from serving import TOKENS, ByHand, Served
from support import eventually
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from sandbox import Policy, SandboxError
from sandbox.server.tokens import Tokens, read_tokens
from sandbox.wire import messages as wire

ANN, BOB, NEW = *TOKENS.values(), "new-0123456789abcdef"
BOTH = f"ann {ANN}\nbob {BOB}\n"
SLEEP = "import time; time.sleep(25)"


@pytest.fixture(scope="module")
def watching(any_backend, tmp_path_factory):
    audit = tmp_path_factory.mktemp("watching") / "audit.jsonl"
    flags = "--backend", any_backend, "--shell", "all", "--audit", audit, "--store-mb", 8
    with Served(*flags, constants={"token_watcher._LOOK_SECONDS": 0.05}) as server:
        server.file = server.folder / "tokens"
        server.lines = lambda: [json.loads(line) for line in audit.read_text().splitlines()]
        yield server
        assert not any(token[:12] in server.log() + audit.read_text() for token in (ANN, BOB, NEW))
        assert "Traceback" not in server.log()


@pytest.fixture(autouse=True)
def put_back(request):
    yield
    if "watching" in request.fixturenames:
        server = request.getfixturevalue("watching")
        change(server, lambda: rename_over(server.file, BOTH))


def rename_over(path, text):
    (draft := path.with_name("draft")).write_text(text)
    draft.replace(path)


def change(server, edit, said="Read the tokens again"):
    before = server.log().count(said)
    edit()
    assert eventually(lambda: server.log().count(said) > before), server.log()


def client_of(server, token):
    headers = {"Authorization": f"Bearer {token}", "Accept": "application/json, text/event-stream"}
    return httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=20, verify=False)


def valid(server):
    def is_valid(token):
        with client_of(server, token) as client:
            return client.get("/api").is_success

    return set(filter(is_valid, (ANN, BOB, NEW, BOB[:8])))


def test_it_follows_an_edit_a_rename_and_a_swapped_link(watching):
    folder, file = watching.folder, watching.file
    change(watching, lambda: file.write_bytes(f"\ufeffann {ANN}\r\nnew {NEW}".encode()))
    assert valid(watching) == {ANN, NEW}
    change(watching, lambda: rename_over(file, f"bob {BOB} admin\n"))
    assert valid(watching) == {BOB}

    def link(name, target):
        (folder / "link").symlink_to(target)
        (folder / "link").replace(folder / name)

    # As Kubernetes does it. The two files have the same size and time.
    for version, token in ("..1", ANN), ("..2", NEW):
        (folder / version).mkdir()
        (folder / version / "tokens").write_text(f"ann {token}\n")
        os.utime(folder / version / "tokens", (1, 1))
    link("..data", "..1")
    change(watching, lambda: link("tokens", "..data/tokens"))
    assert valid(watching) == {ANN}
    change(watching, lambda: link("..data", "..2"))
    assert valid(watching) == {NEW}


@pytest.mark.parametrize(
    "text, said",
    [
        ("", "holds no token"),
        (f"ann {ANN}\nbo", "Line 2"),
        (f"ann {ANN}\nbob {BOB[:8]}", "cut short"),
        (f"ann {ANN}\nbob {BOB} ad", "Line 2"),
        (f"ann {ANN}\n{NEW}\n", "Line 2"),
        (f"ann {NEW}\nbob {NEW}\n", "same token"),
        (f"ann {ANN}\nbob {BOB[:8]}\0\0\0\0\0\0\0\0\0\0\0\0\n", "ASCII"),
        (None, "missing"),
    ],
)
def test_a_faulty_file_keeps_the_old_tokens_and_says_why(watching, text, said):
    edit = watching.file.unlink if text is None else lambda: rename_over(watching.file, text)
    change(watching, edit, "The old tokens stay in force")
    assert said in watching.log().splitlines()[-1] and valid(watching) == {ANN, BOB}


def test_sighup_reads_the_file_and_stops_nothing(watching):
    with watching.box() as box:
        box.python("x = 1")
        change(watching, lambda: watching.process.send_signal(signal.SIGHUP))
        assert box.python("x").value == "1" and "0 revoked" in watching.log().splitlines()[-1]


def test_a_public_servers_least_length_holds_for_later_tokens(tmp_path):
    (file := tmp_path / "tokens").write_text(BOTH)
    (tokens := Tokens(read_tokens(file))).require_length(16)
    file.write_text(f"ann {ANN} admin\nbob short\n")
    with pytest.raises(ValueError, match="16 characters"):
        tokens.replace(read_tokens(file))
    assert tokens.name_of(BOB.encode()) == "bob" and not tokens.is_admin("ann")


def test_a_revoked_token_loses_every_connection_and_call_and_no_session(watching):
    def running():
        return [line for line in watching.lines() if line["status"] == "started"]

    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    with (
        watching.box() as others,
        ByHand(watching, BOB) as native,
        client_of(watching, BOB) as http,
        ThreadPoolExecutor() as threads,
    ):
        others.python("x = 'untouched'")
        native.ask(wire.RunPython(code="x = 'kept'", timeout=30))
        native.send(wire.RunPython(id=1, code=SLEEP, timeout=30))
        native.send(wire.RunPython(id=2, code="x = 'ran after the revocation'", timeout=30))

        kernel = http.post("/api/kernels").json()["id"]
        address = f"{watching.url.replace('http', 'ws')}/api/kernels/{kernel}/channels?token={BOB}"
        begun = http.post("/mcp", json={"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello})
        http.headers["Mcp-Session-Id"] = begun.headers["Mcp-Session-Id"]
        params = {"name": "python", "arguments": {"code": SLEEP}}
        call = {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": params}
        with connect(address, proxy=None) as channels, http.stream("GET", "/mcp") as stream:
            header = {"msg_id": "1", "msg_type": "execute_request", "session": "s", "version": "5.3"}
            cell = {"header": header, "parent_header": {}, "metadata": {}, "content": {"code": SLEEP}}
            channels.send(json.dumps(cell | {"channel": "shell"}))
            posted = threads.submit(http.post, "/mcp", json=call)
            keyed = {"Idempotency-Key": "1"}  # so that its client's leaving does not stop it
            plain = threads.submit(http.post, "/v1/sessions/a/python", json={"code": SLEEP}, headers=keyed)
            assert eventually(lambda: len(running()) == 4, 30)

            change(watching, lambda: rename_over(watching.file, f"ann {ANN}\n"))
            for socket in native.socket, channels:
                with pytest.raises(ConnectionClosed):
                    while True:
                        socket.recv(10)
            for read in stream.read, posted.result, plain.result:
                with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
                    read()
        assert eventually(lambda: not running(), 10) and others.python("x").value == "'untouched'"
        assert ("revoke", "bob") in [(line["tool"], line["token_name"]) for line in watching.lines()]

    change(watching, lambda: rename_over(watching.file, f"ann {ANN}\nbob {NEW}\n"))
    with ByHand(watching, NEW, session=native.greeting.session) as back, client_of(watching, NEW) as http:
        assert back.ask(wire.RunPython(code="x", timeout=30)).finished.value.head == "'kept'"
        assert http.delete(f"/api/kernels/{kernel}").is_success


@pytest.mark.parametrize("size", [0, 9 << 20], ids=["saved", "too large to save"])
def test_a_changed_token_stops_the_old_ones_jobs(watching, size):
    options = {"name": f"jobs-{size}", "policy": Policy(["*"])}
    old = watching.box(token=BOB, **options)
    old.python(f"import os; x = os.urandom({size})")
    old.start("sleep 25")
    change(watching, lambda: rename_over(watching.file, f"ann {ANN}\nbob {NEW}\n"))
    with pytest.raises(SandboxError, match="401"):
        old.python("x = None")
    new = watching.box(token=NEW, **options)
    assert new.python("len(x)").value == str(size)
    assert "sleep" not in new.shell("cat /proc/[0-9]*/comm").stdout
    assert all(job.ending for job in new.jobs()) and bool(new.jobs()) == bool(size)
    new.delete()
