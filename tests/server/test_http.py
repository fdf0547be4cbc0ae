"""The plain HTTP front, as an app uses it."""

import dataclasses
import hashlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from plain_http import Http, begin_request, keyed, refusal
from support import eventually

from sandbox import NewerFormat, Result
from sandbox.server import refusals
from sandbox.server.http import errors, keys
from sandbox.server.refusals import RequestRefused

ROOT = Path(__file__).parents[2]
# It counts its runs, and goes on until it is stopped.
WAITS = """import time
runs = globals().get('runs', 0) + 1
print('begun', end='', flush=True)
for _ in range(2000):
    time.sleep(0.01)
"""


@pytest.fixture
def http(server):
    with Http(server) as client:
        client.delete_all()  # other tests use this server too
        yield client
        client.delete_all()
    assert "Traceback" not in server.log()


def test_a_call_gives_the_fields_of_a_result(http):
    result = http.call("a", "x = input(); print(x); open('f', 'w').close(); 6 * 7", stdin="你好\n").json()
    assert list(result) == [field.name for field in dataclasses.fields(Result)]
    assert (result["status"], result["stdout"], result["value"]) == ("ok", "你好\n", "42")
    assert result["files"] == ["f"] and result["peak_memory_mb"] > 0
    assert http.call("a", "1 / 0").json()["exception"] == "ZeroDivisionError"
    assert http.call("a", "while True: pass", cpu_seconds=0.05).json()["status"] == "timeout"
    assert http.call("a", "raise ValueError('\\udc80')").json()["exception"] == "ValueError"
    command = http.post("a/shell", json={"command": "wc -c; ls missing", "stdin": "abc"}).json()
    assert (command["stdout"], command["exit_code"]) == ("3\n", 2)
    assert http.post("a/reset").status_code == 204
    assert http.call("a", "x").json()["undefined_name"] == "x" and http.get("a/files/f").is_success


def test_a_name_is_the_same_session_at_every_front(http, server):
    http.value("a", "x = 1")
    with server.box(name="a", functions=[os.path.basename]) as box:
        box.python("x += 1")
        assert "only that client's calls" in http.call("a", "basename('a')").json()["error"]
        hello = {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": {"name": "a", "version": "1"},
        }
        headers = {"Accept": "application/json, text/event-stream"}
        for number, method, params in [
            (1, "initialize", hello),
            (2, "tools/call", {"name": "python", "arguments": {"code": "x += 1"}}),
        ]:
            message = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
            reply = http.post(f"{server.url}/mcp/a", json=message, headers=headers)
            headers["Mcp-Session-Id"] = reply.headers["Mcp-Session-Id"]
        assert http.value("a", "x") == box.python("x").value == "3"
        listed = http.get(f"{server.url}/v1/admin/sessions", params={"limit": 1000}).json()["sessions"]
        assert {"a", headers["Mcp-Session-Id"]} & {each["id"] for each in listed} == {"a"}
        http.delete(f"{server.url}/mcp", headers=headers)


def test_live_output_comes_first_and_a_call_stops_when_it_is_interrupted_deleted_or_left(http):
    http.put("a/files/f", content=b"1")
    events = http.events("a", WAITS)
    assert next(events) == ("output", {"stream": "stdout", "text": "begun"})
    assert http.get("a").json()["is_running"] and http.get("a/files/f").content == b"1"
    assert http.post("a/interrupt").status_code == 204
    *_, (event, result) = events
    assert (event, result["status"], result["stdout"]) == ("result", "error", "begun")

    next(events := http.events("a", WAITS))
    events.close()
    assert http.value("a", "runs, _ < 1999") == "(2, True)"

    next(events := http.events("a", WAITS))
    assert http.delete("a").status_code == 204
    *_, (event, last) = events
    assert last.get("reason") == "no_such_session" or last["status"] != "ok"
    assert refusal(http.get("a")) == (404, "no_such_session")


