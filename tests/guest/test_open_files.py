"""What a rollback does to files that variables hold open."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import pytest
from support import need

from sandbox import Sandbox
from sandbox.backends import NAMES

CRASH = "\nimport os; os._exit(1)"


@pytest.fixture(scope="module", params=NAMES)
def shared(request):
    with Sandbox(need(request.param)) as box:
        yield box


@pytest.fixture
def box(shared):
    shared.reset()
    shared.python("import os\nfor name in os.listdir(): os.remove(name)")
    return shared


def run(box, code):
    result = box.python(code)
    assert result.ok, result.observation
    return result


def crash(box, code=""):
    result = box.python(code + CRASH)
    assert (result.state, result.exit_code) == ("rolled_back", 1), result.observation
    return result


# Each opens the file as `f`, and defines `put`.
PLAIN = {
    "text": "f = open('log', 'w'); put = f.write",
    "append": "f = open('log', 'a'); put = f.write",
    "read_and_write": "f = open('log', 'w+'); put = f.write",
    "binary": "f = open('log', 'wb'); put = lambda text: f.write(text.encode())",
    "pathlib": "import pathlib; f = pathlib.Path('log').open('w'); put = f.write",
    "descriptor": "f = os.fdopen(os.open('log', os.O_WRONLY | os.O_CREAT), 'w'); put = f.write",
    "high_descriptor": "held = [open(os.devnull) for _ in range(200)]; f = open('log', 'w'); put = f.write",
    "by_hand": "import io; f = io.TextIOWrapper(io.BufferedWriter(io.FileIO('log', 'w'))); put = f.write",
    "csv": "import csv; f = open('log', 'w'); w = csv.writer(f, lineterminator='\\n'); put = lambda text: w.writerow([text.strip()])",
    "logging": "import logging; f = logging.FileHandler('log'); (log := logging.Logger('a')).addHandler(f); put = lambda text: log.error(text.strip())",
    "logging_in_memory": "import logging.handlers as h, logging; f = h.MemoryHandler(99, target=logging.FileHandler('log')); (log := logging.Logger('a')).addHandler(f); put = lambda text: log.warning(text.strip())",
}  # fmt: skip


@pytest.mark.parametrize("name", PLAIN)
def test_what_a_finished_call_wrote_is_neither_lost_nor_repeated(box, name):
    run(box, f"{PLAIN[name]}\nput('row1\\n')")
    assert box.read_file("log") == b"row1\n"
    crash(box, "put('row2\\n'); f.flush()")
    crash(box, "put('unflushed\\n')" if name != "logging" else "")
    run(box, "put('row3\\n'); f.close()")
    assert box.read_file("log") == b"row1\nrow2\nrow3\n"


def test_a_buffer_that_a_later_call_adds_is_found(box):
    run(box, "import io\nraw = open('log', 'wb')")
    run(box, "f = io.TextIOWrapper(raw); f.write('row1\\n')")
    crash(box, "f.close()")
    run(box, "f.close()")
    assert box.read_file("log") == b"row1\n"


def test_a_position_that_the_killed_call_moved_is_put_right(box):
    run(box, "f = open('log', 'w'); f.write('row1\\n'); g = open('log', 'r+b'); g.seek(3)")
    crash(box, "f.seek(0); g.seek(0)")
    run(box, "f.write('row2\\n'); g.write(b'X')")
    assert box.read_file("log") == b"rowX\nrow2\n"


def in_zip(data):
    archive = zipfile.ZipFile(io.BytesIO(data))
    return b"".join(map(archive.read, archive.infolist()))


def in_tar(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return b"".join(archive.extractfile(each).read() for each in archive)


TAR = "import io, tarfile; f = tarfile.open('log', {!r})\ndef put(text):\n    (i := tarfile.TarInfo(text[:4])).size = len(text); f.addfile(i, io.BytesIO(text.encode()))"
ZIP = "f = zipfile.ZipFile('log', {!r}); put = lambda text: f.writestr(text[:4], text)"
FORMATS = {
    "gzip": ("import gzip; f = gzip.open('log', 'wt'); put = f.write", gzip.decompress),
    "bz2": ("import bz2; f = bz2.open('log', 'wt'); put = f.write", bz2.decompress),
    "lzma": ("import lzma; f = lzma.open('log', 'wt', preset=0); put = f.write", lzma.decompress),
    "zip": ("import zipfile\n" + ZIP.format("w"), in_zip),
    "tar": (TAR.format("w:gz"), in_tar),
    "tar_stream": (TAR.format("w|gz"), in_tar),
}


@pytest.mark.parametrize("ending", ["", "f.close()"])
@pytest.mark.parametrize("name", FORMATS)
def test_an_archive_goes_on_from_what_finished_calls_wrote(box, name, ending):
    opening, unpack = FORMATS[name]
    run(box, f"{opening}\nput('row1\\n')")
    result = crash(box, f"put(os.urandom(600_000).hex())\n{ending}")
    assert "their open writers can go on: log" in result.observation
    run(box, "put('row3\\n'); f.close()")
    assert unpack(box.read_file("log")) == b"row1\nrow3\n"


def test_a_zip_that_was_only_opened_for_appending_keeps_its_directory(box):
    run(box, f"import zipfile\n{ZIP.format('w')}\nput('row1'); f.close()\n{ZIP.format('a')}")
    crash(box, "put('x' * 100_000)")
    assert in_zip(box.read_file("log")) == b"row1"


def test_an_archive_that_the_killed_call_rewrote_is_left_alone_and_its_writer_fails(box):
    run(box, FORMATS["gzip"][0] + "\nput('row1')")
    assert "open them again: log" in crash(box, "open('log', 'w').write('mine')").observation
    result = box.python("f.close()")
    assert result.status == "error" and "A rollback closed log" in result.error
    assert box.read_file("log") == b"mine"


def test_a_reset_finishes_an_archive(box):
    run(box, FORMATS["zip"][0] + "\nput('row1')")
    box.reset()
    assert in_zip(box.read_file("log")) == b"row1"


def test_a_thread_that_writes_through_rollbacks_repeats_nothing_and_blocks_nothing(box):
    writer = """import itertools, threading, time
