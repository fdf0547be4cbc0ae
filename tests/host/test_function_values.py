import json
import sqlite3
import sys
import threading
from contextlib import closing
from datetime import datetime
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from langchain_core.tools import tool

from sandbox import Limits, Policy, Sandbox, SandboxError
from sandbox.host.arguments import Arguments
from sandbox.host.function_calls import MAX_AT_ONCE
from sandbox.host.functions import HostFunction

MOMENT = datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo"))
THREADS = "from concurrent.futures import ThreadPoolExecutor\n"


def echo(value):
    return value


def query(sql: str, parameters: list = ()):
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute(sql, parameters).fetchall()


def orders(rows: int):
    return pd.DataFrame({"id": np.arange(rows), "price": Decimal("1.10"), "at": MOMENT, "note": "北京"})


def zeros(megabytes: int):
    return np.broadcast_to(np.uint8(0), megabytes << 20)


def plain(n: "int", flag: bool, values: list, by_year: dict[str, Any]):
    return repr((n, flag, values, by_year))


@tool
def total(frame: pd.DataFrame, extra: Decimal) -> Decimal:
    """Adds up the prices."""
    return frame.price.sum() + extra


@pytest.fixture(scope="module")
def shared(any_backend):
    with Sandbox(any_backend, functions=[echo, query, orders, zeros, plain, total]) as box:
        box.python("import numpy as np, pandas as pd\nfrom decimal import Decimal")
        yield box


def test_values_cross_both_ways_in_pieces_and_from_threads_at_once(backend):
    together = threading.Barrier(3, timeout=30)

    def meet(value):
        together.wait()
        return [value, MOMENT, Decimal("1.10")]

    code = """given = [{(n, None): bytes([n]) * 2_500_000, 'odd': {float('inf')}} for n in range(3)]
back = list(ThreadPoolExecutor(3).map(meet, given))
print([each[0] for each in back] == given, back[0][1:])"""
    with Sandbox(backend, functions=[meet]) as box:
        assert box.python("import sys; any('wire.values' in name for name in sys.modules)").value == "False"
        assert box.python(THREADS + code).observation == f"True {[MOMENT, Decimal('1.10')]}"


def test_a_frame_goes_in_and_comes_back_to_a_tool(shared):
    result = shared.python(
        "frame = orders(1000)\nprint(frame.dtypes['at'].tz, total(frame, Decimal('0.01')))"
    )
    assert result.observation == "Europe/Oslo 1100.01"
    assert "total(frame: pandas" in shared.describe_functions()


def test_a_value_may_be_larger_than_a_frame_of_the_channel(shared):
    assert shared.python("echo(np.arange(9_000_000))[[1, -1]].tolist()").value == "[1, 8999999]"


def test_what_cannot_cross_is_refused_and_the_session_goes_on(shared):
    for code, named in [
        ("zeros(3000)", "2,048 MB (memory_mb)"),
        ("echo(np.broadcast_to(0, 10**9))", "2,048 MB (memory_mb)"),
        ("echo({'f': len})", "builtin_function_or_method cannot cross"),
    ]:
        result = shared.python(code)
        assert (result.status, result.state) == ("error", "kept") and named in result.error


def test_annotations_of_pythons_own_types_get_those(shared):
    given = "np.int64(2**53 + 1), np.True_, [np.float32(0.5), np.eye(2, dtype=int)], {2024: pd.Series([1, None], dtype='Int64')}"
    expected = (2**53 + 1, True, [0.5, [[1, 0], [0, 1]]], {"2024": [1, None]})
    assert shared.python(f"print(plain({given}))").observation == repr(expected)
    assert shared.python("query('select typeof(?)', [np.int64(1)])[0][0]").value == "'integer'"


def test_a_parameter_with_no_annotation_gets_numpys_numbers_as_pythons():
    def unannotated(number, *more, **named):
        return [number, *more, named]

    def as_sent(number: Any):
        return number

    array = np.arange(2)
    back = HostFunction(unannotated).call([np.int64(1), [np.True_, array]], {"a": {2: np.float32(0.5)}})
    assert repr(back) == repr([1, [True, array], {"a": {2: 0.5}}])
    assert type(HostFunction(as_sent).call([np.int8(1)], {})) is np.int8


def test_rows_are_saved_with_the_session(any_backend, tmp_path):
    with Sandbox(any_backend, functions=[query]) as box:
        box.python("rows = query('select 1 as id, 2 as count')")
        box.save(tmp_path / "saved")
    with Sandbox.load(tmp_path / "saved", backend=any_backend) as box:
        assert box.python("rows, rows[0].count, rows[0]['id']").value == "([Row(id=1, count=2)], 2, 1)"


def test_a_missing_library_is_named_and_holds_up_no_later_call(any_backend):
    code = f"""import sys
sys.modules['pandas'] = sys.modules['numpy'] = None
for _ in range({MAX_AT_ONCE + 1}):
    try: zeros(2)
    except Exception as error: last = error
print(last)
orders(1)"""

    def mean():
        return np.float32(0.5)

    with Sandbox(any_backend, functions=[zeros, orders, mean]) as box:
        result = box.python(code)
        assert "needs numpy, which is not installed" in result.stdout and "from pandas needs" in result.error
        assert box.python("mean()").value == "0.5"


