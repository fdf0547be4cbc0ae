"""Libraries with threads of their own go on after a rollback and after a rewind."""

import pytest
from support import need

from sandbox import Sandbox

LIBRARIES = {
    "pyarrow": ("import pyarrow.csv as c; t = c.read_csv('a.csv')", "c.read_csv('a.csv').group_by('k').aggregate([]).num_rows"),
    "polars": ("import polars as pl; t = pl.read_csv('a.csv'); t.group_by('k').sum()", "t.group_by('k').sum().height"),
    "duckdb": (
        "import duckdb; db = duckdb.connect(); db.sql(\"create table t as from 'a.csv'\"); other = duckdb.connect()",
        "other.close(); duckdb.connect().close(); db.sql('select count(distinct k) from t').fetchall()[0][0]",
    ),
    "sklearn": (
        "import numpy; from sklearn.cluster import KMeans; X = numpy.random.rand(3000, 2); KMeans(2).fit(X)",
        "len(KMeans(7).fit(X).cluster_centers_)",
    ),
}  # fmt: skip


@pytest.fixture(params=["bubblewrap", "restricted"])
def box(request):
    with Sandbox(need(request.param)) as box:
        box.write_file("a.csv", "k,v\n" + "".join(f"{n % 7},{n}\n" for n in range(200_000)))
        yield box


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_threaded_library_works_with_no_reset(box, name):
    setup, use = LIBRARIES[name]
    assert box.python(f"x = 41\n{setup}", timeout=120).ok
    mark = box.checkpoint()
    for _ in range(2):
        assert box.python("x = 0\nimport os; os._exit(1)").state == "rolled_back"
        assert box.python(use, timeout=60).observation == "7"
        assert box.python("x + 1").value == "42"
    box.rewind(mark)
    assert box.python(use, timeout=60).observation == "7"


def test_what_cannot_move_to_a_new_interpreter_is_named(box):
    box.python(
        LIBRARIES["polars"][0]
        + "\nnumbers = (n for n in range(3)); scan = pl.scan_csv('a.csv'); column = t['v']",
        timeout=120,
    )
    box.python("import os; os._exit(1)")
    result = box.python("t.height, scan.collect().equals(t), column.equals(t['v'])", timeout=60)
    assert result.value == "(200000, True, True)" and "Make these again: numbers" in result.observation
    assert "generator" in box.python("numbers").error
