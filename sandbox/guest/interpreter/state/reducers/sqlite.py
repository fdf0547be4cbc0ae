"""Saves SQLite's connections, cursors and rows.

A database in a file comes with the files. One in memory is saved as an image. An open transaction is saved
as two images, and a load begins a transaction that makes the first into the second.
"""

import functools
import gc
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from ..common.constructors import constructor, filled, imported, setter
from ..common.folders import portable_path
from ..common.scope import Reduction, SaveScope, reduces

# In the order in which they are set. `query_only` would stop the others.
_PRAGMAS = """
    foreign_keys recursive_triggers busy_timeout cache_size synchronous temp_store automatic_index
    trusted_schema ignore_check_constraints legacy_alter_table reverse_unordered_selects secure_delete
    locking_mode query_only
"""
_MAX_COUNTED = 5_000_000
_ATTRIBUTES = ("row_factory", "text_factory")
_CREATE = re.compile(r"CREATE (UNIQUE )?(TABLE|INDEX|VIEW|TRIGGER) ")


def _rows(connection: Any, sql: str) -> list[tuple[Any, ...]]:
    """Runs a query, bypassing any subclass of the connection and any row factory."""
    cursor = sys.modules["_sqlite3"].Cursor(connection)
    factory = connection.text_factory
    connection.text_factory = str
    try:
        return list(cursor.execute(sql))
    finally:
        connection.text_factory = factory


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@reduces("_sqlite3", "Connection")
def _connection(value: Any, scope: SaveScope) -> Reduction:
    if id(value) not in scope.reductions:  # it is rolled back meanwhile
        scope.reductions[id(value)] = value, _describe(value, scope)
    if isinstance(found := scope.reductions[id(value)][1], Exception):
        raise found
    reduction, left_out = found
    scope.left_out += left_out
    return reduction


def _describe(value: Any, scope: SaveScope) -> tuple[Reduction, list[str]] | Exception:
    module = sys.modules["_sqlite3"]
    try:
        value.total_changes  # noqa: B018 - it raises if the connection is closed
    except module.ProgrammingError:
        return (closed_sqlite, (type(value),)), []
    try:
        # Cursors first, as what follows would disturb their queries.
        for cursor in [each() for each in _cursors_of(value)]:
            if cursor is not None and id(cursor) not in scope.reductions:
                scope.reductions[id(cursor)] = cursor, _cursor_state(cursor)
        left_out = _callbacks(value) + _unreadable(value, scope)
        arguments = _contents(value, scope)
    except Exception as error:
        return error
    members = {name: getattr(value, name) for name in _ATTRIBUTES} | getattr(value, "__dict__", {})
    return filled(sqlite_connection, arguments, set_attributes, members), left_out


def _cursors_of(connection: Any) -> list[Any]:
    weakref = sys.modules["_weakref"]
    cursor = sys.modules["_sqlite3"].Cursor
    found = [each for each in gc.get_referrers(connection) if isinstance(each, cursor)]
    return list(map(weakref.ref, found))


def _callbacks(connection: Any) -> list[str]:
    """Names the callbacks that were registered, as SQLite does not give them back."""
    fresh = sys.modules["_sqlite3"].connect(":memory:")
    found = []
    for kind, column in ("function", 0), ("collation", 1):
        listed = [{row[column] for row in _rows(each, f"PRAGMA {kind}_list")} for each in (connection, fresh)]
        found += [f"the SQLite {kind} {name}" for name in sorted(listed[0] - listed[1])]
    known = [type(connection), *(getattr(connection, name) for name in _ATTRIBUTES)]
    for each in gc.get_referents(connection):
        is_cache = isinstance(each, functools._lru_cache_wrapper)
        if callable(each) and not is_cache and not any(each is other for other in known):
            found.append("an SQLite connection's trace, progress or authorizer callback")
    connection.set_trace_callback(None)
    return found


def _unreadable(connection: Any, scope: SaveScope) -> list[str]:
    """Names what SQLite does not tell of, where the session's code mentions it."""
    texts = [text.lower() for _, text in scope.sources.texts()]
    signs = {"cache=shared": "the cache that SQLite connections share"}
    if connection.in_transaction:
        signs["savepoint "] = "the savepoints of an SQLite transaction"
    return [phrase for sign, phrase in signs.items() if any(sign in text for text in texts)]


