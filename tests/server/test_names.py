"""`Sandbox(url=, name=)`: one session for several clients, which outlasts them all."""

import contextlib
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from serving import ByHand
from support import eventually, killer_of

from sandbox import CheckpointFailed, Limits, Sandbox, SandboxBusy, ServerError, SessionLost, UsageError
from sandbox.backends.remote import protocol


@pytest.fixture
def name(request, server):
    yield (name := request.node.name[-60:])
    server.box(name=name).delete()


def test_a_name_opens_the_same_session_again_and_only_for_its_token(server, name):
    with server.box(name=name) as first:
        first.python("x = 1")
        first.write_file("a", "kept")
    with server.box(name=name, token=server.tokens["bob"]) as others:
        assert others.python("x").exception == "NameError" and others.id != first.id
        others.delete()
    with server.box(name=name) as again:
        assert again.python("x, open('a').read()").observation == "(1, 'kept')" and again.id == first.id
        with again.fork() as twin:
            twin.python("x = 2")
        again.save("saved")
        with pytest.raises(UsageError, match="already"):
            Sandbox.load("saved", url=server.url, token=server.token, name=name)
        assert again.python("x").value == "1"
    again.delete()
    with Sandbox.load("saved", url=server.url, token=server.token, name=name) as loaded:
        assert loaded.python("x").value == "1" and loaded.id != first.id
    for bad in "", "a/b", "x" * 65, "a\n":
        with pytest.raises(ServerError, match="1 to 64"):
            server.box(name=bad)


def test_workers_take_turns_and_no_file_is_a_mix_of_two(server, name):
    def work(number):
        def mine():
            return number

        with server.box(name=name, functions=[mine]) as box:
            for _ in range(4):
                code = "import time; seen = globals().get('n', 0); time.sleep(0.002); n = seen + 1; mine()"
                assert box.python(code).value == str(number)
                box.write_file("big", bytes([number]) * (3 << 20))
            return box.id

    with server.box(name=name, functions=[named("mine")]) as box, ThreadPoolExecutor() as threads:
        assert set(threads.map(work, range(3))) == {box.id}
        data = box.read_file("big")
        assert box.python("n").value == "12" and data == data[:1] * (3 << 20)


def named(name, function=None):
    function = function or (lambda: None)
    function.__name__ = name
    return function


def test_a_call_that_waits_for_another_workers_can_be_cancelled_and_loses_none_of_its_time(server, name):
    entered, leave, cancel = threading.Event(), threading.Event(), threading.Event()
    hold = named("hold", lambda: (entered.set(), leave.wait(60))[1])
    with (
        server.box(name=name, functions=[hold]) as first,
        server.box(name=name, functions=[named("hold", lambda: 7)]) as second,
        ThreadPoolExecutor() as threads,
    ):
        first.write_file("a", "read meanwhile")
        holding = threads.submit(first.python, "hold()")
        try:
            assert entered.wait(60) and second.read_file("a") == b"read meanwhile"
            threading.Timer(0.1, cancel.set).start()
            assert not second.python("ran = True", cancel=cancel).ok
            waiting = threads.submit(second.python, "hold(), 'ran' in globals()", timeout=1)
            time.sleep(1.1)  # more than its timeout
        finally:
            leave.set()
        assert holding.result().value == "True" and waiting.result().value == "(7, False)"


def test_a_workers_death_or_fault_does_not_end_the_session_and_a_close_frees_its_checkpoints(server, name):
    program = f"""import os, sandbox
box = sandbox.Sandbox(url={server.url!r}, token={server.token!r}, name={name!r})
box.python("x = 1")
box.flush()
os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    with ByHand(server, name=name) as faulty:
        faulty.socket.send(b"\xff" * 20)
    resume = protocol.Resume(session=faulty.greeting.session, received=0, to_end=True)
    with ByHand(server, first=resume) as late:
        assert late.greeting.is_gone
    with server.box(name=name) as box:

        def takes_a_checkpoint():
            with contextlib.suppress(CheckpointFailed):
                return box.checkpoint()

        with server.box(name=name) as other:
            for _ in range(32):
                other.checkpoint()
            assert not takes_a_checkpoint()
        assert eventually(takes_a_checkpoint)
        assert box.python("x").value == "1"


def test_every_worker_is_told_of_a_deletion_and_of_a_loss(server, name):
    with server.box(name=name) as first, server.box(name=name) as second:
        kill = killer_of(first)
        first.python("x = 1")
        first.flush()
        second.write_file("part", b"")
        assert second.python("import os; x = 2").ok
        kill()
        told = first.python("x")
        if told.value == "1":  # unless the machine was so slow that the change was saved first
            assert told.state == "lost"
            with pytest.raises(SessionLost, match="x = 2"):
                second.flush()
            assert second.python("x").state == "lost"
        assert first.python("x").state == second.python("x").state == "kept"

        server.box(name=name).delete()
        assert first.python("x").state == "lost" and first.python("y = 3").ok
        result = second.python("y")
        assert (result.value, result.state) == ("3", "lost") and "deleted" in result.observation


def test_files_are_shared_once_and_options_are_those_of_the_latest_opening(server, name):
    for file in "edited", "removed":
        Path(file).write_text("host's")
    with server.box(name=name, files=["edited", "removed"]) as box:
        box.python("import os; x = open('edited', 'w').write('mine'); os.remove('removed')")
        with pytest.raises(SandboxBusy, match="limits="):
            server.box(name=name, limits=Limits(disk_mb=2))
    Path("removed").write_text("changed")
    Path("new").write_text("1")
    with server.box(name=name, files=["edited", "removed", "new"], limits=Limits(disk_mb=2)) as box:
        assert box.list_files() == {"edited": 4, "new": 1}
        assert "changed on the host since they were shared: removed" in box.python("x").observation
        assert not box.python("open('big', 'wb').write(bytes(5 << 20))").ok