def test_a_key_runs_its_request_once(http, server):
    count = "n = globals().get('n', 0) + 1; n"
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda _: http.call("a", count, key="k"), range(6)))
    assert len({reply.content for reply in replies}) == 1 and replies[0].json()["value"] == "1"
    assert sum("Idempotent-Replayed" in reply.headers for reply in replies) == 5
    assert refusal(http.call("a", count + " ", key="k")) == (422, "key_reused")
    assert refusal(http.post("a/reset", headers=keyed("k"))) == (422, "key_reused")
    assert http.call("b", "'b'", key="k").json()["value"] == "'b'"
    with Http(server, server.tokens["bob"]) as bob:
        assert bob.call("a", "'bob'", key="k").json()["value"] == "'bob'"
        bob.delete("a")

    next(first := http.events("a", WAITS, key="long"))
    first.close()
    assert next(retry := http.events("a", WAITS, key="long"))[1]["text"] == "begun"
    assert http.get("a").json()["is_running"]
    http.post("a/interrupt")
    assert list(retry)[-1][1] == http.call("a", WAITS, key="long").json()
    assert http.value("a", "n, runs") == "(1, 1)"
    http.delete("a")
    assert "Idempotent-Replayed" not in http.call("a", count, key="k").headers


def test_a_key_is_free_again_after_a_failure_that_changed_nothing(http):
    def start(key):
        return http.post("a/jobs", json={"command": "cat"}, headers=keyed(key))

    key = next(key for key in map(str, range(20)) if not start(key).is_success)
    assert refusal(start(key)) == (409, "job_not_started")
    assert http.post("a/reset").is_success and start(key).status_code == 201


def test_keys_are_bounded_and_a_broken_line_claims_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "KEPT", 5)
    hashes = [keys.digest(bytes([number])) for number in range(40)]
    for number, key in enumerate(hashes):
        keys.claim(tmp_path, key, key)
        with pytest.raises(errors.AlreadyRan):
            keys.claim(tmp_path, *[hashes[max(0, number - 4)]] * 2)
    stored = tmp_path / "keys"
    assert len(stored.read_bytes().splitlines()) <= 12
    stored.write_bytes(stored.read_bytes()[:-3])
    keys.claim(tmp_path, hashes[-1], hashes[0])
    stored.write_bytes(b"sandcell keys 2")
    with pytest.raises(NewerFormat):
        keys.claim(tmp_path, hashes[0], hashes[0])


def test_files_go_up_and_down_whole_and_in_pages(http):
    names = ["a b/ü?#%.txt", "b", "c/d/e", "empty"]
    for name, url in zip(names, ["a%20b%2F%C3%BC%3F%23%25.txt", *names[1:]], strict=True):
        content = b"" if name == "empty" else name.encode()
        assert http.put(f"a/files/{url}", content=content).json() == {"path": name, "size": len(content)}
        assert http.get(f"a/files/{url}").content == content
    http.value(
        "a", "import os; open(b'z\\xff', 'w').close(); open('z中', 'w').close(); os.symlink('c', 'link')"
    )
    listed, after = [], ""
    while after is not None:
        page = http.get("a/files", params={"limit": 1, "after": after}).json()
        listed += [file["path"] for file in page["files"]]
        after = page["next"]
    assert listed == [*names, "z\udcff", "z中"]
    for method in "GET", "PUT", "DELETE":
        for path in "c", "b/x", "link/d/e":
            assert refusal(http.request(method, f"a/files/{path}")) == (409, "bad_file"), (method, path)
    assert http.delete("a/files/b").status_code == 204
    assert refusal(http.get("a/files/b")) == refusal(http.delete("a/files/b")) == (404, "no_such_file")
    assert refusal(http.put("a/files/b", files={"file": b"1"})) == (400, "bad_request")
    assert refusal(http.put("a/files/b", headers={"Content-Encoding": "gzip"})) == (400, "bad_request")


def test_a_large_file_costs_no_memory_and_a_broken_upload_loses_nothing(http, server):
    def memory(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])

    piece = os.urandom(1 << 20)
    http.put("a/files/large", content=b"older")
    for framing, body in ("Content-Length: 9999999", piece), ("Transfer-Encoding: chunked", b"1\r\nx\r\n"):
        for name in "a", "b":
            begin_request(server, f"PUT /v1/sessions/{name}/files/large", framing, body=body).close()
    assert http.get("a/files/large").content == b"older" and len(http.page()["sessions"]) == 1

    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # forgets the peak
    before = memory("VmRSS")
    assert http.put("a/files/large", content=iter([piece] * 100)).json()["size"] == 100 << 20
    with http.stream("GET", "a/files/large") as response:
        digest = hashlib.sha1()
        for each in response.iter_raw():
            digest.update(each)
    assert memory("VmHWM") - before < 50 << 10 and digest.digest() == hashlib.sha1(piece * 100).digest()