f, numbers = open('log', 'a'), itertools.count(time.time_ns())
def work():
    for _ in range(100_000): f.write(f'{next(numbers)}\\n')
threading.Thread(target=work).start()"""
    for _ in range(4):
        run(box, writer)
        crash(box, "f.flush()")
        assert box.python("1", timeout=10).ok
    lines = [line for line in box.read_file("log").split() if len(line) == 19]
    assert len(set(lines)) == len(lines) > 0


def test_what_a_thread_left_in_a_buffer_when_it_ended_is_written_once(box):
    def join_the_writer():
        import sys

        session = sys.modules["__main__"]
        session.go.set()
        session.thread.join()

    writer = """import threading
f, go = open('log', 'a'), threading.Event()
thread = threading.Thread(target=lambda: go.wait(60) and f.write('once'))
thread.start()"""
    run(box, writer)
    box.call_in_session(join_the_writer)  # as when it ends between a call's flush and the standby's fork
    crash(box, "f.flush()")
    run(box, "f.close()")
    assert box.read_file("log") == b"once"


DATABASE = """import sqlite3
db = sqlite3.connect('d.db'); db.execute('pragma journal_mode={}'); db.execute('pragma cache_size=5')
db.execute('create table t(n, text)'); db.execute("insert into t values (1, '')"); db.commit()
cursor = db.execute("insert into t values (2, '')")"""
MANY = "db.executemany('insert into t values (3, ?)', [['x' * 2000]] * 300)"
CHECK = "new = sqlite3.connect('d.db', timeout=0.1)\nnew.execute(\"insert into t values (9, '')\"); new.commit()\nnew.execute('pragma integrity_check').fetchall(), [n for n, in new.execute('select distinct n from t')]"


@pytest.mark.parametrize("journal", ["delete", "wal"])
@pytest.mark.parametrize(
    ("killed", "rows"),
    [("db.commit()", [1, 2, 9]), (MANY, [1, 9]), (f"{MANY}; db.commit(); db.close()", [1, 2, 3, 9])],
    ids=["committed", "spilled", "closed"],
)
def test_a_transaction_whose_file_has_moved_on_fails_and_corrupts_nothing(box, journal, killed, rows):
    run(box, DATABASE.format(journal))
    assert "open them again: d.db" in crash(box, killed).observation
    result = box.python("db.commit()")
    assert result.status == "error" and "A rollback closed d.db" in result.error
    assert run(box, CHECK).value == repr(([("ok",)], rows))


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_transaction_that_the_killed_call_left_alone_goes_on_with_its_lock(box, journal):
    run(box, DATABASE.format(journal))
    crash(box)
    locked = """import fcntl
if not (pid := os.fork()):
    try: fcntl.lockf(open('d.db', 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError: os._exit(1)
    os._exit(0)
os.waitpid(pid, 0)[1] != 0"""
    assert run(box, locked).value == "True"
    assert run(box, f"db.commit()\n{CHECK}").value == "([('ok',)], [1, 2, 9])"


def test_an_idle_connection_sees_what_the_killed_call_committed(box):
    run(box, DATABASE.format("delete") + "\ndb.commit()")
    crash(box, f"{MANY}; db.commit()")
    assert run(box, "db.execute('select count(*) from t').fetchone()").value == "(302,)"


@pytest.mark.parametrize("number", [127, 128, 1023])
def test_a_pipe_at_any_descriptor_reaches_its_end(box, number):
    run(box, f"out, into = os.pipe(); os.dup2(into, {number}); os.close(into)")
    assert box.python(f"os.close({number}); os.read(out, 1)", timeout=10).value == "b''"
