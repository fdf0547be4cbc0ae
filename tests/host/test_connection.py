"""Every method meets a dead or a busy sandbox alike."""

import inspect
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually, kill_supervisor

from sandbox import Sandbox, SandboxError, SandboxOptions

METHODS = {
    "list_files": (lambda box, folder: box.list_files(), {"shared": 1}),
    "read_file": (lambda box, folder: box.read_file("shared"), b"s"),
    "write_file": (lambda box, folder: (box.write_file("a", "a"), box.read_file("a"))[1], b"a"),
    "add": (lambda box, folder: box.add(folder / "more"), ["more"]),
    "reset": (lambda box, folder: box.reset(), None),
    "packages": (lambda box, folder: "pandas" in box.packages(), True),
    "take_written": (lambda box, folder: box.take_written(), []),
    "save_files": (
        lambda box, folder: [p.name for p in box.save_files(["shared"], folder / "o")],
        ["shared"],
    ),
    "variables": (lambda box, folder: box.variables(), {}),
}


def test_after_the_supervisor_dies_each_method_starts_anew_and_the_next_call_tells(backend, tmp_path):
    for name in ("shared", "more"):
        (tmp_path / name).write_text("s")
    with Sandbox(backend, files=[tmp_path / "shared"]) as box:
        for name, (method, expected) in METHODS.items():
            box.python("x = 1")
            kill_supervisor(box)
            assert method(box, tmp_path) == expected, name
            result = box.python("'x' in dir()")
            assert (result.value, result.state) == ("False", "lost") and "started anew" in result.observation
            assert box.python("1").state == "kept"


WAIT = "import time\nopen('part', 'w').write('so far'); print(end='go'); time.sleep(30)"


def test_files_can_be_read_while_a_step_runs(box):
    started = threading.Event()
    with ThreadPoolExecutor(4) as threads:
        step = threads.submit(box.python, WAIT, on_output=lambda text: started.set())
        assert started.wait(20)
        reads = [threads.submit(box.read_file, "part") for _ in range(3)]
        assert box.list_files() == {"part": 6} and {read.result() for read in reads} == {b"so far"}
        assert not step.done()
        box.interrupt()
        assert (step.result().stdout, step.result().files) == ("go", ["part"])


def test_a_host_function_and_a_callback_can_read_files_too(any_backend):
    def length(path: str):
        return len(box.read_file(path))

    seen = []
    with Sandbox(any_backend, functions=[length]) as box:
        code = "open('a', 'w').write('abc'); print(end='x'); length('a')"
        assert box.python(code, on_output=lambda text: seen.append(box.list_files())).value == "3"
    assert seen == [{"a": 3}]


def test_a_reader_beside_a_step_meets_a_close(any_box):
    def read_on():
        for _ in range(1000):
            any_box.list_files()
            listed.set()

    listed = threading.Event()
    with ThreadPoolExecutor(2) as threads:
        threads.submit(any_box.python, WAIT)
        assert eventually(any_box.list_files)
        reader = threads.submit(read_on)
        assert listed.wait(20)
        any_box.close()
        with pytest.raises(SandboxError, match="closed"):
            reader.result()


def test_starts_stops_and_rollbacks_are_logged(any_backend, caplog):
    with caplog.at_level(logging.DEBUG, "sandcell"), Sandbox(any_backend) as box:
        box.python("import os; os._exit(1)")
    started, stopped, ended = (record.getMessage() for record in caplog.records if record.name == "sandcell")
    assert any_backend in started and "crashed" in stopped and "rolled_back" in stopped and "Ended" in ended


def test_each_option_is_typed_and_explained():
    names = list(inspect.signature(Sandbox).parameters)
    of_one_session = ("name", "store", "create")
    assert list(SandboxOptions.__annotations__) == [name for name in names if name not in of_one_session]
    assert [name for name in names if f" {name}: " not in Sandbox.__doc__] == []