def test_checkpoints_forks_and_pages_of_sessions(http):
    http.value("a", "x = 1; open('f', 'w').write('1')")
    mark = http.post("a/checkpoints").json()["id"]
    http.value("a", "x = 2; open('f', 'w').write('2')")
    for _ in range(2):
        forked = http.post("a/fork", json={"name": "b"}, headers=keyed("k"))
        assert (forked.status_code, forked.json()["name"]) == (201, "b")
    for taken in "ab":
        assert refusal(http.post("a/fork", json={"name": taken})) == (409, "name_taken")
    assert refusal(http.post("b/rewind", json={"checkpoint": mark})) == (404, "no_such_checkpoint")
    assert http.post("a/rewind", json={"checkpoint": mark}).status_code == 204
    assert [http.value(name, "x, open('f').read()") for name in "ab"] == ["(1, '1')", "(2, '2')"]
    assert http.delete(f"a/checkpoints/{mark}").status_code == 204
    assert refusal(http.post("a/rewind", json={"checkpoint": mark})) == (404, "no_such_checkpoint")
    first = http.page(limit=1)
    second = http.page(limit=1, after=first["next"])
    assert [s["name"] for s in first["sessions"] + second["sessions"]] == ["a", "b"] and not second["next"]


def test_a_job_runs_beside_calls(http):
    started = http.post("a/jobs", json={"command": "cat"})
    assert (started.status_code, started.json()["exit_code"]) == (201, None) and http.value("a", "1") == "1"
    job = f"a/jobs/{started.json()['id']}"
    assert http.post(f"{job}/input", json={"text": "hello", "close": True}).status_code == 204
    assert eventually(lambda: http.get(job).json()["exit_code"] == 0)
    assert [http.post(f"{job}/read").json()["output"] for _ in range(2)] == ["hello", ""]
    assert refusal(http.post(f"{job}/input", json={"text": "more"})) == (409, "input_closed")
    sleeper = http.post("a/jobs", json={"command": "sleep 20"}).json()["id"]
    assert http.delete(f"a/jobs/{sleeper}").json()["exit_code"] == 137
    assert [each["ending"] for each in http.get("a/jobs").json()["jobs"]] == ["exited", "killed"]
    assert refusal(http.get("a/jobs/99")) == (404, "no_such_job")


def test_a_mistaken_request_is_told_why_and_makes_no_session(http):
    as_json = {"Content-Type": "application/json"}
    for content, headers, said in [
        (b'{"code": "1"}', {"Content-Type": "application/x-www-form-urlencoded"}, "Content-Type"),
        (b'{"code": ', as_json, "JSON"),
        (b'{"code": "\xff"}', as_json, "UTF-8"),
        (b"[" * 100_000, as_json, "JSON"),
        (b'{"command": "ls"}', as_json, "body.code: Field required"),
        (b'{"code": "1", "timeout": NaN}', as_json, "body.timeout"),
        (b'{"code": "1", "timout": 1}', as_json, "body.timout"),
    ]:
        response = http.post("a/python", content=content, headers=headers)
        assert refusal(response) == (400, "bad_request") and said in response.text, response.text
    for name in "x" * 65, "%2E", "%2E%2E":
        assert refusal(http.call(name, "1")) == (400, "bad_request")
    assert refusal(http.get(http.base_url.join("/v2/sessions"))) == (404, "no_such_route")
    assert refusal(http.get("a/nothing")) == refusal(http.delete("a/")) == (404, "no_such_route")
    wrong = http.put("a")
    assert refusal(wrong) == (405, "wrong_method") and wrong.headers["Allow"] == "DELETE, GET"
    assert refusal(http.get("a/files")) == (404, "no_such_session") and not http.page()["sessions"]


def test_the_manual_lists_every_code_and_every_route(http, server):
    manual = (ROOT / "docs/http.md").read_text()
    kinds = [kind for module in (errors, refusals) for kind in vars(module).values()]
    codes = {(k.status, k.reason) for k in kinds if isinstance(k, type) and issubclass(k, RequestRefused)}
    codes |= {(status, reason) for _, status, reason in errors._FAILURES}
    assert {(int(s), code) for s, code in re.findall(r"^\| (\d+) \| `(\w+)`", manual, re.M)} == codes
    paths = http.get(f"{server.url}/openapi.json").json()["paths"]
    routes = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    listed = re.findall(r"`((?:GET|PUT|POST|DELETE) \S+)`", manual)
    assert {route.replace("...", "/v1/sessions/{name}") for route in listed} == routes
