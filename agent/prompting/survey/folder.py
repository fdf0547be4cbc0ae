"""Starts a survey: chooses the files to name, and the reader for each."""

import heapq
import os
import resource
import signal
from importlib import import_module
from typing import Any

from .failures import FILE_SECONDS, TOO_SLOW, describe_failure

_MAX_COUNTED = 100_000
_ALL_SECONDS = 4  # of processor time
_TABLES = tuple(
    table + packing for table in (".csv", ".tsv", ".tab", ".psv") for packing in ("", ".gz", ".bz2", ".xz")
)
_READERS = {
    _TABLES: ("delimited", "describe"),
    (".xlsx", ".xlsm", ".xlsb", ".xltx", ".xltm", ".xls", ".ods"): ("workbooks", "describe"),
    (".parquet", ".pq"): ("formats", "parquet"),
    (".json", ".jsonl", ".ndjson", ".geojson"): ("formats", "json_file"),
    (".zip",): ("formats", "archive"),
    (".pdf",): ("pdfs", "describe"),
    (".docx",): ("formats", "document"),
    ("",): ("formats", "text"),
}


class _ReaderTimeout(BaseException):
    """Stops a reader that is too slow. It is no Exception, which a lenient reader would catch."""


def survey(most: int, room: int, has_pandas: bool, known: dict[str, Any]) -> tuple[int, list[Any]]:
    """Counts the files, and gives the first `most` with path, size, stamp and, while `room` lasts, lines.

    `known` has the stamp and the lines of each file from the last survey.
    """
    hard_seconds = _ALL_SECONDS * 3  # for C code, which no signal handler stops
    resource.setrlimit(resource.RLIMIT_CPU, (hard_seconds, hard_seconds))
    signal.signal(signal.SIGPROF, _give_up)
    began = sum(os.times()[:4])  # with the time of child processes
    count, paths = _first_files(most)
    files = []
    for path in paths:
        try:
            status = os.stat(path)
        except OSError:
            continue
        stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {count == 1}"
        lines = None
        if room > 0 and path in known and known[path][0] == stamp:
            lines = known[path][1]
        elif room > 0 and sum(os.times()[:4]) - began < _ALL_SECONDS:
            lines = _describe(path, count == 1, has_pandas) if status.st_size else []
        room -= sum(map(len, lines or ()))
        files.append([path, status.st_size, stamp, lines])
    return count, files


def _first_files(most: int) -> tuple[int, list[str]]:
    """Counts the files, and lists the first: the top of the tree first, and folders such as .git last."""
    count = 0
    folders = [""]
    first = list[tuple[bool, int, str]]()
    for folder in folders:
        names = []
        try:
            with os.scandir(folder or ".") as entries:
                for entry in entries:
                    if entry.is_file(follow_symlinks=False):
                        names.append(entry.name)
                    elif entry.is_dir(follow_symlinks=False):
                        folders.append(f"{folder}{entry.name}/")
        except OSError:
            continue
        dotted = [name for name in names if name[0] == "."]
        chosen = heapq.nsmallest(most + len(dotted), names)
        first += [("/." in f"/{folder}{name}", folder.count("/"), folder + name) for name in chosen]
        if (count := count + len(names)) >= _MAX_COUNTED:
            break
    return count, [path for *_, path in heapq.nsmallest(most, first)]


def _describe(path: str, alone: bool, has_pandas: bool) -> list[str]:
    module, name = next(reader for endings, reader in _READERS.items() if path.lower().endswith(endings))
    try:
        try:
            signal.setitimer(signal.ITIMER_PROF, FILE_SECONDS)
            return list(getattr(import_module(f"{__package__}.{module}"), name)(path, alone, has_pandas))
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except _ReaderTimeout:
        return [TOO_SLOW]
    except Exception as error:  # a stranger's file can make a reader raise anything
        return [describe_failure(error)]


def _give_up(number: int, frame: object) -> None:
    raise _ReaderTimeout
