"""Saves duckdb's connections. A database in a file comes with the files; one in memory is copied to bytes."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from ..common.constructors import constructor, current_load, imported
from ..common.folders import portable_path
from ..common.scope import Reduction, SaveScope, reduces

_CATALOGS = "SELECT database_name, path, readonly FROM duckdb_databases() WHERE NOT internal"
_TEMPORARY = """
    SELECT table_name FROM duckdb_tables() WHERE temporary
    UNION ALL SELECT view_name FROM duckdb_views() WHERE temporary AND NOT internal
"""
_OWN_TABLES = """
    SELECT table_name FROM duckdb_tables() UNION ALL SELECT view_name FROM duckdb_views() WHERE NOT internal
    UNION ALL SELECT function_name FROM duckdb_functions() WHERE NOT internal
"""
_FUNCTIONS = "SELECT function_name FROM duckdb_functions() WHERE NOT internal AND macro_definition IS NULL"
_SETTINGS = "SELECT name, value FROM duckdb_settings()"
# These follow the machine or the database's path, or a fork has changed them.
_NOT_KEPT = (
    "threads",
    "memory",
    "directory",
    "access_mode",
    "search_path",
    "schema",
    "duckdb_api",
    "allowed",
)


def scratch_file(temporary: str) -> str:
    """Returns the path through which a database in memory is copied. duckdb writes only to a named file."""
    return f"{temporary}/.sandcell-copy.duckdb"


def remove_scratch_file(temporary: str) -> None:
    for ending in "", ".wal":
        with contextlib.suppress(OSError):
            os.unlink(scratch_file(temporary) + ending)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


@reduces("_duckdb", "DuckDBPyConnection")
@reduces("duckdb", "DuckDBPyConnection")
def _connection(value: Any, scope: SaveScope) -> Reduction:
    if id(value) not in scope.reductions:
        scope.reductions[id(value)] = value, _describe(value, scope)
    reduction, left_out = scope.reductions[id(value)][1]
    scope.left_out += left_out
    return reduction


def _describe(connection: Any, scope: SaveScope) -> tuple[Reduction, list[str]]:
    duckdb = sys.modules["duckdb"]
    try:
        has_rows = connection.description and connection.description[0][0] not in ("Count", "Success")
        left_out = ["the unread rows of a duckdb query"] if has_rows and connection.fetchone() else []
        first, second = (connection.sql("SELECT txid_current()").fetchall() for _ in range(2))
    except duckdb.ConnectionException:
        return (closed_duckdb, ()), []
    if first == second:
        raise TypeError("a duckdb connection with an open transaction cannot be saved")
    left_out += [
        f"duckdb's temporary table or view {name}" for (name,) in connection.sql(_TEMPORARY).fetchall()
    ]
    left_out += [f"the duckdb function {name}" for (name,) in connection.sql(_FUNCTIONS).fetchall()]
    current = connection.sql("SELECT current_database(), current_schema()").fetchall()[0]
    usual = dict(duckdb.connect().sql(_SETTINGS).fetchall())
    settings = {
        name: setting
        for name, setting in connection.sql(_SETTINGS).fetchall()
        if usual.get(name, setting) != setting and not any(word in name for word in _NOT_KEPT)
    }
    catalogs = connection.sql(_CATALOGS).fetchall()
    for name, _, _ in catalogs:  # one that we have marked: `cursor()` gave this connection, or that one
        if name.startswith("sandcell_"):
            return (duckdb_cursor, (scope.reductions[int(name[9:])][0], current, settings)), left_out
    temporary = scope.config.writable[1]
    databases = [
        (
            name,
            path and portable_path(path, scope.config),
            is_read_only,
            None if path else _image(connection, name, temporary),
        )
        for name, path, is_read_only in catalogs
    ]
    connection.execute(f"ATTACH ':memory:' AS sandcell_{id(connection)}")
    is_default = connection is duckdb.default_connection()
    return (duckdb_connection, (databases, current, settings, is_default)), left_out


@contextlib.contextmanager
def _attached(connection: Any, temporary: str) -> Iterator[None]:
    try:
        connection.execute(f"ATTACH {_text(scratch_file(temporary))} AS sandcell")
        yield
        connection.execute("DETACH sandcell")
    except BaseException:
        remove_scratch_file(temporary)
        raise


def _image(connection: Any, name: str, temporary: str) -> bytes:
    with _attached(connection, temporary):
        connection.execute(f"COPY FROM DATABASE {_quoted(name)} TO sandcell")
    with open(scratch_file(temporary), "rb") as file:
        remove_scratch_file(temporary)
        return file.read()


def default_connection(duckdb: Any) -> object:
    """Returns the one that `duckdb.sql` uses, if anything has been made in it."""
    connection = duckdb.default_connection()
    is_used = connection.cursor().sql(_OWN_TABLES).fetchall() or connection.sql(_TEMPORARY).fetchall()
    return connection if is_used or len(connection.cursor().sql(_CATALOGS).fetchall()) > 1 else None


@constructor
def closed_duckdb() -> object:
    (made := imported("duckdb").connect()).close()
    return made


@constructor
def duckdb_connection(
    databases: list[tuple[str, str | None, bool, bytes | None]],
    current: tuple[str, str],
    settings: dict[str, str],
    is_default: bool,
) -> object:
    duckdb = imported("duckdb")
    temporary = current_load().folders[1]
    first = next(
        each for each in databases if each[0] == "memory" or len(databases) == 1 or each[0] == current[0]
    )
    made = duckdb.connect(first[1] or ":memory:", read_only=first[2])
    for name, path, is_read_only, image in databases:
        if (name,) not in made.sql("SELECT database_name FROM duckdb_databases()").fetchall():
            mode = " (READ_ONLY)" if is_read_only else ""
            made.execute(f"ATTACH {_text(path or ':memory:')} AS {_quoted(name)}{mode}")
        if image:
            with open(scratch_file(temporary), "wb") as file:
                file.write(image)
            with _attached(made, temporary):
                made.execute(f"COPY FROM DATABASE sandcell TO {_quoted(name)}")
            remove_scratch_file(temporary)
    if is_default:
        duckdb.set_default_connection(made)
    return _set_up(made, current, settings)


@constructor
def duckdb_cursor(connection: Any, current: tuple[str, str], settings: dict[str, str]) -> object:
    return _set_up(connection.cursor(), current, settings)


def _set_up(connection: Any, current: tuple[str, str], settings: dict[str, str]) -> object:
    connection.execute(f"USE {_quoted(current[0])}.{_quoted(current[1])}")
    now = dict(connection.sql(_SETTINGS).fetchall())
    for name, setting in settings.items():
        try:
            if now.get(name) != setting:
                connection.execute(f"SET {_quoted(name)} = {_text(setting)}")
        except sys.modules["duckdb"].Error:
            current_load().notes.append(f"duckdb's setting {name}")
    return connection
