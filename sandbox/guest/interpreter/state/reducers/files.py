"""Saves open files, which are opened again at their position, and the objects that read and write them."""

import contextlib
import fcntl
import gc
import io
import itertools
import os
import stat
from collections.abc import Iterable
from typing import Any

from ....linux import descriptors
from ..common.constructors import constructor, current_load, imported
from ..common.folders import portable_path
from ..common.scope import OpenFile, Reduction, SaveScope, reduces

_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND
_OPENERS = ("os.open(", "mkstemp(", "os.pipe(", "os.dup(")
_CHUNK = 1 << 20
DIALECT_FIELDS = "delimiter doublequote escapechar lineterminator quotechar quoting skipinitialspace strict"


def reopen_read_only(fds: Iterable[int]) -> dict[int, OpenFile]:
    """Gives the fork files of its own that it can only read, as it shares their positions with the session.

    Returns what each descriptor of a regular file was.
    """
    nowhere = os.open(os.devnull, os.O_RDWR)
    for fd in 0, 1, 2:
        os.dup2(nowhere, fd)
    found = {}
    for fd in fds:
        try:
            status = os.fstat(fd)
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            if stat.S_ISCHR(status.st_mode) and status.st_rdev == os.fstat(nowhere).st_rdev:
                found[fd] = OpenFile(os.devnull, flags)
            elif stat.S_ISREG(status.st_mode):
                link = f"/dev/fd/{fd}"
                position = os.lseek(fd, 0, os.SEEK_CUR)
                path = os.readlink(link) if status.st_nlink else ""
                os.dup2(own := os.open(link, os.O_RDONLY), fd)
                os.close(own)
                os.lseek(fd, position, os.SEEK_SET)
                found[fd] = OpenFile(path, flags)
            else:
                descriptors.revoke(fd)
        except OSError:
            descriptors.revoke(fd)
    return found


def bare_descriptors(scope: SaveScope) -> list[str]:
    """Names the variables that hold only the number of an open file, as `os.open` and `mkstemp` give it."""
    bare = {fd for fd in scope.open_fds if ("descriptor", fd) not in scope.seen}
    names = [name for name, value in vars(scope.main).items() if type(value) is int and value in bare]
    is_likely = names and any(call in text for _, text in scope.sources.texts() for call in _OPENERS)
    return [f"the file descriptor in {name}" for name in names] if is_likely else []


@reduces("_io", "FileIO")
def _raw_file(value: io.FileIO, scope: SaveScope) -> Reduction:
    if type(value) is not io.FileIO:
        raise TypeError(f"a {type(value).__name__} cannot be saved")
    members = dict(vars(value))
    if value.closed:
        return closed_file, (value.mode, members)
    if (fd := value.fileno()) <= 2:
        return standard_file, (fd, value.mode, members)
    if not (file := scope.open_files.get(fd)):
        raise TypeError("an open pipe, socket or device cannot be saved")
    scope.seen["descriptor", fd] = value
    content = None
    if not file.path:
        size = os.fstat(fd).st_size
        content = b"".join(os.pread(fd, _CHUNK, offset) for offset in range(0, size, _CHUNK))
    path = portable_path(file.path, scope.config)
    return open_file, (path, content, file.flags & _KEPT_FLAGS, value.mode, value.tell(), members)


@constructor
def closed_file(mode: str, members: dict[str, Any]) -> io.FileIO:
    """Makes a file that is open on nothing until its layers have been put around it."""
    made = io.FileIO(os.open(os.devnull, os.O_RDWR), mode)
    vars(made).update(members)
    current_load().afterwards.append(made.close)
    return made


@constructor
def standard_file(fd: int, mode: str, members: dict[str, Any]) -> io.FileIO:
    vars(made := io.FileIO(fd, mode, closefd=False)).update(members)
    return made


@constructor
def open_file(
    path: str, content: bytes | None, flags: int, mode: str, position: int, members: dict[str, Any]
) -> io.FileIO:
    if content is None:
        fd = os.open(path, flags)
    else:
        with imported("tempfile").TemporaryFile() as nameless:
            nameless.write(content)
            nameless.flush()
            fd = os.open(f"/dev/fd/{nameless.fileno()}", flags)
    made = io.FileIO(fd, mode)
    made.seek(position)
    vars(made).update(members | ({"name": fd} if type(members.get("name")) is int else {}))
    return made


def _is_positioned(value: Any) -> bool:
    return not value.closed and value.seekable()


