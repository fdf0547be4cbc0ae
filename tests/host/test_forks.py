"""A host that forks, as a web server does, and one that is interrupted while a sandbox starts."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest
from support import eventually

from sandbox import Sandbox, SandboxBusy, backends, interrupts
from sandbox.guest.linux import processes

PRELUDE = """
import asyncio, gc, os, sys, threading, time
from sandbox import Pool, Sandbox, SandboxError
backend, folder = sys.argv[1:]

def in_a_child(work):
    if not (pid := os.fork()):
        work()
        sys.exit(0)  # with every finalizer
    return pid

def succeeded(pid):
    return os.waitpid(pid, 0)[1] == 0
"""

WORKERS = """
box = Sandbox(backend, name="kept", store=folder)
box.python("x = 'parent'")
pool = Pool(1, backend=backend)
taken = pool.take()  # so the pool is starting another at the fork

def work():
    global box
    with pool.take() as own:
        assert own.python(f"import os\\nopen('{os.getpid()}', 'w').close()\\nlen(os.listdir())").value == "1"
    uses = [
        lambda: box.python("x = 'child'"), lambda: taken.shell("ls"), lambda: box.write_file("a", ""),
        lambda: box.read_file("a"), lambda: asyncio.run(box.apython("1")), lambda: box.save(f"{folder}/s"),
        box.list_files, box.reset, box.checkpoint, box.fork, box.flush, box.delete, box.take_written,
        box.interrupt, box.variables,
    ]
    for use in uses:
        try:
            use()
        except SandboxError as error:
            assert "forked" in str(error), error
        else:
            raise AssertionError(use)
    box.close()
    pool.close()
    del box, uses
    gc.collect()

held, forked = threading.Event(), threading.Event()
def hold():
    with box.core.connection.exclusive():
        held.set()
        forked.wait()
threading.Thread(target=hold).start()
held.wait()
children = [in_a_child(work) for _ in range(2)]
forked.set()
assert all([succeeded(pid) for pid in children])
assert box.python("x").observation == "'parent'" and taken.python("1").observation == "1"
assert pool.take().list_files() == {}
box.close()
"""

KILLED = """
box = Sandbox(backend, name="kept", store=folder)
box.python("x = 1")
box.flush()
child = in_a_child(sys.stdin.read)
jail = box.core.connection.channel._jail
container = jail._api.inspect_container(jail._id)["State"]["Pid"] if backend == "docker" else 0
print(child, container, os.fstat(jail._connection.socket.fileno()).st_ino if backend == "remote" else 0, flush=True)
time.sleep(60)
"""

AGENT = """
from sandbox.agent import SandboxMiddleware
sandboxes = SandboxMiddleware(backend=backend)
sandboxes.sandbox_for("a").python("x = 'parent'")
sandboxes.sandbox_for("a").flush()

def work():
    assert sandboxes.sandbox_for("a").python("x").undefined_name == "x"
    sandboxes.close()

child = in_a_child(work)
assert succeeded(child)
assert sandboxes.sandbox_for("a").python("x").observation == "'parent'"
assert sandboxes._sessions._storage.conversation("a").head()
"""


def command(script, backend, folder):
    return [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + script, backend, str(folder)]


def run(script, backend, folder):
    done = subprocess.run(command(script, backend, folder), capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, "")


def test_each_child_has_its_own_sandboxes_and_leaves_the_parents_alone(backend, tmp_path):
    run(WORKERS, backend, tmp_path)


def test_a_middleware_starts_anew_in_a_child(any_backend, tmp_path):
    run(AGENT, any_backend, tmp_path)


def test_a_child_keeps_nothing_of_a_killed_parent_alive(backend, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command(KILLED, backend, tmp_path), **pipes) as host:
        child, container, line = map(int, host.stdout.readline().split())
        theirs = [each.pid for each in processes.descendants(container or host.pid) if each.pid != child]
        assert theirs or backend == "remote"
        with pytest.raises(SandboxBusy):
            Sandbox(backend, name="kept", store=tmp_path)
        host.kill()
        host.wait()
        assert eventually(lambda: not any(map(processes.living_parent, theirs)))
        assert f"socket:[{line}]" not in [os.readlink(each) for each in os.scandir(f"/proc/{child}/fd")]
        with Sandbox(backend, name="kept", store=tmp_path) as box:
            assert box.python("x").value == "1"
        assert processes.living_parent(child)


INTERRUPTED = """
import signal
from sandbox import backends
from sandbox.guest.linux import processes

def start(press_at):
    '''Presses Ctrl-C at that call or return in the product's code. Gives how many there were.'''
    count = 0
    def watch(frame, event, argument):
        nonlocal count
        if event in ("call", "c_return") and "/sandbox/" in frame.f_code.co_filename:
            if (count := count + 1) == press_at:
                signal.raise_signal(signal.SIGINT)
    try:
        sys.setprofile(watch)
        box = Sandbox(backend)
        sys.setprofile(None)
        box.close()
    except KeyboardInterrupt as error:
        kept.append(error)  # as an interactive prompt does, so that the collector cannot help
    sys.setprofile(None)
    backends.end_unused_templates()
    return count

def held():
    if backend == "docker":
        import docker
        with docker.from_env().api as api:
            mine = lambda: api.containers(all=True, filters={"label": f"sandcell={os.getpid()}"})
            assert not mine(), mine()
    return len(os.listdir("/proc/self/fd")), [each for each in processes.descendants(os.getpid()) if each.alive]

kept, presses = [], 15 if backend == "bubblewrap" else 3
start(0)
total, before = start(0), held()
for step in range(1, presses):
    start(total * step // presses)
    assert held() == before, (step, held(), before)
assert kept
"""


def test_ctrl_c_during_a_start_leaves_nothing(backend, tmp_path):
    run(INTERRUPTED, backend, tmp_path)


def test_ctrl_c_still_ends_a_start_that_hangs(any_backend, monkeypatch):
    def hang(name, spec):
        signal.raise_signal(signal.SIGINT)
        time.sleep(30)
        return backends.launch(name, spec)

    monkeypatch.setattr(interrupts, "BRIEFLY", 0.1)
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt), contextlib.closing(Sandbox(any_backend, launcher=hang)):
        pass
    assert time.monotonic() - began < 10
