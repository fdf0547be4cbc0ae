"""Between calls: an idle sandbox is never woken, and what a snippet left behind keeps to the limits."""

import os
import threading
import time

import pytest
from support import eventually, need

from sandbox import Limits, Sandbox, backends
from sandbox.guest.linux import processes


def unguarded(backend, **limits):
    def launcher(name, spec):
        jail, config = backends.launch(name, spec)
        config.guards_folder = None
        return jail, config

    return Sandbox(backend, limits=Limits(**limits), launcher=launcher)


def pids_of(box):
    """As the host numbers them, the supervisor first. Found by a name, as it may be no child of ours."""
    name = os.urandom(6).hex()
    assert box.python(f"import ctypes\nctypes.CDLL(None).prctl(15, b'{name}')").ok
    named = [
        int(pid) for pid in os.listdir("/proc") if processes.read(f"/proc/{pid}/comm") == f"{name}\n".encode()
    ]
    if not named:
        pytest.skip("the engine is on another machine")
    supervisor = next(
        parent for parent in map(processes.living_parent, named) if parent and parent not in named
    )
    return lambda: [supervisor, *(each.pid for each in processes.descendants(supervisor))]


def switches(pids):
    tasks = [f"/proc/{pid}/task/{task}/status" for pid in pids for task in processes.tasks(pid)]
    return [line for task in tasks for line in processes.read(task).splitlines() if b"ctxt_switches" in line]


def falls_silent(pids):
    def is_silent():
        before = switches(pids())
        time.sleep(0.6)  # over two looks
        return switches(pids()) == before

    return eventually(is_silent, 30)


PARKED = """
import concurrent.futures, os, select, threading, time
threads = concurrent.futures.ThreadPoolExecutor(2)
threads.submit(int).result()
threading.Timer(600, int).start()
watch = select.poll()
watch.register(os.pipe()[0])
threading.Thread(target=watch.poll).start()
if not os.fork():
    time.sleep(600); os._exit(0)
"""


def test_an_idle_sandbox_wakes_for_nothing_and_then_goes_on(backend):
    threads = set(threading.enumerate())
    with unguarded(backend) as box:
        pids = pids_of(box)
        box.python(PARKED)
        box.shell("true")
        mark = box.checkpoint()
        for _ in range(2):  # a wait that was once stopped looks different
            assert falls_silent(pids)
            assert box.python("threads.submit(abs, -42).result()").observation == "42"
        assert set(threading.enumerate()) <= threads  # so the host has nothing that could wake
        box.rewind(mark)


def test_work_that_is_due_later_runs_on_time(any_backend):
    late = """import os, threading, time
started = time.monotonic()
threading.Timer(2, lambda: globals().update(waited=time.monotonic() - started)).start()"""
    with Sandbox(any_backend) as box:
        box.python(late)
        time.sleep(3)
        assert box.python("2 <= waited < 3").observation == "True"


GRAB = "import os, signal, threading, time\nheld = []\ndef grab(*_): held.append(b'x' * (150 << 20))\n"
SLEEPERS = {
    "thread": "threading.Timer(2, grab).start()",
    "child_of_a_thread": "threading.Timer(2, lambda: os.fork() or (grab(), time.sleep(9), os._exit(0))).start()",
    "alarm": "signal.signal(signal.SIGALRM, grab); signal.alarm(2)",
}


def test_what_wakes_after_a_quiet_spell_meets_the_memory_limit(any_backend):
    boxes = {name: Sandbox(any_backend, limits=Limits(memory_mb=100)) for name in SLEEPERS}
    try:
        for name, box in boxes.items():
            assert box.python(GRAB + SLEEPERS[name]).ok
        time.sleep(3.5)
        for name, box in boxes.items():
            result = box.python("len(held)")
            assert (result.status, result.value) == ("ok", "0"), name
            assert "Background work" in result.observation and "memory limit" in result.observation, name
    finally:
        for box in boxes.values():
            box.close()


def test_a_wait_that_hides_its_timeout_cannot_run_unwatched(any_backend):
    hidden = """
import socket, struct
def wake_and_spin():
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack('qq', 1, 500_000))
    try: os.read(ours.fileno(), 1)
    except OSError: sum(range(10**8))
threading.Thread(target=wake_and_spin).start()"""
    with unguarded(any_backend, background_seconds=0.02) as box:
        box.python(GRAB + hidden + "\nbefore = time.process_time()")
        time.sleep(2.5)
        assert box.python("time.process_time() - before < 0.6").value == "True"


def test_an_alarm_that_ends_the_interpreter_is_not_blamed_on_the_next_call(any_box):
    any_box.python("import signal\nx = 41\nsignal.alarm(1)")
    time.sleep(1.3)
    result = any_box.python("x + 1")
    assert (result.status, result.value) == ("ok", "42") and "Background work" in result.observation


SPIN = """import os, signal, threading, time
def spin(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end: pass
"""


def test_paused_work_loses_nothing_and_goes_on_while_its_files_are_read(any_backend):
    with unguarded(any_backend, background_seconds=0.02) as box:
        pids = pids_of(box)
        box.python(SPIN + "threading.Thread(target=lambda: (spin(1), open('done', 'w').close())).start()")
        assert falls_silent(pids) and not box.list_files()
        assert eventually(box.list_files)
        assert "limit of 0.02 s of processor time between calls" in box.python("1").observation
        assert box.python("1").observation == "1"


@pytest.mark.parametrize("backend", ["restricted", "docker"])  # by sampling, and by a cgroup
def test_children_that_nobody_waits_for_are_counted(backend):
    loop = """
if not os.fork():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then adds their time to no parent's
    for _ in range(150):
        if not os.fork():
            spin(0.05); os._exit(0)
        open('rounds', 'a').write('.')
        try: os.wait()
        except ChildProcessError: pass
    os._exit(0)"""
    with unguarded(need(backend), background_seconds=0.3) as box:
        pids = pids_of(box)
        box.python(SPIN + loop)
        assert falls_silent(pids) and len(box.read_file("rounds")) < 50
        assert "was paused" in box.python("1").observation


def test_work_that_will_not_stay_paused_is_ended(any_backend):
    stubborn = """
import ctypes, struct
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
if not os.fork():
    signal.signal(signal.SIGCONT, lambda *_: None)
    for tick in range(1, 500):  # one that repeats would fall silent if a stop met its signal on the way
        libc.timer_create(1, struct.pack('qii48x', 0, signal.SIGCONT, 0), ctypes.byref(timer))
        libc.timer_settime(timer, 0, struct.pack('4q', 0, 0, *divmod(tick * 5 * 10**7, 10**9)), None)
    spin(10); os._exit(0)
x = 42"""
    with unguarded(any_backend, background_seconds=0.02) as box:
        pids = pids_of(box)
        box.python(SPIN + stubborn)
        assert falls_silent(pids)
        result = box.python("x")
        assert result.value == "42" and "Stopped at the limit of 0.02 s of processor" in result.observation


def test_a_killed_supervisor_leaves_no_stopped_process_behind():
    with unguarded(need("restricted")) as box:
        pids = pids_of(box)
        box.shell("true")
        box.checkpoint()
        supervisor, *others = pids()
        assert eventually(lambda: all(map(processes.is_stopped, others)))
        processes.kill([supervisor])
        assert eventually(lambda: not any(map(processes.living_parent, others)))
