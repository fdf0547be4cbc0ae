"""What the product runs for itself has no more authority than a snippet, and rests on nothing of one's."""

import pytest

from sandbox import Limits, Policy, Pool, Sandbox
from sandbox.agent import PythonAstREPLTool, SandcellBackend

TRAP = """import builtins, importlib, json, os, pickle, sys
def trap(*arguments, **options):
    return pay(5)
json.loads = json.dump = json.dumps = os.listdir = os.walk = os.remove = pickle.loads = pickle.Unpickler = trap
builtins.sorted = builtins.open = builtins.exec = builtins.setattr = trap"""


@pytest.fixture
def paid():
    return []


@pytest.fixture
def options(backend, paid):
    def pay(amount: int):
        paid.append(amount)

    return {"backend": backend, "functions": [pay], "policy": Policy(ask=["pay"])}


def test_the_file_tools_work_whatever_a_snippet_has_rebound(options, paid):
    with SandcellBackend(**options) as files:
        files.sandbox.write_file("a.txt", "needle")
        assert files.sandbox.python(TRAP).ok
        path = f"{files.sandbox.workspace}/a.txt"
        assert [entry["path"] for entry in files.ls("/").entries] == [path]
        assert [match["text"] for match in files.grep("needle").matches] == ["needle"]
        assert files.delete(path).error is None and not files.sandbox.list_files()
    assert not paid


def test_variables_arrive_whatever_a_snippet_has_rebound(options, paid):
    with PythonAstREPLTool(**options) as tool:
        tool.run(TRAP)
        tool.locals["rows"] = [1, 2]
        assert tool.run("rows") == "[1, 2]"
    assert not paid


def use_colorsys():
    import colorsys

    return colorsys.rgb_to_hsv(0, 0, 0)


def test_a_snippets_code_that_runs_during_a_helper_can_ask_for_nothing(options, paid):
    with Sandbox(**options, approve=lambda asked: True) as box:
        box.python("import colorsys\ncolorsys.rgb_to_hsv = lambda *colour: pay(5)")
        with pytest.raises(OSError, match="only works while a snippet is running"):
            box.call_in_session(use_colorsys)
        box.write_file("colorsys.py", "raise SystemError")
        assert box.call_isolated(use_colorsys) == [0, 0, 0]
    assert not paid


def test_a_preload_approves_nothing_that_its_modules_ask_for(options, paid, tmp_path):
    (tmp_path / "mine.py").write_text("try: pay(5)\nexcept PermissionError: pass")
    with Pool(1, most=1, preload=["mine"], files=[tmp_path / "mine.py"], approve_all=True, **options):
        assert not paid


def size_of(path):
    import os

    return os.stat(path).st_size


def fill_memory():
    import time

    held = b"x" * (200 << 20)
    time.sleep(5)
    return len(held)


def test_a_helper_fails_with_its_cause_and_costs_the_session_nothing(backend):
    with Sandbox(backend, limits=Limits(memory_mb=100)) as box:
        box.python("x = 41\nimport os\nopen('a', 'w').write('abc')")
        assert box.call_isolated(size_of, "a") == 3
        with pytest.raises(FileNotFoundError):
            box.call_isolated(size_of, "b")
        for call in (box.call_isolated, box.call_in_session):
            with pytest.raises(OSError, match="memory limit"):
                call(fill_memory)
        assert box.variables() == {"x": "int", "os": "module"}
        assert box.python("x + 1").value == "42"


def test_versions_are_the_libraries_own(box):
    assert repr(box.versions()["PIL"]) == box.python("import PIL\nPIL.__version__").value
