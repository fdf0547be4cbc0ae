"""Each row of the server's threat model in docs/security.md, on the plain HTTP front."""

import asyncio
import contextlib
import functools
import json
import os
import re
import select
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
from plain_http import Http, begin_request, refusal
from starlette.requests import Request
from support import eventually

from sandbox.server.http import runs, streaming
from sandbox.server.http.backlog import Backlog
from sandbox.server.http.models import Reply
from sandbox.server.quotas import Quotas
from sandbox.server.refusals import TooMany, TooSlow
from sandbox.server.session import ServerSession

BODIES = {
    "python": {"code": "x = 'changed'"},
    "shell": {"command": "rm mine"},
    "jobs": {"command": "rm mine"},
    "rewind": {"checkpoint": "1"},
    "fork": {"name": "b"},
    "input": {},
}
SLEEPS = "import time; print(flush=True); time.sleep(20)"


@pytest.fixture
def http(strict):
    with Http(strict) as client:
        client.delete_all()  # other tests use this server too
        yield client
        client.delete_all()


@pytest.fixture
def ask_every_route(http, strict):
    """Gives a function that sends a sound request for the session `a` to each route, and returns the replies."""
    paths = http.get(f"{strict.url}/openapi.json").json()["paths"]

    def ask(client, wanted=lambda method, path: True, **options):
        return [
            client.request(
                method,
                strict.url + path.format(name="a", path="mine", id=1),
                json=BODIES.get(path.rpartition("/")[2]) if method == "post" else None,
                **options,
            )
            for path in ["/openapi.json", *paths]
            for method in paths.get(path, ["get"])
            if wanted(method, path)
        ]

    return ask


def test_a_stranger_and_a_leaked_token(http, strict, ask_every_route):
    with Http(strict, "wrong-0123456789abcdef") as stranger:
        replies = ask_every_route(stranger)
        del stranger.headers["Authorization"]
        replies += ask_every_route(  # an address gets logged, so only verl's route takes the token there
            stranger, lambda method, path: path != "/run_code", params={"token": strict.token}
        )
    assert len(replies) > 40 and set(map(refusal, replies)) == {(401, "token")}
    assert not http.page()["sessions"]
    replies.append(http.call("a", "import os; dict(os.environ)", key=strict.token))
    assert not any(strict.token in reply.text for reply in replies)
    stored = list(strict.folder.glob("sandcell-store-*/conversations/*/keys"))
    assert stored and not any(strict.token in path.read_text() for path in [*stored, strict.audit])


def test_a_web_page_and_dns_rebinding(http, strict, ask_every_route):
    for headers in {"Origin": "https://evil.example"}, {"Origin": "null"}, {"Host": "evil.example"}:
        assert set(map(refusal, ask_every_route(http, headers=headers))) == {(403, "forbidden")}
    allowed = {"Origin": "https://app.example"}
    asks = {"Access-Control-Request-Method": "PUT", "Access-Control-Request-Headers": "idempotency-key"}
    with Http(strict, "none") as browser:
        preflight = browser.options("a/files/f", headers=allowed | asks)
    assert preflight.is_success and preflight.headers["Access-Control-Allow-Origin"] == allowed["Origin"]
    for path, content in ("page.html", b"<script>1</script>"), ("a%22%0D.svg", b"<svg onload='1'/>"):
        http.put(f"a/files/{path}", content=content, headers={"Content-Type": "text/html"})
        headers = http.get(f"a/files/{path}", headers=allowed | {"Accept": "text/html"}).headers
        assert (headers["Content-Type"], headers["X-Content-Type-Options"]) == (
            "application/octet-stream",
            "nosniff",
        )
        assert headers["Content-Disposition"] == f"attachment; filename*=UTF-8''{path}"
        assert "sandbox" in headers["Content-Security-Policy"]
    assert "Content-Disposition" in headers["Access-Control-Expose-Headers"]
    missing = http.get("a/files/<script>", headers=allowed)
    assert refusal(missing)[0] == 404 and missing.headers["Access-Control-Allow-Origin"] == allowed["Origin"]


