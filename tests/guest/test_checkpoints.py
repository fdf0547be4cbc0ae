"""A rewind gives back every object and every file, exactly."""

import pytest
from support import eventually, kill_supervisor, need

from sandbox import Limits, Policy, Sandbox, SandboxError

CRASH = "import os; os._exit(1)"
TREE = """import os, stat, tempfile
def tree():
    found, names = [], {}
    for top in (HERE, tempfile.gettempdir()):
        for folder, folders, files in os.walk(top):
            # A Python that was installed in /tmp shows there, read-only, and is no part of the session.
            folders[:] = [name for name in folders if not os.path.ismount(f'{folder}/{name}')]
            for path in sorted([folder, *(f'{folder}/{name}' for name in folders + files)]):
                s = os.lstat(path)
                plain = stat.S_ISREG(s.st_mode) and s.st_mode & 0o400
                body = open(path, 'rb').read() if plain else os.path.islink(path) and os.readlink(path)
                found.append((path, s.st_mode, s.st_mtime_ns, body, names.setdefault((s.st_dev, s.st_ino), path)))
    return sorted(found, key=lambda each: each[0])
HERE = os.getcwd(); tempfile.gettempdir()
"""


def run(box, code):
    result = box.python(code)
    assert result.ok, result.observation
    return result.value


def test_marks_are_visited_in_any_order_and_outlast_kills_and_resets(box):
    marks = []
    for number in range(3):
        run(box, f"x = [{number}]; open('f{number}', 'w').write('{number}')")
        marks.append(box.checkpoint())
    harms = ["x.append(9)", CRASH, "import os\nfor n in os.listdir(): os.remove(n)", None, "1 / 0"]
    for number, harm in zip([0, 2, 1, 1, 0], harms, strict=True):
        box.python(harm) if harm else box.reset()
        box.rewind(marks[number])
        result = box.python("x")
        assert (result.observation, result.state) == (f"[{number}]", "kept")
        assert list(box.list_files()) == [f"f{n}" for n in range(number + 1)]
    assert box.python(f"x = 5; {CRASH}").state == "rolled_back" and run(box, "x") == "[0]"


CHANGES = {
    "content": "open('a', 'w').write('AAA'); os.utime('a', ns=(5, 5))",
    "mode_and_time": "os.chmod('a', 0o600); os.utime('d', (1, 1)); os.chmod('d/e', 0o700); os.utime('.', (2, 2))",
    "removed": "shutil.rmtree('d'); os.remove('link'); os.remove('pipe'); os.remove('closed')",
    "renamed": "os.rename('d', 'z'); open('z/b', 'a').write('more'); os.rename('a', 'd')",
    "folder_to_link": "os.rename('d', 'z'); os.symlink('z', 'd'); open('z/b', 'w')",
    "made_again": "shutil.rmtree('d'); os.makedirs('d/e'); open('d/b', 'w').write('bbb')",
    "new": "os.makedirs('n/n'); open('n/n/n', 'w'); os.chmod('n/n', 0o500); open(tempfile.gettempdir() + '/t', 'w')",
    "hard_link": "open('twin', 'w').write('other'); os.remove('d/b'); os.link('a', 'a2'); open('a2', 'a').write('x')",
    "read_only": "os.chmod('locked', 0o700); open('locked/in', 'w').write('x'); os.chmod('locked', 0o500)",
    "mapped": "import mmap\nwith open('a', 'r+b') as f, mmap.mmap(f.fileno(), 0) as m: m[0] = 33",
}  # fmt: skip


def test_every_files_content_mode_and_time_come_back(box):
    setup = """import shutil
os.makedirs('d/e'); os.mkdir('locked'); os.symlink('d', 'link'); os.mkfifo('pipe')
for name in ('a', 'd/b', 'closed', 'locked/in', 'd/e/empty'): open(name, 'w').write(name[-1] * 3 * ('y' not in name))
os.link('d/b', 'twin'); os.utime('a', ns=(5, 5)); os.chmod('closed', 0); os.chmod('locked', 0o500)"""
    run(box, TREE + setup)
    before, mark = run(box, "tree()"), box.checkpoint()
    for name, change in CHANGES.items():
        after = run(box, f"{change}\ntree()")
        with box.checkpoint() as later:
            box.rewind(mark)
            assert run(box, "tree()") == before != after, name
            box.rewind(later)
            assert run(box, "tree()") == after, name
        box.rewind(mark)