def test_a_host_with_no_numpy_gets_pythons_equals(shared, monkeypatch):
    for library in "numpy", "pandas":
        monkeypatch.setitem(sys.modules, f"sandbox.wire.values.of_{library}", None)  # its import fails
    given = "np.int64(1), np.eye(2, dtype=int), pd.Series([1, None], dtype='Int64'), pd.Index(['a'])"
    assert shared.python(f"echo([{given}])").value == "[1, [[1, 0], [0, 1]], [1, None], ['a']]"
    assert "The host cannot take" in shared.python("echo(pd.DataFrame())").error


def test_a_person_sees_and_edits_typed_arguments(any_backend):
    shown = []

    def approve(asked):
        shown.append(json.loads(asked.input))
        return asked.input.replace("1.5", "2.5")

    code = "from decimal import *\nprice, text = echo([Decimal('1.5'), 'x' * 2_000_000])\nprice, len(text)"
    with Sandbox(any_backend, functions=[echo], policy=Policy(ask=["echo"]), approve=approve) as box:
        assert box.python(code).value == "(Decimal('2.5'), 2000000)"
    price, text = shown[0]["args"][0]
    assert price == {"$type": "Decimal", "value": "1.5"}
    assert (text["$type"], text["of"], text["size"]) == ("summary", "str", [2_000_000])


def test_a_summary_shows_what_fits_and_cannot_be_edited_in_part():
    frame = pd.DataFrame({"to": ["ann", "bob"], "price": Decimal(1)})
    arguments = Arguments([frame, np.zeros((2,) * 20)], {})
    small, large = json.loads(arguments.text)["args"]
    assert small["columns"] == ["to", "price"] and small["items"][0] == ["ann", "bob"]
    assert large["begins"] == [0] * 5 and large["size"] == [2] * 20
    assert arguments.edited(arguments.text, lambda size: None).args[0] is frame
    with pytest.raises(ValueError, match="cannot be edited"):
        arguments.edited(arguments.text.replace("bob", "eve"), lambda size: None)
    assert len(Arguments([[["x" * 1000] * 100] * 100], {}).text) < 1000


def test_calls_at_once_are_bounded_counted_and_logged(any_backend, tmp_path):
    together, running, counts = threading.Barrier(MAX_AT_ONCE, timeout=30), set(), []

    def meet(n: int):
        running.add(n)
        counts.append(len(running))
        together.wait()
        box.write_file(f"{n}.txt", "written")
        running.discard(n)

    code = """pool = ThreadPoolExecutor(40)
errors = [each.exception() for each in [pool.submit(meet, n) for n in range(40)]]
import os; errors.count(None), len(os.listdir())"""
    limits = Limits(function_calls=2 * MAX_AT_ONCE)
    with Sandbox(any_backend, functions=[meet], limits=limits, audit=tmp_path / "log") as box:
        assert box.python(THREADS + code).value == "(32, 32)"
    statuses = [json.loads(line)["status"] for line in (tmp_path / "log").read_text().splitlines()[1:]]
    assert max(counts) == MAX_AT_ONCE and sorted(statuses) == ["denied"] * 8 + ["ok"] * 32


@pytest.mark.parametrize("is_remote", [False, True])
def test_the_clock_stands_while_a_person_is_asked_and_other_calls_go_on(is_remote, any_backend, request):
    asked, finished, askers = threading.Event(), threading.Event(), []

    def during():
        return asked.wait(30)

    def approve(approval):
        askers.append(threading.current_thread())
        asked.set()
        finished.wait(1.1 if len(askers) == 1 else 0)  # longer than the call's time
        return True

    make = request.getfixturevalue("server").box if is_remote else lambda **it: Sandbox(any_backend, **it)
    with make(functions=[during, echo], policy=Policy(ask=["echo"]), approve=approve) as box:
        box.python(THREADS + "pool = ThreadPoolExecutor(3)")
        code = "[each.result() for each in (pool.submit(during), pool.submit(echo, 1), pool.submit(echo, 2))]"
        assert box.python(code, timeout=1).value == "[True, 1, 2]"
    assert askers == [threading.current_thread()] * 2


def test_an_interrupt_ends_the_lines_of_all_that_run(any_backend, tmp_path):
    release, together = threading.Event(), threading.Barrier(3, lambda: box.interrupt(), 30)

    def hang(n):
        together.wait()
        release.wait(30)

    with Sandbox(any_backend, functions=[hang, echo], audit=tmp_path / "log") as box:
        result = box.python(THREADS + "list(ThreadPoolExecutor(3).map(hang, range(3)))")
        statuses = [json.loads(line)["status"] for line in (tmp_path / "log").read_text().splitlines()]
        release.set()
        assert statuses == [result.status, *["timeout"] * 3] and result.status != "ok"
        assert box.python("echo(1)").value == "1"


def test_no_function_runs_if_its_line_cannot_be_written(any_backend, tmp_path):
    log, paid = tmp_path / "log", []

    def spoil():
        log.unlink()
        log.mkdir()

    def pay():
        paid.append(1)

    with (
        Sandbox(any_backend, functions=[spoil, pay], audit=log) as box,
        pytest.raises(SandboxError, match="audit"),
    ):
        box.python("spoil(); pay()")
    assert not paid