def _contents(connection: Any, scope: SaveScope) -> tuple[Any, ...]:
    pragmas = {name: _rows(connection, f"PRAGMA {name}")[0][0] for name in _PRAGMAS.split()}
    ((ignores_case, last_row),) = _rows(connection, "SELECT 'a' LIKE 'A', last_insert_rowid()")
    pragmas = ({} if ignores_case else {"case_sensitive_like": 1}) | pragmas
    counts = connection.total_changes, last_row
    _rows(connection, "PRAGMA cache_spill = 0")  # this fork cannot write to the files
    _rows(connection, "PRAGMA query_only = 0")
    paths = {name: path for _, name, path in _rows(connection, "PRAGMA database_list")}
    paths = {name: path if os.path.isabs(path) else "" for name, path in paths.items()}
    if "temp" in paths and not _schema(connection, "temp"):
        del paths["temp"]
    changed = None
    if connection.in_transaction:
        changed = {name: _image(connection, name) for name in paths}
        for image in filter(None, changed.values()):
            if any(sql and sql.startswith("CREATE VIRTUAL") for *_, sql in _schema(_opened(image), "main")):
                raise TypeError("an open transaction on a database with virtual tables cannot be saved")
        if not all(paths.values()):
            _roll_back(connection, has_files=any(paths.values()))
    images = {name: _image(connection, name) for name, path in paths.items() if not path}
    written = {file.path for file in scope.open_files.values() if file.flags & os.O_ACCMODE != os.O_RDONLY}
    is_read_only = bool(paths["main"]) and paths["main"] not in written
    options = {"isolation_level": connection.isolation_level, "detect_types": _detected_types(connection)}
    autocommit = getattr(connection, "autocommit", -1)
    places = {name: portable_path(path, scope.config) for name, path in paths.items()}
    return type(connection), places, images, changed, pragmas, options, autocommit, is_read_only, counts


def _roll_back(connection: Any, has_files: bool) -> None:
    if has_files:  # SQLite would remove the session's journal
        raise TypeError("an open transaction over both files and temporary tables cannot be saved")
    _rows(connection, "ROLLBACK")


def _image(connection: Any, name: str) -> bytes:
    if not _rows(connection, f"PRAGMA {_quoted(name)}.page_count")[0][0]:
        return b""
    image: bytes = connection.serialize(name=name)
    return (
        image if image[18] == 1 else image[:18] + b"\1\1" + image[20:]
    )  # one in memory cannot be in WAL mode


def _opened(image: bytes) -> Any:
    connection = imported("sqlite3").connect(":memory:")
    if image:
        connection.deserialize(image)
    return connection


def _detected_types(connection: Any) -> int:
    """Returns the connection's `detect_types`. No attribute gives it, so each kind is tried."""
    module = sys.modules["_sqlite3"]
    module.converters["SANDCELL"] = lambda text: True
    try:
        _rows(connection, "ATTACH ':memory:' AS sandcell")
        _rows(connection, "CREATE TABLE sandcell.trial AS SELECT 0 AS a")
        _rows(connection, "ALTER TABLE sandcell.trial ADD b sandcell DEFAULT 0")
        ((by_name, by_type),) = _rows(connection, 'SELECT a AS "a [sandcell]", b FROM sandcell.trial')
    finally:
        del module.converters["SANDCELL"]
    return int(by_name * module.PARSE_COLNAMES + by_type * module.PARSE_DECLTYPES)


@constructor
def closed_sqlite(kind: Any) -> object:
    imported("sqlite3").Connection.__init__(made := kind.__new__(kind), ":memory:")
    made.close()
    return made


