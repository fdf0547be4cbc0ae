"""Gives one snippet its standard input."""

import builtins
import contextlib
import functools
import io
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ..linux.descriptors import is_open


@contextlib.contextmanager
def given(data: bytes, folder: str, snippets_builtins: ModuleType) -> Iterator[None]:
    """Makes descriptor 0 a file that holds `data`, and afterwards drops what is unread. Raises OSError."""
    if not is_open(0):
        os.open(os.devnull, os.O_RDONLY)  # which takes the lowest number
    fd = _file_with(data, folder)
    earlier = os.dup(0)
    del data  # the snippet may need the memory
    status = os.fstat(fd)
    os.dup2(fd, 0)
    os.close(fd)
    if getattr(sys.stdin, "closed", False):
        sys.stdin = open(0, encoding="utf-8", errors="surrogateescape", newline="\n", closefd=False)  # noqa: SIM115
    stream = sys.stdin
    try:
        with _kept_open(builtins, snippets_builtins, io):
            yield
    finally:
        if _leads_to(0, status):
            os.lseek(0, 0, os.SEEK_END)
            with contextlib.suppress(Exception):  # the snippet has closed it, or put another thing there
                if stream.fileno() == 0:
                    stream.read()
        if _leads_to(0, status) or not is_open(0):  # or else a file of the snippet's has taken its number
            os.dup2(earlier, 0)
        os.close(earlier)


def _file_with(data: bytes, folder: str) -> int:
    path = f"{folder}/.input-{os.urandom(8).hex()}"
    with io.BufferedWriter(io.FileIO(path, "x")) as file:
        try:
            file.write(data)
            file.flush()
            return os.open(path, os.O_RDONLY)
        finally:
            os.unlink(path)


def _leads_to(fd: int, status: os.stat_result) -> bool:
    return is_open(fd) and os.path.samestat(os.fstat(fd), status)


@contextlib.contextmanager
def _kept_open(*modules: ModuleType) -> Iterator[None]:
    """Has `open(0)` leave the descriptor open.

    In a session, the object from an earlier snippet would otherwise close it as soon as a later one's took
    its variable, and the next file to be opened would become standard input.
    """
    originals = {module: vars(module)["open"] for module in modules}
    wrappers = {module: functools.partial(_open, original) for module, original in originals.items()}
    for module, wrapper in wrappers.items():
        vars(module)["open"] = wrapper
    try:
        yield
    finally:
        for module, wrapper in wrappers.items():
            if vars(module).get("open") is wrapper:
                vars(module)["open"] = originals[module]


def _open(original: Any, /, file: Any, *arguments: Any, **options: Any) -> Any:
    if type(file) is int and file == 0 and len(arguments) < 6:
        options["closefd"] = False
    return original(file, *arguments, **options)
