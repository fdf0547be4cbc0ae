"""What sandbox.verify does not already check about the limits."""

import time
import tracemalloc

import pytest

from sandbox import Limits, Policy, Sandbox


@pytest.mark.parametrize(
    "wrong",
    [
        {"timeout": 0},
        {"timeout": float("nan")},
        {"memory_mb": 1.5},
        {"processes": -1},
        {"disk_mb": True},
        {"background_seconds": 0},
    ],
)
def test_a_wrong_limit_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        Limits(**wrong)


def test_a_flood_of_output_costs_the_host_no_memory(box):
    peaks = []
    for megabytes in (1, 300):
        tracemalloc.start()
        result = box.python(f"for _ in range({megabytes}): print('x' * 999_999)\nprint('end')", on_output=len)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    head, rest = result.stdout.split("\n[... ")
    count, tail = rest.split(" characters left out ...]\n")
    assert len(head) + int(count.replace(",", "")) + len(tail) == 300_000_004 and tail.endswith("end\n")
    assert peaks[1] < peaks[0] + 200_000


def test_an_allocation_that_fails_is_out_of_memory_and_keeps_variables(box):
    result = box.python("x = 1\nbytes(1 << 60)")
    assert (result.status, result.state) == ("out_of_memory", "kept")


def test_address_space_that_is_only_reserved_is_free(backend):
    with Sandbox(backend, limits=Limits(memory_mb=100)) as box:
        assert box.python("import mmap\nlen(mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE))").value == str(1 << 30)


def test_memory_taken_in_the_background_is_limited_too(backend):
    with Sandbox(backend, limits=Limits(memory_mb=100)) as box:
        box.python(
            "import threading\nheld = []\nthreading.Timer(0.1, lambda: held.append(b'x' * (150 << 20))).start()"
        )
        results = [box.shell("ls"), box.python("import time\ntime.sleep(2)")]
        assert any("memory limit" in result.observation for result in results)
        assert box.python("len(held)").value == "0"


def test_a_process_that_wakes_after_a_quiet_spell_is_limited_too(backend):
    sleeper = """import os, time
if not os.fork():
    time.sleep(1.2); held = b'x' * (150 << 20); time.sleep(20); os._exit(0)"""
    with Sandbox(backend, limits=Limits(memory_mb=100)) as box:
        box.python(sleeper)
        time.sleep(4)
        result = box.python("time.sleep(2)")
        assert "memory limit" in result.observation


def test_threads_count_as_processes(backend):
    with Sandbox(backend, limits=Limits(processes=10)) as box:
        code = "import threading, time\nfor _ in range(40): threading.Thread(target=time.sleep, args=[5]).start()"
        assert "limit of 10 processes" in box.python(code).observation
        assert box.python("import threading\nthreading.active_count()").value == "1"


def _reason_for(case):
    return "path is too long" if case in ("deep_folder", "moved_out_of_sight") else "disk limit of 4 MB"


FILLERS = {
    "one_file": "open('big', 'wb').write(bytes(20 << 20))",
    "append": "open('old', 'ab').write(bytes(20 << 20))",
    "rename_and_append": "import os\nos.rename('old', 'x')\nopen('x', 'ab').write(bytes(3 << 20))",
    "empty_files": "for n in range(3000): open(f'e{n}', 'w').close()",
    "closed_folder": "import os\nos.mkdir('d', 0o300)\nfor n in range(20): open(f'd/{n}', 'wb').write(bytes(1 << 20))",
    "deep_folder": "import os\nfor _ in range(30): os.mkdir('d' * 200); os.chdir('d' * 200)",
    "deleted_files": "import tempfile, time\nheld = [tempfile.TemporaryFile() for _ in range(4)]\nfor f in held: f.write(bytes(1 << 20))\ntime.sleep(3)",
}  # fmt: skip