@constructor
def sqlite_connection(
    kind: Any,
    paths: dict[str, str],
    images: dict[str, bytes],
    changed: dict[str, bytes] | None,
    pragmas: dict[str, object],
    options: dict[str, Any],
    autocommit: object,
    is_read_only: bool,
    counts: tuple[int, int],
) -> object:
    made = kind.__new__(kind)
    address = paths["main"] or ":memory:"
    if is_read_only:
        address = f"file:{imported('urllib.parse').quote(os.fsencode(address))}?mode=ro"
    plain = options | {"isolation_level": None, "check_same_thread": False, "uri": is_read_only}
    imported("sqlite3").Connection.__init__(made, address, **plain)
    run = functools.partial(_rows, made)
    run(f"PRAGMA temp_store = {int(str(pragmas.pop('temp_store')))}")  # a later change drops temporary tables
    for name, path in paths.items():
        if name not in ("main", "temp"):
            run("ATTACH '{}' AS {}".format((path or ":memory:").replace("'", "''"), _quoted(name)))
    for name, image in images.items():
        if image and name == "main":
            _opened(image).backup(made)
        elif image:
            _replace_contents(made, name, _opened(image))
    _catch_up(made, *counts)
    *before, last = [f"PRAGMA {name} = {setting}" for name, setting in pragmas.items()]
    for statement in before:
        run(statement)
    made.isolation_level = options["isolation_level"]
    if changed is not None:
        run("BEGIN")
        run("PRAGMA defer_foreign_keys = 1")
        for name, image in changed.items():
            if image != _image(made, name):
                _replace_contents(made, name, _opened(image))
        run("PRAGMA defer_foreign_keys = 0")
    run(last)
    if autocommit != -1:
        made.autocommit = autocommit
    return made


def _catch_up(connection: Any, changes: int, last_row: int) -> None:
    """Brings `total_changes` and `last_insert_rowid()` to where they were, by rows that it throws away."""
    if count := min(max(changes - connection.total_changes, 0), _MAX_COUNTED):
        _rows(connection, "ATTACH ':memory:' AS sandcell")
        _rows(connection, "CREATE TABLE sandcell.counter (a)")
        numbers = f"WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT {count})"
        _rows(connection, f"{numbers} REPLACE INTO sandcell.counter (rowid) SELECT {last_row} FROM n")
        _rows(connection, "DETACH sandcell")


def _schema(connection: Any, name: str) -> list[tuple[Any, ...]]:
    return _rows(connection, f"SELECT type, name, sql FROM {_quoted(name)}.sqlite_master ORDER BY rowid")


def _replace_contents(connection: Any, name: str, source: Any) -> None:
    """Makes the database `name` hold what `source` holds, by statements that a rollback can undo."""
    cursor = sys.modules["_sqlite3"].Cursor(connection)
    prefix = f"{_quoted(name)}."
    for kind in "trigger", "view", "table":
        for its_kind, each, _ in _schema(connection, name)[::-1]:
            if its_kind == kind and not each.startswith("sqlite_"):
                cursor.execute(f"DROP {kind} {prefix}{_quoted(each)}")
    schema = [row for row in _schema(source, "main") if row[2]]
    tables = [row for row in schema if row[0] == "table"]
    creations = {each: _CREATE.sub(lambda found: found[0] + prefix, sql, 1) for _, each, sql in tables}
    for each, sql in creations.items():
        if not each.startswith("sqlite_"):
            cursor.execute(sql)
    for kind, _, sql in schema:  # before the rows, as a foreign key may need a unique index
        if kind == "index":
            cursor.execute(_CREATE.sub(lambda found: found[0] + prefix, sql, 1))
    for _, each, sql in sorted(tables, key=lambda row: row[1] == "sqlite_sequence"):
        if each == "sqlite_sequence":
            cursor.execute(f"DELETE FROM {prefix}sqlite_sequence")
        elif each.startswith("sqlite_"):
            continue
        columns = [_quoted(row[1]) for row in _rows(source, f"PRAGMA table_info({_quoted(each)})")]
        columns += [] if re.search(r"(?i)\bwithout\s+rowid\b", sql) else ["_rowid_"]
        names = ", ".join(columns)
        marks = ", ".join("?" * len(columns))
        rows = source.execute(f"SELECT {names} FROM {_quoted(each)}")
        cursor.executemany(f"INSERT INTO {prefix}{_quoted(each)} ({names}) VALUES ({marks})", rows)
    for kind, _, sql in schema:
        if kind in ("view", "trigger"):
            cursor.execute(_CREATE.sub(lambda found: found[0] + prefix, sql, 1))


@setter
def set_attributes(made: object, members: dict[str, Any]) -> None:
    for name, member in members.items():
        setattr(made, name, member)


