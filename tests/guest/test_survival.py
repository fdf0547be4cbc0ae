"""Variables outlive whatever a snippet does to its interpreter."""

import asyncio
import os
import signal
import threading

import pytest

from sandbox import Limits, Sandbox

LIMITS = Limits(timeout=20, memory_mb=200, processes=24)
# The loops end by themselves in the end, in case the guard does not.
SPIN = "import time\nend = time.time() + 30\nwhile time.time() < end: pass"
SWALLOW = """import time
end = time.time() + 30
while time.time() < end:
    try:
        time.sleep(1)
    except BaseException: pass"""
SEGFAULT = "import faulthandler\nfaulthandler._sigsegv()"
DISASTERS = {
    "loop": (SPIN, "timeout", "kept"),
    "loop_that_swallows": (SWALLOW, "timeout", "rolled_back"),
    "c_call": ("sum(range(3 * 10**9))", "timeout", "rolled_back"),
    "segfault": (SEGFAULT, "crashed", "rolled_back"),
    "exit": ("import os\nos._exit(0)", "crashed", "rolled_back"),
    "killed_group": ("import os\nos.kill(0, 9)", "crashed", "rolled_back"),
    "stopped": ("import os, signal\nos.kill(os.getpid(), signal.SIGSTOP)", "timeout", "rolled_back"),
    "closed_descriptors": ("import os\nos.closerange(3, 64)", "crashed", "rolled_back"),
    "memory": ("import time\nfill = [b'x' * 10**7 for _ in range(90)]\ntime.sleep(1)", "out_of_memory", "rolled_back"),
    "processes": (
        "import os, time\nfor _ in range(100):\n    if not os.fork():\n        time.sleep(30); os._exit(0)",
        "error",
        "kept",
    ),
    "workers": ("import multiprocessing as m, time\nfor _ in range(100): m.Process(target=time.sleep, args=[30]).start()", "error", "kept"),
    "fork_tree": (
        "import os, time\nfor _ in range(7):\n    try: os.fork()\n    except OSError: pass\ntime.sleep(30)",
        "error",
        None,
    ),
    "spinning_thread": (f"import threading\nt = threading.Thread(target=lambda: exec({SPIN!r}, {{}})); t.start(); t.join()", "timeout", "rolled_back"),
}  # fmt: skip


@pytest.fixture
def box(backend):
    with Sandbox(backend, limits=LIMITS) as box:
        box.python("x = 41")
        yield box


@pytest.mark.parametrize("name", DISASTERS)
def test_variables_and_earlier_prints_survive(box, name):
    code, status, state = DISASTERS[name]
    result = box.python(f"print('first')\ny = 1\n{code}", timeout=0.5 if status == "timeout" else None)
    assert (result.status, result.state) == (status, state or result.state), result.observation
    assert result.stdout == "first\n"
    assert box.python("x + 1").value == "42"
    assert box.python("'y' in dir()").value == str(result.state == "kept")
    if status == "error":
        assert "limit of 24 processes" in result.observation


def test_a_huge_power_is_stopped(box):
    assert box.python("9**9**9**9", timeout=0.3).status == "timeout"
    assert box.python("x + 1").value == "42"


def test_a_timeout_stops_the_threads_that_the_call_started(box):
    result = box.python(
        "import threading, time\nthreading.Thread(target=time.sleep, args=[30]).start()\ntime.sleep(30)",
        timeout=0.3,
    )
    assert (result.status, result.state) == ("timeout", "rolled_back")
    assert box.python("import threading\nthreading.active_count()").value == "1"


@pytest.mark.parametrize("ending", [SPIN, SWALLOW, SEGFAULT], ids=["interrupted", "killed", "crashed"])
def test_no_process_of_a_stopped_call_lives_on(box, ending):
    daemon = """import os, time
for detach in (False, True):
    if not os.fork():
        if detach and (os.setsid() or os.fork()): os._exit(0)
        os.write(1, b'%d ' % os.getpid()); time.sleep(30); os._exit(0)
time.sleep(0.3)
"""
    pids = box.python(daemon + ending, timeout=1).stdout.split()
    assert len(pids) == 2
    for pid in pids:
        assert "ProcessLookupError" in box.python(f"import os\nos.kill({pid}, 0)").error


def test_a_timeout_spares_earlier_processes_and_tells_the_truth_of_its_own(box):
    box.python("import subprocess as s\nold = s.Popen(['cat'], stdin=s.PIPE)")
    assert box.python(f"new = s.Popen(['cat'], stdin=s.PIPE)\n{SPIN}", timeout=0.5).state == "kept"
    assert box.python("old.poll(), new.poll()").value == "(None, -9)"


def test_fifty_kills_in_a_row_lose_nothing(box):
    names = ["segfault", "exit", "killed_group", "processes", "closed_descriptors"] * 9
    for count, name in enumerate([*names, "memory", "loop", "loop_that_swallows", "c_call", "stopped"], 1):
        code, status, _ = DISASTERS[name]
        assert box.python(code, timeout=0.1 if status == "timeout" else None).status == status
        assert box.python("x += 1\nx").value == str(41 + count)