@pytest.mark.parametrize("name", FILLERS)
def test_filling_the_disk_is_stopped_and_older_data_is_whole(backend, name):
    old = b"o" * (2 << 20)
    with Sandbox(backend, limits=Limits(disk_mb=4)) as box:
        box.write_file("old", old)
        box.python("x = 41")
        result = box.python(FILLERS[name])
        assert result.status == "error" and _reason_for(name) in result.observation
        assert box.read_file("x" if name == "rename_and_append" else "old") == old
        assert box.python("x + 1").value == "42"


def test_a_command_meets_the_timeout_and_leaves_the_session(box):
    box.python("x = 41")
    result = box.shell("echo first; cat /dev/zero >/dev/null", timeout=0.5)
    assert (result.status, result.stdout) == ("timeout", "first\n")
    assert box.python("x + 1").value == "42"


def test_a_command_meets_the_memory_limit(backend):
    with Sandbox(backend, limits=Limits(memory_mb=64)) as box:
        box.python("x = 41")
        assert box.shell("head -c 400M /dev/zero | tail -n 1 | wc -c").status == "out_of_memory"
        assert box.python("x + 1").observation == "42"


def test_an_oversized_input_is_refused(any_box):
    result = any_box.python("#" * 1_000_001)
    assert result.status == "denied" and "1,000,000" in result.error


BIG = "bytes(3 << 20)"
REPLACERS = {
    "replace": f"open('new', 'wb').write({BIG}); os.replace('new', 'old')",
    "remove_and_make": f"os.remove('old'); open('old', 'wb').write({BIG})",
    "rewrite": f"open('old', 'wb').write({BIG})",
    "back_up_and_make": f"os.rename('old', 'backup'); open('old', 'wb').write({BIG})",
    "read_only": f"open('old', 'ab').write({BIG}); os.chmod('old', 0o400)",
    "through_a_hard_link": f"os.link('old', 'x'); open('x', 'ab').write({BIG})",
    "made_a_folder": f"os.remove('old'); os.mkdir('old'); open('old/a', 'wb').write({BIG}); os.chmod('old', 0o500)",
    "moved_out_of_sight": "fd = os.open('.', os.O_RDONLY)\nfor _ in range(30): os.mkdir('d' * 200); os.chdir('d' * 200)\nos.rename('old', 'old', src_dir_fd=fd)",
}  # fmt: skip


@pytest.mark.parametrize("name", REPLACERS)
def test_an_overrun_names_each_older_file_that_it_cuts_and_leaves_the_session_usable(backend, name):
    with Sandbox(backend, limits=Limits(disk_mb=4)) as box:
        box.write_file("old", b"o" * 5000)
        box.write_file("other", b"1" * (3 << 19))
        box.python("import os\nx = 41")
        result = box.python(REPLACERS[name])
        assert result.status == "error" and _reason_for(name) in result.observation
        files = box.list_files()
        assert box.read_file("other") == b"1" * (3 << 19) and sum(files.values()) < 2 << 20
        if name == "moved_out_of_sight":
            assert "old" in files or "old (removed)" in result.observation
        elif name == "made_a_folder":
            assert "old/a (removed)" in result.observation
        elif box.read_file("old") != b"o" * 5000:  # or it was stopped before it got that far
            assert files["old"] == 5000 and "old (cut to its first 5,000 bytes)" in result.observation
        result = box.python(f"open('{box.workspace}/later', 'w').close()\nx + 1")
        assert (result.status, result.value, result.files) == ("ok", "42", ["later"])


def test_an_overrun_takes_new_files_before_an_older_one_that_grew(backend):
    with Sandbox(backend, limits=Limits(disk_mb=4)) as box:
        box.write_file("old", b"o")
        code = "open('old', 'wb').write(bytes(1 << 20))\nfor n in range(8): open(f'n{n}', 'wb').write(bytes(400_000))"
        assert "(removed)" in box.python(code).observation
        assert box.list_files()["old"] == 1 << 20


def test_a_child_that_ends_fails_no_fork_of_sh(backend):
    with Sandbox(backend, policy=Policy(allow=["*"])) as box:
        script = "for n in $(seq 60); do true | true | true | cat; sleep 0 & done; wait; echo done"
        assert box.shell(f"sh -c '{script}'").observation == "done"