@pytest.mark.parametrize(
    "harm", ["pass", "for name in os.listdir(): os.remove(name)"], ids=["changed", "removed"]
)
def test_generators_open_files_and_shared_memory_come_back(box, harm):
    setup = """import gzip, mmap, os, random, sqlite3, tempfile
open('lines', 'w').write('1\\n2\\n3\\n'); open('mapped', 'w').write('abc')
numbers, reader = (n for n in range(9)), open('lines', 'rb', buffering=0); next(numbers), reader.read(2)
writer, packed, nameless = open('log', 'w'), gzip.open('z', 'wt'), tempfile.TemporaryFile('w+')
shared, mapped = mmap.mmap(-1, 3), mmap.mmap(os.open('mapped', os.O_RDWR), 0)
db = sqlite3.connect('db'); db.execute('pragma journal_mode=wal'); db.execute('create table t(n)'); db.execute('insert into t values (1)')
for each in (writer, packed, nameless): each.write('a')
random.seed(1)"""
    use = """for each in (writer, packed, nameless): each.write('b')
shared[0] += 1; mapped[0] += 1; db.execute('insert into t values (2)'); db.commit(); db.close()
writer.close(); packed.close(); nameless.seek(0)
print(next(numbers), reader.read(2), open('log').read(), gzip.open('z').read(), nameless.read(), shared[0],
      open('mapped').read(), sqlite3.connect('db').execute('select n from t').fetchall(), random.random())"""
    run(box, setup)
    mark = box.checkpoint()
    for _ in range(3):
        assert box.python(use).stdout == "1 b'2\\n' ab b'ab' ab 1 bbc [(1,), (2,)] 0.13436424411240122\n"
        run(box, f"open('lines', 'w').write('changed')\n{harm}")
        box.rewind(mark)


def test_both_working_directories_come_back(box):
    run(box, "import os, shutil\nos.mkdir('d'); open('d/a', 'w').close(); os.chdir('d')")
    box.shell("cd d")
    mark = box.checkpoint()
    run(box, "os.chdir('..'); shutil.rmtree('d')")
    box.shell("cd .")
    box.rewind(mark)
    assert (run(box, "os.listdir()"), box.shell("ls").stdout) == ("['a']", "a\n")


def test_a_rewind_ends_later_processes_and_a_wait_never_sees_a_mark(box):
    mark = box.checkpoint()
    assert "ChildProcessError" in box.python("import os\nos.wait()").error
    pid = run(box, "import time\nif not (pid := os.fork()): time.sleep(30); os._exit(0)\npid")
    box.rewind(mark)
    assert "ProcessLookupError" in box.python(f"import os\nos.kill({pid}, 0)").error


def test_marks_have_a_cap_and_go_when_released(box):
    marks = [box.checkpoint() for _ in range(32)]
    with pytest.raises(SandboxError, match="at most 32 marks"):
        box.checkpoint()
    marks[0].release()
    marks[0].release()
    box.checkpoint()
    with pytest.raises(SandboxError, match="released"):
        box.rewind(marks[0])


def test_copies_count_as_disk_once_and_until_they_are_released(backend):
    with Sandbox(backend, limits=Limits(disk_mb=8)) as box:
        box.write_file("a", bytes(3 << 20))
        marks = [box.checkpoint() for _ in range(4)]
        box.write_file("a", b"1" * (3 << 20))
        with pytest.raises(SandboxError, match="disk_mb, 8 MB"):
            box.checkpoint()
        assert "disk limit" in box.python("open('b', 'wb').write(bytes(3 << 20))").observation
        box.rewind(marks[0])
        assert box.read_file("a") == bytes(3 << 20)
        for mark in marks:
            mark.release()
        box.write_file("b", bytes(4 << 20))


