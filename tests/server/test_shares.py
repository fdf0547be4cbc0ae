"""No token can take all of the store, the sessions or the running calls, and the log says what each did."""

import contextlib
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from plain_http import Http, refusal
from serving import TOKENS, ByHand, Served
from support import eventually

from sandbox import Sandbox, ServerUnavailable, Store, StoreFull
from sandbox.backends.remote import overview, protocol
from sandbox.backends.remote.address import find
from sandbox.host import saved
from sandbox.server import calls, records
from sandbox.server.refusals import TooMany
from sandbox.state.shares import StoreShares, kept_for_others
from sandbox.wire import messages as wire

BOB = TOKENS["bob"]


@pytest.fixture(scope="module")
def shared(any_backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    flags = f"--sessions 4 --token-calls 1 --store-mb 8 --store {folder}/store --audit {folder}/audit"
    with Served("--backend", any_backend, *flags.split()) as server:
        server.lines = lambda: [json.loads(line) for line in (folder / "audit").read_text().splitlines()]
        yield server
        assert "Traceback" not in server.log()


@pytest.mark.parametrize("capacity, count", [(1, 1), (2, 2), (3, 2), (512, 1), (512, 3), (512, 100)])
def test_whoever_comes_last_still_gets_a_share(capacity, count):
    owners = [str(number) for number in range(count)]
    used = dict.fromkeys(owners, 0)
    for owner in owners:
        while sum(used.values()) + 1 + kept_for_others(capacity, owners, used, owner, 1) <= capacity:
            used[owner] += 1
    assert sum(used.values()) == capacity and min(used.values()) >= max(1, capacity // (2 * count))


def test_a_stores_shares_hold_after_a_restart_and_a_deletion_frees_one(tmp_path):
    def start():
        store = Store(tmp_path, max_mb=8)
        store.is_claimed = True
        store.shares = StoreShares(lambda: ["ann", "bob"])
        return [records.conversation_of(store, owner, "named", "x") for owner in ("ann", "bob")]

    def fill(conversation):
        """Returns the megabytes that fitted. Its blocks stay pinned, as during a save."""
        for count in range(10):
            try:
                conversation.put(saved.name_of(data := os.urandom(1 << 20)), data)
            except StoreFull:
                return count

    assert fill(start()[0]) == 6
    ann, bob = start()
    assert (fill(ann), fill(bob)) == (0, 2)
    ann.delete(collect_now=False)
    assert (fill(bob), fill(start()[0])) == (4, 2)


def test_two_owners_who_store_the_same_things_leave_a_third_its_share(tmp_path):
    store = Store(tmp_path, max_mb=12)
    store.is_claimed = True
    store.shares = StoreShares(lambda: "abc")
    a, b, c = (records.conversation_of(store, owner, "named", "x") for owner in "abc")
    with pytest.raises(StoreFull):
        for _ in range(13):
            data = os.urandom(1 << 20)
            for each in a, b:
                each.put(saved.name_of(data), data)
            store.note_deletion(collect_now=True)
    c.put(saved.name_of(data := os.urandom(2 << 20)), data)


def test_a_token_that_fills_the_store_keeps_no_other_from_being_saved(shared):
    with shared.box(name="large") as large, shared.box(name="small", token=BOB) as small:
        with pytest.raises(StoreFull, match="kept for others"):
            for number in range(16):
                large.write_file(str(number), os.urandom(1 << 19))
                large.flush()
        small.write_file("data", os.urandom(3 << 19))
        small.flush()
        assert len(large.list_files()) == number + 1 >= 11
        large.delete()
        small.delete()


def test_a_token_cannot_take_every_session(shared):
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(shared.box())
        with pytest.raises(ServerUnavailable, match="kept for other tokens"):
            shared.box()
        assert stack.enter_context(shared.box(token=BOB)).python("1").ok


def test_a_tokens_further_calls_wait_on_every_front_and_no_other_tokens(shared):
    def ran():
        return [line["input"] for line in shared.lines() if line["tool"] == "python"]

    def waiting():
        sessions = overview.list_sessions(find(shared.url, shared.token))
        return {each.call.input for each in sessions if each.state == "waiting" and each.call.seconds > 0.1}

    running = threading.Event()
    with shared.box() as first, ByHand(shared) as second, ThreadPoolExecutor() as threads:
        code = "print(1)\nimport time; time.sleep(25)"
        threads.submit(first.python, code, on_output=lambda text: running.set())
        assert running.wait(30)
        second.send(wire.RunPython(id=1, code="'cancelled'", timeout=30))
        second.send(wire.RunPython(id=2, code="'native'", timeout=30))
        over_mcp = threads.submit(call_tool, shared, "python", code="'mcp'")
        with shared.box(token=BOB) as other:
            assert other.python("'other'").ok and ran()[-2:] == [code, "'other'"]
        second.send(wire.Interrupt(id=1))
        assert second.receive().stop.cause == "interrupted" and not over_mcp.done()
        assert eventually(lambda: waiting() == {"'native'", "'mcp'"})
        first.interrupt()
        assert isinstance(second.receive(), protocol.Began)  # or the client would think its time was up
        assert second.receive().finished.value.head == "'native'" and "'mcp'" in over_mcp.result()
    Sandbox(url=shared.url, token=shared.token, name="tools").delete()


def test_over_plain_http_too_a_token_has_only_its_share(shared):
    with Http(shared) as ann, Http(shared, BOB) as bob, ThreadPoolExecutor() as threads:
        next(running := ann.events("a", "print(1)\nimport time; time.sleep(25)"))
        waiting = threads.submit(ann.value, "b", "'waited'")
        assert ann.put("c/files/f", content=os.urandom(7 << 20)).is_success
        assert refusal(full := ann.post("c/flush")) == (507, "store_full")
        assert full.json()["message"].startswith("The store at the server is full")  # and not where it is
        assert eventually(lambda: len(ann.page()["sessions"]) == 3)
        assert refusal(ann.call("d", "1")) == (429, "too_many")
        assert bob.value("a", "1") == "1" and not waiting.done()
        running.close()
        assert waiting.result() == "'waited'"
        ann.delete_all()
        bob.delete_all()


def test_a_call_that_waits_too_long_is_refused_and_leaves_no_place_taken():
    queue = calls.CallQueue(lambda: 1)
    with queue.place([], 0), pytest.raises(TooMany, match="--token-calls"), queue.place([], 0):
        pass
    with queue.place([], 0):
        pass


def call_tool(server, name, **arguments):
    headers = {"Authorization": f"Bearer {server.token}", "Accept": "application/json, text/event-stream"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=60) as client:

        def post(method, params):
            return client.post(
                "/mcp/tools", json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            )

        client.headers["Mcp-Session-Id"] = post("initialize", hello).headers["Mcp-Session-Id"]
        return post("tools/call", {"name": name, "arguments": arguments}).text


def test_the_log_names_the_session_and_each_file_that_moves_once(shared):
    before = len(shared.lines())
    with shared.box(name="tools") as box:
        box.write_file("large", bytes(3 << 20))
        assert len(box.read_file("large")) == 3 << 20
        with pytest.raises(FileNotFoundError):
            box.read_file("absent")
        call_tool(shared, "write_file", path="small", content="x")
        call_tool(shared, "read_file", path="small")
        call_tool(shared, "read_file", path="absent")
        box.python("1")
        box.flush()  # the server's own saves are nobody's downloads
        box.delete()
    with ByHand(shared, BOB) as client:
        client.ask(wire.ReadFile(path="from the middle", offset=1, size=1))
    lines = shared.lines()[before:]
    assert [
        (line["token_name"], line["session"], line["tool"], line["input"], line["status"]) for line in lines
    ] == [
        ("ann", "tools", "upload", "large", "ok"),
        ("ann", "tools", "download", "large", "ok"),
        ("ann", "tools", "download", "absent", "error"),
        ("ann", "tools", "upload", "small", "ok"),
        ("ann", "tools", "download", "small", "ok"),
        ("ann", "tools", "download", "absent", "error"),
        ("ann", "tools", "python", "1", "ok"),
        ("bob", client.greeting.session, "download", "from the middle", "error"),
    ]
