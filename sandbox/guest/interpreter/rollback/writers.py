"""Python's file objects that are open for writing, and the buffers in them.

A standby forked while a buffer is full would write those bytes a second time, so each call ends with a flush.
"""

import contextlib
import sys
from _io import BufferedRandom, BufferedWriter, FileIO, TextIOWrapper, _IOBase
from _weakref import ReferenceType, ref
from collections.abc import Container, Iterable
from gc import get_objects
from itertools import compress
from sys import getrefcount
from typing import Any

# Each class, and the attribute that leads towards its descriptor.
_LAYERS: dict[type, str] = {TextIOWrapper: "buffer", BufferedWriter: "raw", BufferedRandom: "raw"}
# These remember what they have written, so they cannot go on after bytes that they never saw.
_FORMATS = [
    ("gzip", "GzipFile", "fileobj"),
    ("bz2", "BZ2File", "_fp"),
    ("lzma", "LZMAFile", "_fp"),
    ("compression.zstd", "ZstdFile", "_fp"),
    ("zipfile", "ZipFile", "fp"),
    ("tarfile", "TarFile", "fileobj"),
    ("tarfile", "_Stream", "fileobj"),
    ("wave", "Wave_write", "_file"),
    ("pandas", "ExcelWriter", "_handles.handle"),
    ("matplotlib.backends.backend_pdf", "PdfFile", "fh"),
]


def instances(classes: Iterable[type]) -> list[Any]:
    """Returns every instance of these classes. It costs a look at each object that the collector knows."""
    objects = get_objects()
    wanted = set(classes)
    kinds = {kind for kind in set(map(type, objects)) if not wanted.isdisjoint(kind.__mro__)}
    return list(compress(objects, map(kinds.__contains__, map(type, objects))))


class Writers:
    """Finds the file objects that write to each open descriptor, and flushes or closes them."""

    def __init__(self) -> None:
        self._known: list[tuple[ReferenceType[Any], int]] = []  # each with its descriptor, outermost first
        self._signs: object = None
        self.plain: set[int] = set()  # the descriptors that only Python's own buffers lead to
        self.formatted: set[int] = set()

    def update(self, inodes: dict[int, int]) -> None:
        """Takes the inode of each regular file that is open for writing, by descriptor, and finds its
        writers.
        """
        # Searching is slow. A new writer needs a new descriptor, or a reference to a writer that is known.
        if self._signs != (inodes, self._reference_counts()):
            self._search(inodes)
            self._signs = inodes, self._reference_counts()

    def flush(self, only: Container[int] | None = None) -> bool:
        """Flushes the writers.

        Returns False if one fails; its owner meets the same error at the next write.
        """
        is_whole = True
        for writer, fd in self._living():
            try:
                if isinstance(writer, _IOBase) and (only is None or fd in only) and not writer.closed:
                    writer.flush()
            except Exception:
                is_whole = False
        return is_whole

    def flush_logs(self) -> None:
        """Flushes logging's MemoryHandlers, each of which is one more buffer in front of a file."""
        if self._known and (handlers := sys.modules.get("logging.handlers")):
            with contextlib.suppress(Exception):
                for reference in sys.modules["logging"]._handlerList[::-1]:
                    if isinstance(handler := reference(), handlers.MemoryHandler):
                        handler.flush()

    def close(self) -> None:
        for writer, _ in self._living():
            with contextlib.suppress(Exception):
                writer.close()

    def _living(self) -> list[tuple[Any, int]]:
        return [(writer, fd) for reference, fd in self._known if (writer := reference()) is not None]

    def _reference_counts(self) -> list[int]:
        return [getrefcount(writer) for writer, _ in self._living()]

    def _search(self, descriptors: Container[int]) -> None:
        found = []
        self.plain = set()
        self.formatted = set()
        formats: dict[type, str] = {}
        for module, name, attribute in _FORMATS:
            if isinstance(kind := getattr(sys.modules.get(module), name, None), type):
                formats[kind] = attribute
        for writer in instances([FileIO, *_LAYERS, *formats]) if descriptors else ():
            with contextlib.suppress(Exception):  # closed, or over something that is no file
                fd, depth = _descriptor(writer, _LAYERS | formats)
                if fd in descriptors:
                    found.append((depth, ref(writer), fd))
                    (self.plain if formats.keys().isdisjoint(type(writer).__mro__) else self.formatted).add(
                        fd
                    )
        self.plain -= self.formatted
        self._known = [(writer, fd) for _, writer, fd in sorted(found, key=lambda each: -each[0])]


def _descriptor(writer: Any, layers: dict[type, str]) -> tuple[int, int]:
    """Returns a writer's descriptor, and how many layers lie above it.

    It avoids fileno(), which makes a spooled file leave memory.
    """
    for depth in range(16):
        if isinstance(writer, FileIO):
            return writer.fileno(), depth
        for step in next(layers[kind] for kind in type(writer).__mro__ if kind in layers).split("."):
            writer = getattr(writer, step)
    raise ValueError("it wraps itself")
