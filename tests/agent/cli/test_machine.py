import json
import signal
from pathlib import Path

from support import need, why_not

from sandbox import verify
from sandbox.backends import NAMES
from sandbox.verify.check import Check, expect


def test_doctor_says_what_works_and_what_auto_takes(sandcell):
    report = json.loads(sandcell("doctor", "--json", backend=None).out)
    assert {name: each["works"] for name, each in report["backends"].items()} == {
        n: not why_not(n) for n in NAMES
    }
    assert all(
        ("watchdog" in each.get("limits", "")) == each["works"] for each in report["backends"].values()
    )
    assert report["auto"] == json.loads(sandcell("python", "1", "--json", backend=None).out)["backend"]


def test_doctor_tries_the_server_that_the_environment_names(sandcell, server, monkeypatch):
    monkeypatch.setenv("SANDCELL_URL", server.url)
    monkeypatch.setenv("SANDCELL_TOKEN", server.token)
    assert json.loads(sandcell("doctor", "--json", backend=None).out)["auto"] == "remote"
    monkeypatch.setenv("SANDCELL_TOKEN", "another")
    report = json.loads(sandcell("doctor", "--json", backend=None).out)
    assert report["auto"] is None and "token is missing or wrong" in report["backends"]["remote"]["problem"]


def test_doctor_fails_with_the_remedy_when_the_image_is_missing(sandcell):
    need("docker")
    run = sandcell("doctor", "--image", "sandcell-test-absent:0", backend=None)
    assert run.status == 1
    assert "Pull or build" in run.out


def test_build_without_an_engine_gives_the_remedy(sandcell, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{Path('none.sock').resolve()}")
    run = sandcell("build", backend=None)
    assert (run.status, run.err.count("\n")) == (125, 1)
    assert "DOCKER_HOST" in run.err


def test_mcp_serves_with_the_flags_and_ends_on_sigterm(spawn):
    Path("a.txt").write_text("shared")
    server = spawn("mcp", "-f", "a.txt")

    def send(method, params, **id):
        print(
            json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **id}),
            file=server.stdin,
            flush=True,
        )
        return json.loads(server.stdout.readline())["result"] if id else None

    client = {"name": "test", "version": "1"}
    send("initialize", {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}, id=1)
    send("notifications/initialized", {})
    result = send("tools/call", {"name": "terminal", "arguments": {"command": "cat a.txt"}}, id=2)
    assert result["content"][0]["text"] == "shared"
    server.terminate()
    assert server.wait(timeout=20) == -signal.SIGTERM
    assert "Traceback" not in server.stderr.read()


def test_verify_passes_on_a_real_sandbox(sandcell, any_backend):
    run = sandcell("verify", "--json")
    report = json.loads(run.out)
    assert (run.status, report["passed"], report["backend"]) == (0, True, any_backend)
    assert [check["name"] for check in report["checks"]] == [check.name for check in verify.CHECKS]


def test_verify_shows_a_broken_promise_and_fails(sandcell, monkeypatch):
    checks = [
        Check("holds", "It holds.", lambda _: None),
        Check("leaks", "No leak.", lambda _: expect(0, "leaked")),
    ]
    monkeypatch.setattr(verify, "CHECKS", checks)
    run = sandcell("verify")
    assert run.status == 1
    assert run.out.startswith("pass  holds  It holds.\nFAIL  leaks  No leak.\n      leaked\n")
    assert "1 passed, 1 failed" in run.out
