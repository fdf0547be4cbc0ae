"""Sessions that nobody uses, and a server that stops."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from disks import damage_block
from plain_http import Http
from serving import ByHand, Relay, Served
from support import CASES, eventually, need

from sandbox import SandboxError
from sandbox.backends.remote import protocol
from sandbox.guest.linux import processes
from sandbox.wire import messages as wire

VANISHING = """
import sys, sandbox
sandbox.Sandbox(url=sys.argv[1], token=sys.argv[2]).python("print(1)\\nimport time; time.sleep(25)", on_output=lambda text: print(flush=True))
"""


@pytest.fixture(scope="module")
def sleepy(any_backend):
    with Served(
        "--backend", any_backend, "--idle-seconds", 0.4, "--token-sessions", 1, "--keep-hours", 3 / 3600
    ) as server:
        yield server
        assert "Traceback" not in server.log()


def falls_asleep(server, token=None):
    return eventually(lambda: not server.sessions("awake", token))


def test_an_idle_session_sleeps_and_says_what_did_not_come_back(sleepy):
    def double(number: int) -> int:
        return 2 * number

    with sleepy.box(functions=[double]) as box:
        box.python("x = 21; numbers = (n for n in 'ab'); open('a', 'w').write('hi')")
        assert falls_asleep(sleepy) and sleepy.sessions("asleep") == 1
        with sleepy.box() as other:  # a sleeper takes no place, so waking may find none
            mark = other.checkpoint()
            with pytest.raises(SandboxError, match="--token-sessions"):
                box.python("x = 0")
            other.python("y = 1")
            threading.Event().wait(1)
            other.rewind(mark)  # a mark keeps it awake
        result = box.python("double(x), open('a').read()")
        assert result.value == "(42, 'hi')" and "without these variables: numbers" in result.observation
        assert box.python("x").observation == "21"
    assert sleepy.sessions("asleep") == sleepy.sessions("awake") == 0


def test_a_killed_clients_call_is_stopped_and_its_session_sleeps_and_expires(sleepy):
    bob = sleepy.tokens["bob"]
    with subprocess.Popen(
        [sys.executable, "-c", VANISHING, sleepy.url, bob], stdout=subprocess.PIPE
    ) as client:
        client.stdout.readline()
        assert sleepy.sessions("awake", bob) == 1
        client.kill()
    assert falls_asleep(sleepy, bob) and sleepy.sessions("asleep", bob) == 1
    assert eventually(lambda: not sleepy.sessions("asleep", bob))


def leave_unread(server, megabytes):
    """A client asks for a file's pieces, and goes with none confirmed. Gives the way back."""
    client = ByHand(server)
    client.ask(wire.RunPython(code="x = 1; open('f', 'wb').write(b'ab' * (1 << 19))", timeout=30))
    for number in range(megabytes):
        client.send(wire.ReadFile(id=number, path="f", offset=0, size=1 << 20))
    for _ in range(megabytes):
        client.socket.recv(60)
    client.socket.close()
    return protocol.Resume(session=client.greeting.session, received=1)


def test_replies_that_a_vanished_client_left_wait_in_the_store_and_not_in_memory(any_backend, tmp_path):
    def megabytes():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(status.partition("RssAnon:")[2].split()[0]) >> 10

    def comes_back(resume):
        with ByHand(server, first=resume) as client:
            client.outbox = protocol.Outbox(received=1, confirmed=client.greeting.received)
            replies = [client.receive() for _ in range(12)]
            assert [(each.id, each.payload == b"ab" * (1 << 19)) for each in replies] == [
                (n, True) for n in range(12)
            ]
            if isinstance(reply := client.ask(wire.RunPython(code="x", timeout=30)), protocol.Noted):
                assert "The working directory is now" in reply.notes[0]  # restricted may wake in another
                reply = client.receive()
            assert reply.finished.value.head == "1"

    flags = "--backend", any_backend, "--idle-seconds", 0.4, "--store", tmp_path / "store"
    with Served(*flags, constants={"workers._TRIM_SECONDS": 0.2}) as server:
        before = megabytes()
        ways_back = [leave_unread(server, 12) for _ in range(6)]
        assert falls_asleep(server) and eventually(lambda: megabytes() < before + 40)
        comes_back(ways_back[0])
        assert server.stop() == 0
        assert server.start() and eventually(lambda: megabytes() < before + 40)
        comes_back(ways_back[1])
        assert server.sessions("asleep") == 4 and "Traceback" not in server.log()


