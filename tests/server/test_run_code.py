"""SandboxFusion's route: its verdicts, and each row of the server's threat model that applies to it."""

import base64
import contextlib
import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from plain_http import Http, begin_request, refusal
from support import eventually

SLEEPS = "import time; time.sleep(20)"


@pytest.fixture(scope="module")
def http():
    with httpx.Client(timeout=60, verify=False, trust_env=False) as client:
        yield client


@pytest.fixture
def post(http, strict):
    """Gives a function that sends a request as verl does: every field, and the token in the address."""

    def post(code, to=strict, token=None, headers=None, **fields):
        body = {
            "compile_timeout": 10,
            "run_timeout": 10,
            "code": code,
            "stdin": None,
            "memory_limit_MB": 1024,
        }
        body |= {"language": "python", "files": {}, "fetch_files": [], **fields}
        headers = {"Content-Type": "application/json", **(headers or {})}
        return http.post(
            f"{to.url}/run_code?token={token or to.token}", content=json.dumps(body), headers=headers
        )

    return post


def outcome(response):
    reply = response.raise_for_status().json()
    run = reply["run_result"] or {}
    return reply["status"], run.get("status"), run.get("return_code"), run.get("stdout")


def encoded(data):
    return base64.b64encode(data).decode()


def programs_of(server, token=None):
    with Http(server, token) as client:
        sessions = client.get(f"{server.url}/v1/admin/sessions").json()["sessions"]
    return [session for session in sessions if session["kind"] == "run_code"]


def test_each_way_that_a_program_can_end(post):
    echo = "import sys; print(sys.stdin.read() * 2, end='')"
    text = "北京\r\n" * 20_000  # far above --output-chars
    assert outcome(post(echo, stdin=text)) == ("Success", "Finished", 0, text * 2)
    assert outcome(post("print(__name__); exit(3)")) == ("Failed", "Finished", 3, "__main__\n")
    assert outcome(post("def f(:")) == outcome(post("input()")) == ("Failed", "Finished", 1, "")
    assert post("1 / 0").json()["run_result"]["stderr"].endswith("ZeroDivisionError: division by zero\n")
    assert outcome(post("import os; os.abort()")) == ("Failed", "Finished", -6, "")
    assert outcome(post("while True: pass", run_timeout=0.1)) == ("Failed", "TimeLimitExceeded", None, "")
    allocates = "x = b'x' * (70 << 20)"
    assert outcome(post(allocates, memory_limit_MB=-1))[0] == "Success"
    status, run_status, code, _ = outcome(post(allocates, memory_limit_MB=48))
    assert (status, run_status) == ("Failed", "Finished") and code


def test_files_go_in_and_come_out_and_no_program_meets_anothers(post):
    code = "import helper; open('out', 'wb').write(open('in/a', 'rb').read()[::-1]); open('empty', 'w')"
    files = {"./in/a": encoded(bytes(range(256))), "helper.py": "", "none": None}
    reply = post(code, files=files, fetch_files=["./out", "empty", "missing", "in"]).json()
    assert reply["files"] == {"./out": encoded(bytes(range(256))[::-1]), "empty": ""}
    assert outcome(post("import os; print(sorted(os.listdir()))"))[3] == "['given.txt', 'program.py']\n"
    large = post("open('a', 'w').write('a' * (2 << 20))", fetch_files=["a", "./a"])
    assert refusal(large) == (409, "limit_exceeded")
    assert refusal(post("1", files={"a": "", "a/b": ""})) == (409, "bad_file")


def test_bash_has_the_servers_policy(post, server):
    script = "read a b\nf() { echo $((a + b)); }\nf | rev\nexit 4"
    assert outcome(post(script, server, language="bash", stdin="5 7\n")) == ("Failed", "Finished", 4, "21\n")
    assert outcome(post("if then", server, language="bash"))[:3] == ("Failed", "Finished", 2)
    assert outcome(post("wc -l", language="bash", stdin="a\nb\n")) == ("Success", "Finished", 0, "2\n")
    refused = post("curl --version", language="bash").json()
    assert refused["status"] == "SandboxError" and "`curl`" in refused["message"]
    assert "--shell all" in refused["message"] and refused["run_result"] is None


def test_bad_requests_and_naming_the_servers_things(post, tmp_path):
    (canary := tmp_path / "canary").write_text("the host's")
    for fields in [
        {"language": "cpp"},
        {"run_timeout": 0},
        {"memory_limit_MB": 1},
        {"memory_limit_MB": False},
        {"run_timeout": True},
        {"stdin": "\ud800"},
        {"files": {"a": "not base64!"}},
        {"files": {"program.py": ""}},
        {"files": {str(canary): ""}},
        {"files": {"a/../../b": ""}},
        {"fetch_files": [str(canary)]},
        {"fetch_files": ["\0"]},
        {"files": {"\ud800": ""}},
        {"fetch_files": ["\ud800"]},
    ]:
        assert refusal(post("1", **fields)) == (400, "bad_request"), fields
    linked = post(f"import os; os.symlink({str(canary)!r}, 'a')", fetch_files=["a"], mounts=[str(tmp_path)])
    assert linked.json()["files"] == {} and canary.read_text() == "the host's"
    assert refusal(post("1", stdin="x" * (4 << 20))) == (413, "too_large")


