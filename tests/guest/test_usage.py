"""A call's standard input, its processor time and its memory."""

import pytest

from sandbox import Limits, Sandbox

BURN = """
import os, time
def burn(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end: pass
def in_a_child(work):
    if not (pid := os.fork()):
        work()
        os._exit(0)
    return pid
"""


@pytest.fixture(scope="module")
def session(any_backend):
    with Sandbox(any_backend, limits=Limits(disk_mb=4)) as box:
        assert box.python(BURN).ok
        yield box


def test_every_backend_gives_input_and_measures(box):
    result = box.python(f"{BURN}\nburn(0.05); bytearray(50 << 20); os.read(0, 9)", stdin=b"\xff")
    assert result.value == r"b'\xff'"
    assert result.cpu_seconds >= 0.05 and 50 < result.peak_memory_mb < 150
    stopped = box.python("kept = 1\nwhile True: pass", cpu_seconds=0.05)
    assert (stopped.status, stopped.state) == ("timeout", "kept")
    assert "processor time" in stopped.error and 0.05 < stopped.cpu_seconds < 5


@pytest.mark.parametrize(
    "code",
    [
        "print(input())",
        "import sys; print(sys.stdin.buffer.readline().decode().strip())",
        "f = open(0); print(f.readline().strip())",
        "print(open(0).read().split()[0]); assert open('log', 'w').fileno()",
        "print(open('/dev/stdin').readline().strip())",
        "import os; os.system('head -1')",
        "import sys; print(input()); sys.stdin.close()",
        "import os; print(os.read(0, 1).decode()); os.close(0)",
    ],
)
def test_input_belongs_to_one_call(session, code):
    for word in "ab":
        assert session.python(code, stdin=f"{word}\nunread\n").observation.startswith(f"{word}")
    assert session.python("import os; os.read(0, 9)").value == "b''"
    assert session.python("import sys; '' if sys.stdin.closed else sys.stdin.read()").value == "''"


def test_input_is_gone_after_a_rollback_and_leaves_no_file(session):
    assert session.python("input(); os._exit(1)", stdin="a\nb\n").state == "rolled_back"
    assert session.python("os.read(0, 9)").value == "b''"
    result = session.python("len(input()), os.listdir(os.environ['TMPDIR'])", stdin="x" * (3 << 20))
    assert (result.value, result.files) == (f"({3 << 20}, [])", [])


@pytest.mark.parametrize("options", [{"stdin": 1}, {"stdin": bytes(5 << 20)}, {"cpu_seconds": 0}])
def test_a_wrong_option_is_named(session, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        session.python("1", **options)


@pytest.mark.parametrize(
    ("code", "least"),
    [
        ("time.sleep(0.15)", 0),
        ("burn(0.1)", 0.1),
        ("os.waitpid(in_a_child(lambda: burn(0.1)), 0)", 0.08),
        ("for _ in range(25): os.waitpid(in_a_child(lambda: burn(0.002)), 0)", 0.05),
        ("burn(0.1); os._exit(1)", 0.1),
        ("pass", 0),
    ],
)
def test_processor_time_is_that_of_the_call_and_its_children(session, code, least):
    assert least <= session.python(code).cpu_seconds < least * 4 + 0.09


def test_children_count_against_the_limit_and_sleep_does_not(session):
    assert session.python("time.sleep(0.2)", cpu_seconds=0.1).ok
    assert session.python("os.waitpid(in_a_child(lambda: burn(20)), 0)", cpu_seconds=0.1).status == "timeout"
    result = session.shell("while :; do :; done", cpu_seconds=0.1)
    assert result.status == "timeout" and 0.1 < result.cpu_seconds < 5


def test_the_peak_is_that_of_the_call_and_counts_shared_pages_once(session):
    assert 100 < session.python("bytearray(100 << 20); None").peak_memory_mb < 150
    assert 1 < session.python("burn(0.02)").peak_memory_mb < 50
    code = "hold = lambda: (bytearray(30 << 20), time.sleep(0.3))\nx = bytearray(60 << 20)\n"
    code += "pids = [in_a_child(hold) for _ in range(2)]\nfor pid in pids: os.waitpid(pid, 0)"
    assert 120 < session.python(code).peak_memory_mb < 170
    assert 1 < session.shell("true").peak_memory_mb < 50  # without the session's variables
    result = session.shell("head -c 60000000 /dev/zero | tail -n 1 | wc -c")
    assert result.peak_memory_mb > 55 and result.cpu_seconds > 0.005