def test_a_download_goes_on_after_its_session_was_put_away(sleepy):
    with Relay(sleepy.port) as relay, sleepy.box(url=relay.url) as box, ThreadPoolExecutor() as threads:
        box.write_file("f", data := os.urandom(6 << 20) + b"break here" * 2 + os.urandom(6 << 20))
        relay.is_open, relay.swallow_down = False, b"break here"
        download = threads.submit(box.read_file, "f")
        assert eventually(lambda: relay.breaks) and falls_asleep(sleepy)
        relay.is_open = True
        assert download.result() == data and box.python("6 * 7").observation == "42"


def test_replies_that_were_left_count_towards_the_stores_size(any_backend):
    flags = "--backend", any_backend, "--idle-seconds", 0.4, "--store-mb", 12
    with Served(*flags, tokens={"ann": "ann-0123456789abcdef"}) as server:  # none of it is kept for another
        leave_unread(server, 6)
        assert eventually(
            lambda: any(path.stat().st_size > 6 << 20 for path in server.folder.rglob("record"))
        )
        leave_unread(server, 6)
        assert eventually(lambda: "is full at 12 MB" in server.log())
        assert sum(path.stat().st_size for path in server.folder.rglob("*")) < 12 << 20


def test_a_client_that_was_given_up_is_still_told_what_an_earlier_waking_lost(sleepy):
    client = ByHand(sleepy)
    client.ask(wire.RunPython(code="numbers = (n for n in 'ab')", timeout=30))
    assert falls_asleep(sleepy)
    client.ask(wire.Ping())
    client.socket.close()
    assert falls_asleep(sleepy)
    threading.Event().wait(0.6)
    with ByHand(sleepy, first=protocol.Resume(session=client.greeting.session, received=2)) as back:
        back.outbox = protocol.Outbox(received=2, confirmed=2)
        assert "numbers" in back.ask(wire.RunPython(code="1", timeout=30)).notes[0]


def test_a_full_store_pushes_out_no_session(any_backend):
    with Served("--backend", any_backend, "--idle-seconds", 0.4, "--store-mb", 3) as server:
        fill = "import os; x = os.urandom(2 << 20)"
        with server.box() as first:
            first.python(fill)
            assert falls_asleep(server)
            with server.box(token=server.tokens["bob"]) as second:
                second.python(fill)
                assert eventually(lambda: "A session of bob stays awake" in server.log())
                assert first.python("len(x)").value == second.python("len(x)").value == str(2 << 20)


def test_sessions_outlast_sigterm_and_after_a_kill_nothing_is_left(any_backend, tmp_path):
    with (
        Served("--backend", any_backend, "--store", tmp_path / "store") as server,
        contextlib.ExitStack() as stack,
    ):
        idle, busy = stack.enter_context(server.box()), stack.enter_context(server.box())
        idle.python("x = 1; open('a', 'w').write('hi')")
        mark, running = idle.checkpoint(), threading.Event()
        with ThreadPoolExecutor() as threads:
            code = "y = 2; print(y)\nimport time; time.sleep(25)"
            stopped = threads.submit(busy.python, code, on_output=lambda text: running.set())
            assert running.wait(30) and server.stop() == 0
            assert "nterrupted" in stopped.result().observation
            meanwhile = threads.submit(idle.python, "x += 1; x, open('a').read()")
            server.start()
            assert meanwhile.result().value == "(2, 'hi')" and busy.python("y").value == "2"
        idle.checkpoint()
        with pytest.raises(SandboxError, match="mark is gone"):
            idle.rewind(mark)

        idle.python("x = 3")
        threading.Event().wait(2)  # by when a change is saved
        left = [process.pid for process in processes.descendants(server.process.pid)]
        assert len(left) >= 4 and server.stop(signal.SIGKILL) == -signal.SIGKILL
        assert eventually(lambda: not any(map(processes.living_parent, left)))
        server.start()
        result = idle.python("x, open('a').read()")
        assert (result.value, result.state) == (
            "(3, 'hi')",
            "kept",
        ) and "last stored state" in result.observation
        busy.close()
        assert server.sessions("asleep") == 0 and "Traceback" not in server.log()