def test_strangers_web_pages_and_a_leaked_token(post, http, strict):
    body = {
        "code": "import os; print(os.environ)",
        "language": "python",
        "files": {"in": ""},
        "fetch_files": ["in"],
    }
    address = f"{strict.url}/run_code"
    replies = [post("1", token="wrong"), http.post(address, json=body), http.post(address, auth=("a", "b"))]
    replies.append(http.get(f"{strict.url}/v1/sessions", auth=("a", strict.token)))
    assert set(map(refusal, replies)) == {(401, "token")}
    for headers in {"Origin": "https://evil.example"}, {"Host": "evil.example"}:
        replies.append(post("1", headers=headers))
        assert refusal(replies[-1]) == (403, "forbidden")
    replies += [http.get(f"{address}?token={strict.token}"), http.post(f"{address}/?token={strict.token}")]
    replies.append(http.post(address.replace("//", f"//ann:{strict.token}@"), json=body))
    assert outcome(replies[-1])[0] == "Success"
    assert not any(strict.token in f"{reply.headers}{reply.text}" for reply in replies)
    lines = [json.loads(line) for line in strict.audit.read_text().splitlines()[-3:]]
    assert [(line["tool"], line["input"], line["token_name"], line["status"]) for line in lines] == [
        ("upload", "in", "ann", "ok"),
        ("download", "in", "ann", "ok"),
        ("python", body["code"], "ann", "ok"),
    ]


def test_asking_for_more_and_a_crowd_that_has_to_wait(post, strict):
    """The token has two places. The wait is longer than a reply may be silent, and nobody is refused."""
    with ThreadPoolExecutor(12) as threads:
        sleepers = [threads.submit(post, SLEEPS, run_timeout=1000) for _ in range(3)]
        assert eventually(lambda: len(programs_of(strict)) == 2)
        assert outcome(post("print(1)", token=strict.tokens["bob"]))[3] == "1\n"
        assert not programs_of(strict, strict.tokens["bob"])
        crowd = [threads.submit(post, "print(input())", stdin=str(n)) for n in range(8)]
        greedy = post("x = b'x' * (200 << 20)").json()
    assert greedy["status"] == "Failed" and "--memory-mb" in greedy["message"]
    assert [outcome(each.result())[3] for each in crowd] == [f"{n}\n" for n in range(8)]
    for each in sleepers:
        assert (
            outcome(each.result())[1] == "TimeLimitExceeded"
            and "--timeout" in each.result().json()["message"]
        )
    assert any(each.result().text.startswith(" ") for each in sleepers)


def test_a_vanished_client_an_interrupt_and_a_full_quota(post, server, strict):
    body = json.dumps(
        {"code": "import time; time.sleep(100)", "language": "python", "run_timeout": 200}
    ).encode()
    headers = "Content-Type: application/json", f"Content-Length: {len(body)}"
    with begin_request(server, "POST /run_code", *headers, body=body):
        assert eventually(lambda: programs_of(server))
    assert eventually(lambda: not programs_of(server))

    with ThreadPoolExecutor() as threads, Http(server) as client:
        running = threads.submit(post, SLEEPS, server, run_timeout=100)
        assert eventually(lambda: [each for each in programs_of(server) if each["state"] == "running"])
        client.delete(f"{server.url}/v1/admin/sessions/{programs_of(server)[0]['id']}")
        assert "stopped at the server" in running.result().json()["message"]

    with strict.box(), strict.box():
        assert refusal(post("1")) == (504, "too_many")  # the status after which verl tries again


def test_a_flood_fills_only_its_own_tokens_queue(post, strict):
    body = json.dumps({"code": SLEEPS, "language": "python"}).encode()
    headers = "Content-Type: application/json", f"Content-Length: {len(body)}"
    with contextlib.ExitStack() as stack:
        flood = [
            stack.enter_context(begin_request(strict, "POST /run_code", *headers, body=body))
            for _ in range(33)
        ]
        answered, _, _ = select.select(flood, [], [], 60)
        assert any(b" 504 " in each.recv(20) for each in answered)
        assert outcome(post("print(1)", token=strict.tokens["bob"]))[3] == "1\n"
    assert eventually(lambda: post("1").is_success) and eventually(lambda: not programs_of(strict))


def test_the_servers_network_is_not_a_programs(post):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = f"import socket; socket.create_connection({listener.getsockname()}, 1)"
        assert outcome(post(code))[:3] == ("Failed", "Finished", 1)
        assert not select.select([listener], [], [], 0)[0]
