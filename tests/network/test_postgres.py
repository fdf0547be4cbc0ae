"""psycopg, whose connections are made by libpq, against a real PostgreSQL that the test starts."""

import glob
import importlib.util
import os
import shutil
import socket
import subprocess
import tempfile

import pytest
from support import missing, need

from sandbox import Sandbox


@pytest.fixture(scope="module")
def postgres():
    initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if not initdb or not importlib.util.find_spec("psycopg"):
        missing("needs PostgreSQL and psycopg")
    programs = os.path.dirname(os.path.realpath(initdb))
    as_user = {"user": "nobody", "cwd": "/"} if os.getuid() == 0 else {}  # it refuses to run as root
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        if as_user:
            shutil.chown(folder, "nobody")
        setup = [
            f"{programs}/initdb",
            "--no-sync",
            "--no-locale",
            "-E",
            "UTF8",
            "-A",
            "trust",
            "-U",
            "analyst",
            folder,
        ]
        subprocess.run(setup, check=True, capture_output=True, **as_user)
        command = [f"{programs}/postgres", "-D", folder, "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **as_user) as server:
            try:
                assert any("ready to accept connections" in line for line in server.stderr)
                yield port
            finally:
                server.send_signal(2)  # its fast shutdown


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
