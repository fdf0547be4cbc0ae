"""Saves what a `with` block or a loop leaves behind in a variable. In use, these cannot be saved.

Without this, one that nobody will touch again would be reported as lost, and keep its sandbox from sleeping.
"""

import contextlib
import io
import operator
import os
import sys
from typing import Any

from ..common.constructors import PickledCall, constructor, filled, imported
from ..common.scope import Reduction, SaveScope, reduces
from .instances import blank, fill_attributes


@reduces("gzip", "GzipFile")
@reduces("bz2", "BZ2File")
@reduces("lzma", "LZMAFile")
@reduces("zipfile", "ZipExtFile")
def _compressed_file(value: Any, scope: SaveScope) -> Reduction:
    if not value.closed:
        raise TypeError(f"an open {type(value).__name__} cannot be saved")
    members = {name: each if _is_plain(each) else None for name, each in vars(value).items()}
    return closed_stream, (type(value), members)


def _is_plain(value: object) -> bool:
    return type(value) in (str, bytes, int, float, bool)


@constructor
def closed_stream(kind: Any, members: dict[str, Any]) -> object:
    vars(made := kind.__new__(kind)).update(members)
    return made


@reduces("threading", "Thread")
def _thread(value: Any, scope: SaveScope) -> Reduction:
    if value.ident is None or value in scope.before.threads:
        raise TypeError(f"a {type(value).__name__} belongs to its process, and cannot be saved")
    own = vars(sys.modules["threading"].Thread())
    members = {name: each for name, each in vars(value).items() if name not in own}
    return filled(ended_thread, (type(value), value.name, value.daemon), fill_attributes, members)


@constructor
def ended_thread(kind: Any, name: str, is_daemon: bool) -> object:
    """Makes a thread that has ended. Each Python keeps that state in its own way, so a new one is run."""
    made = imported("threading").Thread(name=name, daemon=is_daemon)
    made.start()
    made.join()
    made.__class__ = kind
    return made


@reduces("posix", "DirEntry")
def _folder_entry(value: os.DirEntry[Any], scope: SaveScope) -> Reduction:
    """Reduces an `os.DirEntry`.

    Only a search of its folder can make one. It remembers its file's status once it has been asked.
    """
    statuses = value.stat(follow_symlinks=False), os.lstat(value.path)
    if len({(each.st_mode, each.st_size, each.st_mtime_ns) for each in statuses}) > 1:
        raise TypeError("a DirEntry whose file has changed cannot be saved")
    folder = os.path.dirname(value.path)
    entries = scope.seen.setdefault(("entries", folder), PickledCall(folder_entries, folder))
    return operator.getitem, (entries, value.name)


@constructor
def folder_entries(folder: Any) -> object:
    return {entry.name: entry for entry in os.scandir(folder)}


@reduces("pandas.io.parsers.readers", "TextFileReader")
def _chunk_reader(value: Any, scope: SaveScope) -> Reduction:
    if not (value.handles and value.handles.handle.closed and _is_at_its_end(value)):
        value.handles = None  # looking has used up a chunk, so another attempt must not look again
        raise TypeError("a reader of chunks that has not come to its end cannot be saved")
    members = vars(value) | {"_engine": PickledCall(engine_at_its_end)}
    return filled(blank, (type(value), object), fill_attributes, members)


def _is_at_its_end(reader: Any) -> bool:
    with contextlib.suppress(ValueError):  # it was closed before that
        return next(reader, None) is None
    return False


@constructor
def engine_at_its_end() -> object:
    reader = imported("pandas").read_csv(io.StringIO("a\n1\n"), chunksize=1)
    list(reader)
    return reader._engine