def test_listening_in(http, strict):
    """The front has no socket of its own, so the one that test_guard.py holds to loopback or TLS is all."""
    http.value("a", "1")
    process = f"/proc/{strict.process.pid}"
    descriptors = {os.path.basename(os.path.realpath(each)) for each in Path(process, "fd").iterdir()}
    tables = [Path(process, "net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()]
    listening = [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in descriptors]
    assert listening == [f"0100007F:{strict.port:04X}"]


def test_another_tokens_sessions(http, strict, ask_every_route):
    def makes_none(method, path):
        return (
            "{name}" in path
            and method != "put"
            and not (method == "post" and re.search("python|shell|jobs$", path))
        )

    with Http(strict, strict.tokens["bob"]) as bob:
        never_was = [reply.text for reply in ask_every_route(bob, makes_none)]
        http.value("a", "x = open('mine', 'w').write('ann')")
        replies = ask_every_route(bob, makes_none)
        assert set(map(refusal, replies)) == {(404, "no_such_session")}
        assert [reply.text for reply in replies] == never_was and not bob.page()["sessions"]
        ask_every_route(bob)
        bob.delete_all()
    assert http.value("a", "x, open('mine').read()") == "(3, 'ann')"


def test_asking_for_more(http):
    assert http.post("a/shell", json={"command": "sh -c 'curl --version'"}).json()["status"] == "denied"
    assert refusal(http.post("a/jobs", json={"command": "curl --version"})) == (409, "job_not_started")
    result = http.call("a", "import time; time.sleep(20)", timeout=1000).json()
    assert result["status"] == "timeout" and result["duration"] < 15
    assert refusal(http.call("a", "1", stdin="x" * (4 << 20))) == (413, "too_large")
    assert http.put("a/files/f", content=bytes(5 << 20)).is_success  # above --request-mb, within --disk-mb
    for content in bytes(5 << 20), bytes(9 << 20), iter([bytes(1 << 20)] * 9):
        assert refusal(http.put("a/files/g", content=content)) == (413, "no_room")
    assert http.get("a/files").json()["files"] == [
        {"path": "f", "size": 5 << 20},
        {"path": "given.txt", "size": 14},
    ]


def test_naming_the_servers_things(http, strict, tmp_path):
    (canary := tmp_path / "canary").write_text("the host's")
    for field in "backend", "image", "mounts", "limits", "packages", "policy":
        assert refusal(http.call("a", "1", **{field: "x"})) == (400, "bad_request")
    http.value(
        "a", f"import os; os.symlink({str(canary)!r}, 'file'); os.symlink({str(tmp_path)!r}, 'folder')"
    )
    escaped = str(canary).replace("/", "%2F")
    for path in escaped, "..%2F" * 9 + escaped[3:], "folder/canary", "given.txt%0A", "given.txt%00", "%FF":
        for method in "GET", "PUT", "DELETE":
            assert refusal(http.request(method, f"a/files/{path}"))[0] in (400, 409), (method, path)
    assert refusal(http.get("a/files/file")) == (409, "bad_file") and http.delete("a/files/file").is_success
    assert refusal(http.delete("a%2Ffiles%2Fgiven.txt")) == (400, "bad_request")  # as a user's name
    assert canary.read_text() == "the host's" and http.get("a/files/given.txt").is_success
    http.put("a/files/new", content=b"1")
    logged = [json.loads(line) for line in strict.audit.read_text().splitlines()[-3:]]
    assert [(each["tool"], each["input"], each["status"]) for each in logged] == [
        ("delete", "file", "ok"),
        ("download", "given.txt", "ok"),
        ("upload", "new", "ok"),
    ]


def test_floods_and_a_call_that_is_sent_again(http):
    next(running := http.events("a", SLEEPS))
    count = "n = globals().get('n', 0) + 1"
    with ThreadPoolExecutor() as threads:
        calls = {key: threads.submit(http.call, "a", count, key) for key in "12"}
        assert eventually(lambda: any(call.done() for call in calls.values()))
        http.post("a/interrupt")
    assert sorted(call.result().status_code for call in calls.values()) == [200, 429] and list(running)
    assert all(http.call("a", count, key).is_success for key in "1212") and http.value("a", "n") == "2"
    http.value("b", "1")
    assert (
        refusal(http.call("c", "1")) == refusal(http.post("a/fork", json={"name": "c"})) == (429, "too_many")
    )
    assert [session["name"] for session in http.page()["sessions"]] == ["a", "b"]
    fork = functools.partial(http.post, "a/fork", json={"name": "c"}, headers={"Idempotency-Key": "fork"})
    assert fork().status_code == 429 and http.delete("b").is_success and fork().status_code == 201


def test_a_waiting_request_whose_client_has_gone_frees_its_place_and_never_runs(http, strict):
    http.value("a", "x = 1")
    for line, body in (
        ("POST /v1/sessions/a/python", b'{"code": "x = 2"}'),
        ("POST /v1/sessions/a/reset", b""),
    ):
        headers = "Content-Type: application/json", f"Content-Length: {len(body)}"
        next(running := http.events("a", SLEEPS))
        send = functools.partial(begin_request, strict, line, *headers, body=body)
        with send() as first, send() as second:  # one waits, and one finds no place
            (refused,), _, _ = select.select([first, second], [], [], 60)
            assert b" 429 " in refused.recv(20)
        assert eventually(lambda: http.get("a/jobs").is_success) and http.get("a").json()["is_running"]
        http.post("a/interrupt")
        assert list(running) and http.value("a", "x") == "1"


def test_slow_and_vanished_clients(http, strict):
    http.put("a/files/f", content=bytes(7 << 20))
    with contextlib.ExitStack() as stalled:
        stalled.enter_context(begin_request(strict, "GET /v1/sessions/a/files/f")).recv(1)
        assert http.value("a", "1") == "1"  # nobody waits for that reader

        def is_full_after_one_more():
            line = "PUT /v1/sessions/a/files/f"
            stalled.enter_context(
                begin_request(strict, line, f"Content-Length: {8 << 20}", body=bytes(6 << 20))
            )
            return b"on their way" in http.get("a/files/f").content[:200]

        assert any(is_full_after_one_more() for _ in range(20))
        assert http.value("a", "1") == "1"
    assert eventually(lambda: http.get("a/files/f").content == bytes(7 << 20))

    body = json.dumps({"code": "import time; x = 1; time.sleep(1.9); x = 2"}).encode()
    headers = "Content-Type: application/json", f"Content-Length: {len(body)}"
    with begin_request(strict, "POST /v1/sessions/a/python", *headers, body=body):
        assert eventually(lambda: http.get("a").json()["is_running"])
    assert http.value("a", "globals().get('x', 1)") == "1"


async def test_an_upload_that_trickles_is_dropped_and_kept_replies_are_bounded(monkeypatch):
    async def trickle():
        await asyncio.sleep(0.01)
        return next(pieces)

    pieces = iter([{"type": "http.request", "body": b"x", "more_body": n < 99} for n in range(100)])
    monkeypatch.setattr(streaming, "_QUIET_SECONDS", 0.05)
    with pytest.raises(TooSlow):
        [piece async for piece in streaming.pieces_of(Request({"type": "http"}, trickle))]

    kept, session = runs.KeyedRuns(), Mock(has_ended=False)
    for key in range(40):
        kept.add(session, key, run := runs.Run(b""))
        run.has_begun, run.reply = True, Reply(200, bytes(1 << 20))
        kept.finish(session, key)
    assert [key for key in range(40) if kept.find(session, key)] == list(range(25, 40))


async def test_kept_replies_go_with_their_session():
    kept = runs.KeyedRuns()
    ended, other = (ServerSession(MagicMock(), "ann", "named", name, None) for name in "ab")
    for session in ended, other:
        kept.add(session, b"key", run := runs.Run(b""))
        run.has_begun, run.reply = True, Reply(200, b"{}")
        kept.finish(session, b"key")
    await ended.end(delete=False)
    assert kept.find(ended, b"key") is None and kept.find(other, b"key")


def test_a_tokens_unfinished_requests_are_bounded_in_bytes():
    backlog = Backlog(SimpleNamespace(quotas=Quotas(request_mb=1), metrics=Mock()))
    for _ in range(2):
        with contextlib.ExitStack() as held:
            held.enter_context(backlog.holding("ann", 16 << 20))
            held.enter_context(backlog.holding("bob", 1))
            with pytest.raises(TooMany, match="--request-mb"):
                held.enter_context(backlog.holding("ann", 1))
