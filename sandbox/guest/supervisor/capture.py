"""Output, read at the descriptors and bounded while it is read."""

import codecs
import os
from collections.abc import Callable

from ...wire.messages import Clip
from .loop import Loop

_CHUNK = 1 << 16


class Capture:
    """A pipe of which the first and last `limit` characters are kept."""

    def __init__(self, loop: Loop, limit: int, on_head: Callable[[str], None]) -> None:
        self._loop, self._limit, self._on_head = loop, limit, on_head
        self._read_fd, self.write_fd = os.pipe()
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._head = self._tail = ""
        self._total = 0
        os.set_blocking(self._read_fd, False)
        loop.watch(self._read_fd, self._read)

    def take(self) -> Clip:
        """Everything since the last take."""
        for _ in range(17):  # a full pipe and no more, as a background writer may never stop
            if self._read(0) < _CHUNK:
                break
        if rest := self._decoder.decode(b"", final=True):
            self._add(rest)
        taken = Clip(head=self._head)
        if self._tail:
            taken.omitted, taken.tail = self._total - len(self._head) - len(self._tail), self._tail
        self._head, self._total, self._tail = "", 0, ""
        return taken

    def close(self) -> None:
        self._loop.close(self._read_fd)
        os.close(self.write_fd)

    def _read(self, events: int) -> int:
        try:
            data = os.read(self._read_fd, _CHUNK)
        except BlockingIOError:
            return 0
        self._add(self._decoder.decode(data))
        return len(data)

    def _add(self, text: str) -> None:
        self._total += len(text)
        room = self._limit - len(self._head)
        if room and text:
            self._head += text[:room]
            self._on_head(text[:room])
        self._tail = (self._tail + text[room:][-self._limit :])[-self._limit :]
