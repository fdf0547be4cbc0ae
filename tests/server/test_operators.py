"""`sandcell sessions --url`, and the routes under it."""

import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from listeners import http_server
from serving import TOKENS, Served
from support import eventually

from sandbox import Policy
from sandbox.agent.cli import main

ANN, BOB, ROOT = *TOKENS.values(), "root-0123456789abcdef"


@pytest.fixture(scope="module")
def operated(any_backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("operated")
    flags = (
        "--backend",
        any_backend,
        "--shell",
        "all",
        "--audit",
        folder / "audit",
        "--store",
        folder / "store",
    )
    with Served(*flags, tokens=TOKENS | {"root": f"{ROOT} admin"}) as server:
        server.lines = lambda: [json.loads(line) for line in (folder / "audit").read_text().splitlines()]
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
def sessions(operated, monkeypatch, capsys):
    """Runs the command with a token, and gives its exit status and all that it printed."""
    monkeypatch.setattr("sandbox.agent.cli._prepare_process", lambda: None)

    def run(token, *words, url=operated.url):
        monkeypatch.setenv("SANDCELL_TOKEN", token)
        return main(["sessions", "--url", url, *words]), "".join(capsys.readouterr())

    run.listed = lambda token: {
        f"{each['owner']}/{each['id']}": each for each in json.loads(run(token, "--json")[1])["sessions"]
    }
    return run


def client_of(server, token):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=60)


def test_an_administrator_sees_what_runs_and_stops_it_and_nobody_else_can(operated, sessions):
    code = "# \x1b]0;title\x07\x9b2J\u202e\nimport time; held = b'x' * (80 << 20)\n"
    code += "while time.process_time() < 0.3: pass\nprint(1); time.sleep(25)"
    running = threading.Event()
    with (
        operated.box(policy=Policy(["*"])) as box,
        client_of(operated, BOB) as bob,
        ThreadPoolExecutor() as threads,
    ):
        kernel = f"bob/{bob.post('/api/kernels').json()['id']}"
        box.start("sleep 25")
        call = threads.submit(box.python, code, on_output=lambda text: running.set())
        assert running.wait(30)
        (busy,) = sessions.listed(ANN)
        listed = sessions.listed(ROOT)
        assert list(sessions.listed(BOB)) == [kernel] and list(listed) == [busy, kernel]
        seen = listed[busy]
        assert (seen["state"], seen["call"]["input"], seen["jobs"]) == ("running", code, ["sleep 25"])
        assert 80 < seen["memory_mb"] < 200 and 0.3 <= seen["cpu_seconds"] < 10 and seen["age_seconds"] > 0.3
        assert (listed[kernel]["state"], listed[kernel]["kind"]) == ("idle", "jupyter")
        heading, first, _ = sessions(ROOT)[1].splitlines()
        assert first.isprintable() and "job: sleep 25; python for" in first and r"\x1b]0;title" in first
        assert first.index("running") == heading.index("STATE")

        before = len(operated.lines())
        for action in "interrupt", "end":
            assert sessions(BOB, action, busy) == sessions(BOB, action, "ann/absent")
            assert sessions(ROOT, action, busy.removeprefix("ann/"))[0] == 125  # that would be its own
        assert not call.done() and sessions(ROOT, "interrupt", busy)[0] == 0
        assert "nterrupted" in call.result().observation and box.python("len(held)").ok
        assert sessions(ROOT, "end", busy)[0] == sessions(BOB, "end", kernel.removeprefix("bob/"))[0] == 0
        assert not sessions.listed(ROOT) and box.python("held").state == "lost"
    acts = [
        line
        for line in operated.lines()[before:]
        if line["tool"] != "python" and "absent" not in line["input"]
    ]
    assert [(line["token_name"], line["tool"], line["input"], line["verdict"]) for line in acts] == [
        ("bob", "interrupt", busy, "refused"),
        ("bob", "end", busy, "refused"),
        ("root", "interrupt", busy, "allowed"),
        ("root", "end", busy, "allowed"),
        ("bob", "end", kernel, "allowed"),
        ("root", "list", "", "allowed"),
    ]


def test_files_over_http_are_logged_and_a_listing_has_pages_and_outlasts_a_restart(operated, sessions):
    with client_of(operated, ANN) as ann:
        before = len(operated.lines())
        ann.put("/v1/sessions/a/files/in/data", content=b"1")
        ann.get("/v1/sessions/a/files/in/data")
        ann.get("/v1/sessions/a/files/absent")
        assert [
            (line["session"], line["tool"], line["input"], line["status"])
            for line in operated.lines()[before:]
        ] == [
            ("a", "upload", "in/data", "ok"),
            ("a", "download", "in/data", "ok"),
            ("a", "download", "absent", "error"),
        ]
        ann.post("/v1/sessions/b/python", json={"code": "import time\nwhile time.process_time() < 0.2: pass"})
        first = ann.get("/v1/admin/sessions?limit=1").json()
        second = ann.get("/v1/admin/sessions", params={"after": first["next"]}).json()
    assert [each["id"] for each in first["sessions"] + second["sessions"]] == ["a", "b"] and not second[
        "next"
    ]
    operated.stop()
    operated.start()
    seen = sessions.listed(ROOT)["ann/b"]
    assert (seen["state"], seen["memory_mb"], seen["created"]) == (
        "asleep",
        0,
        second["sessions"][0]["created"],
    )
    assert seen["cpu_seconds"] >= 0.2 and sessions(ROOT, "end", "ann/a", "ann/b")[0] == 0
    assert eventually(lambda: not sessions.listed(ANN))


@pytest.mark.parametrize(
    "token, words, said",
    [
        ("wrong", [], "401"),
        (ANN, ["end"], "SESSION"),
        (ANN, ["end", "ann/"], "SESSION"),
        (ANN, ["delete", "a"], "`end`"),
    ],
)
def test_a_mistake_is_named(sessions, token, words, said):
    status, printed = sessions(token, *words)
    assert status == 125 and said in printed


def test_the_token_follows_no_redirect(sessions):
    asked = []

    class Redirecting(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(307)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with http_server(Redirecting) as port:
        status, printed = sessions(ANN, url=f"http://127.0.0.1:{port}")
    assert status == 125 and "answered 307" in printed and len(asked) == 1
