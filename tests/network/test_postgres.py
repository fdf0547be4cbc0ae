"""psycopg, whose connections are made by libpq, against a real PostgreSQL that the test starts."""

import pytest
from listeners import postgres_server
from support import need

from sandbox import Sandbox


@pytest.fixture(scope="module")
def postgres():
    with postgres_server() as port:
        yield port


@pytest.mark.parametrize("name", ["bubblewrap", "restricted"])
def test_a_query_runs_and_a_rollback_ends_its_transaction(name, postgres, world):
    world.add("db.internal", 5432, postgres, address="10.0.0.5")
    world.listeners["127.0.0.1", postgres] = postgres
    with Sandbox(need(name), network=["db.internal:5432", f"localhost:{postgres}"]) as box:
        result = box.python(f"""
import psycopg
db = psycopg.connect("postgresql://analyst@db.internal/postgres")
local = psycopg.connect("host=localhost port={postgres} user=analyst dbname=postgres", autocommit=True)
rows = db.execute("select n, n::text from generate_series(1, 100000) n").fetchall()
db.execute("select pg_advisory_xact_lock(1)")
len(rows), rows[-1], local.execute("select pg_try_advisory_xact_lock(1)").fetchone()""")
        assert result.value == "(100000, (100000, '100000'), (False,))", result.observation
        assert box.python("import os; os._exit(1)").state == "rolled_back"
        again = 'psycopg.connect("postgresql://analyst@db.internal/postgres").execute("select 7, pg_advisory_xact_lock(1)").fetchone()[0]'
        assert box.python(again).value == "7"