def test_the_first_format_still_opens(any_backend, tmp_path):
    """The store was saved under Python 3.11, and must never be made anew."""
    need("bubblewrap")  # restricted has another working directory, and tells of that first
    shutil.unpack_archive(CASES / "server-store-1.tar.gz", tmp_path, filter="data")
    resume = protocol.Resume(session=(tmp_path / "session").read_text(), received=0)
    with (
        Served("--backend", any_backend, "--store", tmp_path / "store") as server,
        ByHand(server, first=resume) as client,
    ):
        client.outbox = protocol.Outbox(confirmed=client.greeting.received)
        assert client.receive().finished.value.head == "'unread'"
        client.send(wire.RunPython(code="x, open('a.txt').read(), lookup.__doc__", timeout=30))
        assert "numbers" in client.receive().notes[0]
        assert client.receive().finished.value.head == "([1, 2], 'kept', 'Looks up.')"


def test_a_session_that_cannot_be_saved_whole_is_spared_until_its_place_is_wanted(any_backend):
    with (
        Served("--backend", any_backend, "--idle-seconds", 0.2, "--sessions", 2) as server,
        server.box() as box,
    ):
        box.python("numbers = (n for n in range(9))")
        threading.Event().wait(1)
        assert box.python("next(numbers)").observation == "0"
        threading.Event().wait(1)
        with server.box() as second, second.checkpoint(), server.box(token=server.tokens["bob"]):
            pass
        assert "without these variables: numbers" in box.python("1").observation


def test_a_checkpoint_or_a_job_keeps_a_named_session_awake(any_backend):
    flags = "--backend", any_backend, "--idle-seconds", 0.5
    with Served(*flags) as server, Http(server) as http:
        http.value("a", "x = 1")
        mark = {"checkpoint": http.post("a/checkpoints").json()["id"]}
        job = "b/jobs/" + http.post("b/jobs", json={"command": "sleep 20"}).json()["id"]
        http.value("idle", "1")
        assert eventually(lambda: http.get("idle").json()["state"] == "asleep")
        assert http.post("a/rewind", json=mark).is_success and http.get(job).json()["ending"] is None


def test_a_job_from_before_a_sleep_is_not_mistaken_for_a_later_one(any_backend):
    with Served("--backend", any_backend, "--idle-seconds", 0.5) as server, Http(server) as http:
        first = http.post("a/jobs", json={"command": "echo first"}).json()
        assert eventually(lambda: http.get("a").json()["state"] == "asleep")
        later = http.post("a/jobs", json={"command": "sleep 20"}).json()
        assert later["number"] == first["number"]
        assert http.delete(f"a/jobs/{first['id']}").status_code == 404
        assert http.get(f"a/jobs/{later['id']}").json()["ending"] is None


def test_a_session_whose_latest_state_is_damaged_goes_on_from_an_older_one_and_says_so(sleepy):
    with sleepy.box() as box:
        for text in "older", "latest":
            box.write_file("f", text)
            assert falls_asleep(sleepy)
        damage_block(next(sleepy.folder.glob("sandcell-store-*")), b"latest")
        result = box.shell("cat f")
        assert (result.stdout, result.state) == ("older", "lost") and "damaged" in result.observation


def test_a_record_of_the_second_format_opens(any_backend, tmp_path):
    """Its server was killed, and it must never be made anew."""
    shutil.unpack_archive(CASES / "server-store-2.tar.gz", tmp_path, filter="data")
    with (
        Served("--backend", any_backend, "--store", tmp_path / "store") as server,
        ByHand(server, session=(tmp_path / "session").read_text()) as client,
    ):
        assert client.greeting.reopened.is_loss and "`late`" in client.greeting.reopened.notes[0]
        assert client.ask(wire.RunPython(code="x", timeout=30)).finished.value.head == "[1, 2]"
