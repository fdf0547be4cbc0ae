import asyncio
import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
from langchain_core.tools import InjectedToolArg, tool

from sandbox import Limits, Policy, Sandbox, SandboxError, StopSnippet


def get_weather(city: str, days: int = 1) -> dict:
    """The forecast."""
    return {"city": city, "highs": [20] * days}


async def double(n: int):
    return 2 * n


def broken(kind: str):
    if kind == "value":
        return object()
    raise KeyError("no such city")


@tool
def add(a: int, b: int = 1, secret: Annotated[str, InjectedToolArg] = "host's") -> int:
    """Adds."""
    return a + b


def test_a_snippet_calls_functions_and_tools_from_threads_and_workers(backend):
    with Sandbox(backend, functions=[get_weather, double, add]) as box:
        assert box.python("get_weather('北京', days=2)").value == "{'city': '北京', 'highs': [20, 20]}"
        assert box.python("add(double(2), b=3)").value == "7"
        threads = "from concurrent.futures import *\nlist(ThreadPoolExecutor(8).map(add, range(40))) == [*range(1, 41)]"
        assert box.python(threads).value == "True"
        assert (
            box.python("def f(n): return double(n)\nlist(ProcessPoolExecutor(2).map(f, [1, 2]))").value
            == "[2, 4]"
        )
        assert "get_weather(city: str, days: int = 1) -> dict: The forecast." in box.describe_functions()


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("get_weather(5)", "valid string"),
        ("get_weather('a', colour=1)", "colour"),
        ("get_weather(len)", "cannot cross"),
        ("add('x')", "valid integer"),
        ("add(1, secret='mine')", "secret"),
        ("broken('raise')", "KeyError: 'no such city'"),
        ("broken('value')", "type object cannot cross"),
    ],
)
def test_a_bad_call_is_an_error_in_the_snippet(any_backend, code, named):
    with Sandbox(any_backend, functions=[get_weather, add, broken]) as box:
        result = box.python(code)
        assert result.status == "error" and named in result.error.split(code)[-1]
        assert box.python(f"try: {code}\nexcept Exception: print('caught')").stdout == "caught\n"


def test_calls_have_a_budget_and_meet_approval_and_the_audit_log(any_backend, tmp_path):
    options = {
        "limits": Limits(function_calls=2),
        "policy": Policy(ask=["get_weather"]),
        "audit": tmp_path / "log",
    }
    with Sandbox(any_backend, functions=[get_weather, add], **options) as box:
        assert box.python("for n in range(3): print(add(n))").stdout == "1\n2\n"
        assert box.python("get_weather('a')").status == "denied"
        assert (
            box.python(
                "get_weather('a')['city']", approve=lambda asked: asked.input.replace('"a"', '"b"')
            ).value
            == "'b'"
        )
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    verdicts = [line["verdict"] for line in lines if line["tool"] != "python"]
    assert verdicts == ["allowed", "allowed", "refused", "declined", "edited"]


def test_a_function_that_hangs_meets_the_timeout(any_backend):
    release = threading.Event()

    def hang():
        release.wait(30)

    with Sandbox(any_backend, functions=[hang]) as box:
        result = box.python("x = 1\nhang()", timeout=0.3)
        assert (result.status, result.state, release.is_set()) == ("timeout", "kept", False)
        release.set()
        assert box.python("x").observation == "1"


def test_a_function_uses_the_files_of_its_own_sandbox_and_is_refused_the_rest(backend, tmp_path):
    big = bytes(range(256)) * 10_000
    (tmp_path / "new.txt").write_text("added")
    (fixed := tmp_path / "fixed").mkdir()
    for name, data in ("big", big), ("small", b"1"):
        (fixed / name).write_bytes(data)
        (fixed / name).chmod(0o444)

    def refresh():
        fixed.chmod(0o555)
        box.add(fixed)
        fixed.chmod(0o755)
        (fixed / "more").mkdir()
        fixed.chmod(0o555)
        box.add(fixed, replace=True)

    def fetch():
        box.write_file("small.txt", box.read_file("asked.txt") + b"!")
        with ThreadPoolExecutor() as threads:
            threads.submit(box.write_file, "in/big", big).result()
            threads.submit(box.save_files, "asked.txt", tmp_path).result()
        return box.add(tmp_path / "new.txt") + sorted(box.list_files())

    def misuse():
        uses = [box.reset, box.checkpoint, box.variables, box.fork, box.take_written, mark.release]
        uses += [lambda: box.python("1"), lambda: asyncio.run(box.ashell("ls")), lambda: box.rewind(mark)]
        for use in uses:
            with pytest.raises(SandboxError, match="host function cannot"):
                use()

    with Sandbox(backend, functions=[fetch, refresh, misuse], limits=Limits(timeout=10)) as box:
        code = "open('asked.txt', 'w').write('hi')\nprint(*fetch(), open('small.txt').read(), open('new.txt').read())"
        result = box.python(code)
        assert result.stdout == "new.txt asked.txt in/big new.txt small.txt hi! added\n"
        assert result.files == ["asked.txt"] and (tmp_path / "asked.txt").read_text() == "hi"
        assert box.read_file("in/big") == big
        modes = "[oct(os.stat(f'fixed/{name}').st_mode)[-3:] for name in ('', 'big', 'small')]"
        result = box.python(f"import os\nrefresh()\nprint(*{modes}, os.path.isdir('fixed/more'))")
        assert result.observation.startswith("555 444 444 True")
        mark = box.checkpoint()
        assert asyncio.run(box.apython("misuse()")).error is None


def test_a_function_that_outlasts_its_call_then_waits_for_a_turn(any_backend):
    call_is_over, results = threading.Event(), queue.Queue()

    def late():
        call_is_over.wait(30)
        results.put(box.python("2").value)

    with Sandbox(any_backend, functions=[late]) as box:
        assert box.python("late()", timeout=0.1).status == "timeout"
        call_is_over.set()
        assert results.get(timeout=30) == "2"


def test_a_snippet_can_have_functions_of_its_own_and_one_can_stop_it(backend):
    def own():
        return "this call's"

    own.__name__ = "get_weather"

    def done():
        raise StopSnippet

    with Sandbox(backend, functions=[get_weather, double]) as box:
        code = "x = get_weather(), double(2)\ntry: done()\nexcept Exception: pass\nx = 0"
        assert box.python(code, functions=[own, done]).ok
        assert box.python("x, get_weather('Oslo')['city']").value == """(("this call's", 4), 'Oslo')"""
        assert box.python("done").exception == "NameError"
        assert box.python("kept = done", functions=done).ok
        assert box.python("kept()").status == "denied"