@reduces("_io", "BufferedReader", "BufferedWriter", "BufferedRandom")
def _buffered_file(value: Any, scope: SaveScope) -> Reduction:
    if type(value).__module__ != "_io":
        raise TypeError(f"a {type(value).__name__} cannot be saved")
    is_standard = type(value.raw) is io.FileIO and not value.closed and value.raw.fileno() <= 2
    position = value.tell() if not is_standard and _is_positioned(value) else None
    if type(value.raw) is not io.FileIO and not value.closed:
        raise TypeError(
            f"a file that is read or written through a {type(value.raw).__name__} cannot be saved"
        )
    return buffered_file, (type(value), value.raw, position), vars(value) or None


@constructor
def buffered_file(kind: Any, raw: io.FileIO, position: int | None) -> object:
    made = kind(raw)
    if position is not None:
        made.seek(position)
    return made


@reduces("_io", "TextIOWrapper")
def _text_file(value: Any, scope: SaveScope) -> Reduction:
    if type(value) is not io.TextIOWrapper:
        raise TypeError(f"a {type(value).__name__} cannot be saved")
    inner = value.buffer
    options = {
        name: getattr(value, name) for name in ("encoding", "errors", "line_buffering", "write_through")
    }
    if value.closed:
        is_plain = type(inner).__module__ == "_io" and type(getattr(inner, "raw", inner)) is io.FileIO
        return (text_file, (inner, options, None), vars(value)) if is_plain else (closed_text, (vars(value),))
    position = None
    if value.seekable() and not (
        type(raw := getattr(inner, "raw", inner)) is io.FileIO and raw.fileno() <= 2
    ):
        position = _position(value)
        if value.readable():
            value.seek(position)  # which drops the text that it has read ahead
    # No attribute gives `newline`. Of the texts that the object holds, it lies between these two.
    texts = [each for each in gc.get_referents(value) if type(each) is str]
    options["newline"] = texts[1] if len(texts) > 2 and texts[1] in ("", "\n", "\r", "\r\n") else None
    return text_file, (inner, options, position), vars(value) or None


def _position(file: io.TextIOWrapper) -> int:
    """Returns a file's position. One that a loop has read from will not tell, so it is found by counting."""
    with contextlib.suppress(OSError):
        return file.tell()

    def count_rest() -> int:
        return sum(map(len, iter(lambda: file.read(_CHUNK), "")))

    unread = count_rest()
    file.seek(0)
    read = count_rest() - unread
    file.seek(0)
    while read > 0:
        read -= len(file.read(min(read, _CHUNK))) or read
    return file.tell()


@constructor
def text_file(inner: Any, options: dict[str, Any], position: int | None) -> io.TextIOWrapper:
    made = io.TextIOWrapper(inner, **options)
    if position is not None:
        made.seek(position)
    return made


@constructor
def closed_text(members: dict[str, Any]) -> io.TextIOWrapper:
    vars(made := io.TextIOWrapper(io.BytesIO())).update(members)
    made.close()
    return made


@reduces("_io", "BytesIO", "StringIO")
def _memory_file(value: Any, scope: SaveScope) -> Reduction:
    return (closed_memory_file, (type(value),)) if value.closed else NotImplemented


@constructor
def closed_memory_file(kind: Any) -> object:
    (made := kind()).close()
    return made


def dialect_options(dialect: object) -> dict[str, Any]:
    return {name: getattr(dialect, name) for name in DIALECT_FIELDS.split()}


@reduces("_csv", "Writer")
def _csv_writer(value: Any, scope: SaveScope) -> Reduction:
    write = next(each for each in gc.get_referents(value) if callable(each) and not isinstance(each, type))
    return csv_writer, (write.__self__, dialect_options(value.dialect))


@constructor
def csv_writer(file: object, options: dict[str, Any]) -> object:
    return imported("csv").writer(file, **options)


@reduces("_csv", "Reader")
def _csv_reader(value: Any, scope: SaveScope) -> Reduction:
    lines = next(each for each in gc.get_referents(value) if hasattr(type(each), "__next__"))
    if type(lines) is _Lines:
        lines = lines.lines
    return csv_reader, (lines, dialect_options(value.dialect), value.line_num)


class _Lines:
    """Gives some empty lines first, as a reader's count of lines cannot be set."""

    def __init__(self, lines: Any, empty: int) -> None:
        self.lines = lines
        self._empty = itertools.repeat("\n", empty)

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> object:
        return next(self._empty, None) or next(self.lines)


@constructor
def csv_reader(lines: object, options: dict[str, Any], lines_read: int) -> object:
    made = imported("csv").reader(_Lines(lines, lines_read), **options)
    for _ in range(lines_read):
        next(made)
    return made