def test_a_300_mb_frame_survives(backend):
    with Sandbox(backend, limits=Limits(memory_mb=700)) as box:
        box.python(
            "import numpy as np, pandas as pd\nframe = pd.DataFrame(np.ones((3_750_000, 10)), copy=False)"
        )
        for name in ("segfault", "c_call", "memory"):
            code, status, _ = DISASTERS[name]
            result = box.python(f"frame.iloc[0, 0] = 9\n{code}", timeout=0.5 if name == "c_call" else None)
            assert (result.status, result.state) == (status, "rolled_back")
            assert box.python("int(frame.values.sum())").value == "37500000"
        assert box.python("float((np.ones((400, 400)) @ np.ones((400, 400)))[0, 0])").value == "400.0"


def test_a_rollback_keeps_random_state_and_read_positions(box):
    box.write_file("lines", b"ab")
    box.python("import random\nrandom.seed(1)\nfile = open('lines', 'rb', buffering=0)")
    before = box.python(f"print(random.random(), file.read(1))\n{SEGFAULT}").stdout
    assert box.python("print(random.random(), file.read(1))").stdout == before == "0.13436424411240122 b'a'\n"


def test_a_rollback_works_after_ordinary_data_work(backend):
    work = """import logging, sqlite3, pandas as pd
x, db = 41, sqlite3.connect('d.db')
frame = pd.DataFrame({'n': [1, 2]})
frame.to_excel('t.xlsx'); frame.to_sql('t', db); book = pd.ExcelFile('t.xlsx'); logging.info('')
axes = frame.plot(title='n')"""
    with Sandbox(backend) as box:
        assert box.python(work, timeout=120).ok
        for _ in range(2):
            assert box.python(SEGFAULT).state == "rolled_back"
            result = box.python(
                "axes.figure.savefig('a.png')\nx, len(book.parse()), len(pd.read_sql('select * from t', db))"
            )
            assert result.value == "(41, 2, 2)", result.observation


def test_a_standby_that_cannot_wake_is_reported_as_lost(box):
    box.python("import random\nrandom.setstate = None")  # waking needs it
    assert box.python(SEGFAULT).state == "lost"
    assert "NameError" in box.python("x").error


def test_a_rollback_works_after_the_snippet_waited_for_any_child(box):
    assert (
        box.python(f"import os\ntry: os.wait()\nexcept ChildProcessError: pass\n{SEGFAULT}").state
        == "rolled_back"
    )
    assert box.python("x + 1").value == "42"


def test_a_rollback_says_that_files_stay_and_threads_do_not(box):
    box.python("import threading, time\nthreading.Thread(target=time.sleep, args=[30]).start()")
    result = box.python(f"open('made', 'w').close()\n{SEGFAULT}")
    assert result.files == ["made"] and "files are not rolled back" in result.observation
    assert "threads" in result.observation


def test_await_works_after_a_rollback_and_a_timeout(box):
    box.python("import asyncio\nawait asyncio.sleep(0)")
    box.python(SEGFAULT)
    assert box.python("await asyncio.sleep(0.4)\nx = 0", timeout=0.2).status == "timeout"
    assert box.python("await asyncio.sleep(0.4)\nx + 1").value == "42"


def test_a_crash_between_calls_is_told_with_the_next(box):
    box.python("import os, threading\nthreading.Timer(0.1, os._exit, [1]).start()")
    threading.Event().wait(1)
    result = box.python("x + 1")
    assert result.value == "42" and "earlier snippet" in result.observation


@pytest.mark.parametrize("code", [SPIN, SWALLOW], ids=["interrupted", "killed"])
def test_ctrl_c_stops_the_snippet_and_keeps_the_session(box, code):
    def press(text):
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()

    with pytest.raises(KeyboardInterrupt):
        box.python(f"print(end='go')\n{code}\nx = 0", on_output=press)
    assert box.python("x + 1").observation == "42"


async def test_a_cancelled_call_stops_the_snippet_and_keeps_the_session(box):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(box.apython(f"{SPIN}\nx = 0", timeout=60), 0.3)
    assert (await box.apython("x + 1")).observation == "42"


def test_interrupt_stops_a_call_from_another_thread(box):
    result = box.python(
        f"print('go')\n{SPIN}", on_output=lambda text: threading.Thread(target=box.interrupt).start()
    )
    assert (result.status, result.state) == ("error", "kept") and "Interrupted" in result.observation


def test_a_snippet_cannot_kill_its_supervisor_or_is_told_the_truth(box):
    result = box.python("import os, time\nos.kill(os.getppid(), 9)\ntime.sleep(0.2)")
    assert box.python("'x' in dir()").value == str(result.state != "lost")


@pytest.mark.parametrize("seconds", [0.6, 2.3])
def test_a_slow_fork_after_a_stopped_call_costs_no_later_rollback(any_box, seconds):
    any_box.python("x = 41")
    slow = f"import os, time\nos.register_at_fork(after_in_parent=lambda once=[{seconds}]: once and time.sleep(once.pop()))"
    assert any_box.python(f"{slow}\ntime.sleep(9)", timeout=0.3).state != "lost"
    assert any_box.python(SEGFAULT).state == "rolled_back" and any_box.python("x + 1").value == "42"