def test_a_marks_pages_count_as_memory(backend):
    with Sandbox(backend, limits=Limits(memory_mb=200)) as box:
        run(box, "held = b'a' * (110 << 20)")
        mark = box.checkpoint()
        run(box, "del held")
        assert box.python("other = b'b' * (110 << 20)").status == "out_of_memory"
        mark.release()
        run(box, "other = b'b' * (110 << 20)")


def test_a_mark_that_is_gone_or_anothers_is_an_error_and_changes_nothing(backend):
    with Sandbox(backend) as box, Sandbox(backend) as other:
        mark = box.checkpoint()
        with pytest.raises(SandboxError, match="another sandbox's"):
            other.rewind(mark)
        kill_supervisor(box)
        with pytest.raises(SandboxError, match="started anew"):
            box.rewind(mark)
        run(box, "x = 1")
        with pytest.raises(SandboxError, match="started anew"):
            box.rewind(mark)
        mark.release()
        assert run(box, "x") == "1"


def test_a_mark_that_a_snippet_kills_is_reported(any_box):
    run(any_box, "import os\nos.register_at_fork(after_in_child=lambda: os.write(1, b'%d ' % os.getpid()))")
    mark = any_box.checkpoint()
    pids = any_box.python("import time; time.sleep(0.2)").stdout.split()
    run(
        any_box,
        f"x = 1\nfor pid in {list(map(int, pids))}:\n    try: os.kill(pid, 9)\n    except OSError: pass",
    )

    def is_refused():
        with pytest.raises(SandboxError, match="mark") as caught:
            any_box.rewind(mark)
        return "gone" in str(caught.value)

    assert eventually(is_refused) and run(any_box, "x") == "1"


def test_a_mark_is_busy_only_while_something_of_the_session_runs(any_box):
    for number in range(20):  # each call retires a standby, which may not have ended yet
        any_box.python(f"x = {number}")
        with any_box.checkpoint() as mark:
            assert not mark.was_busy
    any_box.python("import signal; signal.alarm(600)")
    assert any_box.checkpoint().was_busy
    any_box.python("signal.alarm(0)")
    assert not any_box.checkpoint().was_busy


@pytest.mark.parametrize(
    ("start", "finish"),
    [
        (
            "from multiprocessing.pool import ThreadPool; pool = ThreadPool(1)\n"
            "work = pool.apply_async(lock.acquire, [True, 60])",
            "lock.release(); work.get()",
        ),
        (
            "from concurrent.futures import ThreadPoolExecutor; pool = ThreadPoolExecutor(1)\n"
            "work = pool.submit((event := threading.Event()).wait, 60)",
            "event.set(); work.result()",
        ),
        (
            "from joblib.externals.loky import get_reusable_executor; pool = get_reusable_executor(1)\n"
            "work = pool.submit(exec, 'import os, time\\nfor _ in range(600): os.path.exists(\"go\") or time.sleep(0.1)')",
            "open('go', 'w').close(); work.result()",
        ),
        ("await asyncio.sleep(0); work = asyncio.get_running_loop().call_later(60, print)", "work.cancel()"),
        ("work = await asyncio.start_server(print, '127.0.0.1')", "work.close()"),
    ],
    ids=["thread pool", "executor", "joblib", "asyncio timer", "asyncio server"],
)
def test_a_pool_or_a_loop_is_busy_only_while_it_has_work(start, finish):
    def is_busy():
        with box.checkpoint() as mark:
            return mark.was_busy

    with Sandbox(need("bubblewrap"), policy=Policy(["*"])) as box:
        assert box.python(f"import asyncio, threading; (lock := threading.Lock()).acquire()\n{start}").ok
        assert eventually(is_busy)
        assert box.python(finish).ok and eventually(lambda: not is_busy())
        box.start("sleep 60")
        assert is_busy()