# Cursors and rows


@reduces("_sqlite3", "Cursor")
def _cursor(value: Any, scope: SaveScope) -> Reduction:
    if type(value) not in (sys.modules["_sqlite3"].Cursor, _resumed_cursor_class()):
        raise TypeError(f"a {type(value).__name__} cannot be saved")
    _connection(value.connection, scope)
    results = scope.reductions[id(value)][1] if id(value) in scope.reductions else None
    members = {"row_factory": value.row_factory, "arraysize": value.arraysize}
    return filled(sqlite_cursor, (value.connection, results), set_attributes, members)


def _cursor_state(cursor: Any) -> dict[str, Any] | None:
    """Returns what its last statement gave, or None if it is closed."""
    factory = cursor.row_factory
    cursor.row_factory = None
    try:
        rows = cursor.fetchall()
    except sys.modules["_sqlite3"].ProgrammingError:
        return None
    finally:
        cursor.row_factory = factory
    return {name: getattr(cursor, name) for name in ("description", "rowcount", "lastrowid")} | {"rows": rows}


@constructor
def sqlite_cursor(connection: Any, results: dict[str, Any] | None) -> object:
    made = _resumed_cursor_class()(connection)
    if results is not None:
        made.earlier = results | {"rows": iter(results["rows"])}
    else:
        try:
            made.close()
        except sys.modules["_sqlite3"].ProgrammingError:  # its connection is closed, which comes to the same
            made.earlier = {}
    return made


@functools.cache
def _resumed_cursor_class() -> Any:
    base = imported("sqlite3").Cursor

    def earlier_or_own(name: str) -> property:
        return property(lambda self: self.earlier.get(name, getattr(base, name).__get__(self)))

    def forgetting(name: str) -> Any:
        def method(self: Any, *arguments: object) -> object:
            # A statement that inserts nothing leaves `lastrowid` as the connection has it, which is new.
            is_insert = name == "execute" and re.match(r"(?i)\s*(insert|replace)", str(arguments[0]))
            self.earlier = {} if is_insert else {k: v for k, v in self.earlier.items() if k == "lastrowid"}
            return getattr(base, name)(self, *arguments)

        return method

    class Cursor(base):  # type: ignore[misc,valid-type]
        """Gives the results of its last statement before the save, until it runs another."""

        __module__ = "sqlite3"
        __qualname__ = "Cursor"
        earlier: dict[str, Any] = {}  # noqa: RUF012 - it is replaced, and never changed
        description, rowcount, lastrowid = map(earlier_or_own, ("description", "rowcount", "lastrowid"))
        execute, executemany, executescript, close = map(
            forgetting, ("execute", "executemany", "executescript", "close")
        )

        def _rest(self) -> Iterator[Any]:
            for row in self.earlier["rows"]:
                if self.row_factory is imported("sqlite3").Row:
                    yield sqlite_row([column[0] for column in self.description], row)
                else:
                    yield self.row_factory(self, row) if self.row_factory else row

        def __next__(self) -> Any:
            return next(self._rest()) if "rows" in self.earlier else super().__next__()

        def fetchone(self) -> Any:
            return next(self, None)

        def fetchmany(self, size: int | None = None) -> list[Any]:
            if "rows" not in self.earlier:
                return list(super().fetchmany(self.arraysize if size is None else size))
            return [row for _, row in zip(range(size or self.arraysize), self._rest(), strict=False)]

        def fetchall(self) -> list[Any]:
            return list(self._rest()) if "rows" in self.earlier else list(super().fetchall())

    return Cursor


@reduces("_sqlite3", "Row")
def _row(value: Any, scope: SaveScope) -> Reduction:
    names = tuple(value.keys())
    return sqlite_row, (scope.seen.setdefault(names, names), tuple(value))


@constructor
def sqlite_row(names: Any, values: tuple[Any, ...]) -> object:
    return imported("sqlite3").Row(_cursor_with_columns(tuple(names)), values)


@functools.lru_cache(16)
def _cursor_with_columns(names: tuple[str, ...]) -> object:
    return _opened(b"").execute("SELECT " + ", ".join(f"0 AS {_quoted(name)}" for name in names))
