"""Reads output at the descriptors, and bounds it while it is read."""

import codecs
import os
import select
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...wire.messages import Clip, Redrawn
from .loop import Loop

if TYPE_CHECKING:
    from .redrawing import RedrawnLines

_CHUNK = 1 << 16
_CHUNKS_IN_A_PIPE = 17


class _HeadAndTail:
    """The first and last `limit` characters of what is added."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.head = self.tail = ""
        self.total = 0

    def add(self, text: str) -> None:
        self.total += len(text)
        room = self._limit - len(self.head)
        self.head += text[:room]
        self.tail = (self.tail + text[room:][-self._limit :])[-self._limit :]

    def clip(self) -> Clip:
        taken = Clip(head=self.head)
        if self.tail:
            taken.omitted = self.total - len(self.head) - len(self.tail)
            taken.tail = self.tail
        return taken


class Capture:
    """A pipe of which the first and last `limit` characters are kept.

    `on_head` gets the first as they come, and "" if more follow. It returns whether anyone listens.
    """

    def __init__(self, loop: Loop, limit: int, on_head: Callable[[str], bool]) -> None:
        self._loop = loop
        self._limit = limit
        self._on_head = on_head
        self._read_fd, self.write_fd = os.pipe()
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._exact = _HeadAndTail(limit)
        self._heard = 0  # of the head; what was printed between calls goes ahead of the next call's output
        self._is_cut_told = False
        # Folded as it comes, or a progress bar would push what is printed around it out of both ends.
        self._folding: tuple[RedrawnLines, _HeadAndTail] | None = None
        os.set_blocking(self._read_fd, False)
        self._waiting = select.poll()  # asking is cheaper than a read that raises
        self._waiting.register(self._read_fd, select.POLLIN)
        loop.watch(self._read_fd, self._read)

    def take(self, is_last: bool = True) -> Clip:
        """Returns what was printed since the last take. Unless `is_last`, half a character waits."""
        self.drain()
        if rest := self._decoder.decode(b"", final=is_last):
            self._add(rest)
        if not self._exact.total:
            return Clip(head="")
        taken = self._exact.clip()
        if self._folding and self._folding[0].redraws > 1:  # one alone is no bar, and would only hide text
            self._folding[0].finish()
            taken = Redrawn(**vars(taken), folded=self._folding[1].clip())
        self._exact = _HeadAndTail(self._limit)
        self._folding = None
        self._heard = 0
        self._is_cut_told = False
        return taken

    def drain(self) -> None:
        """Reads what waits in the pipe."""
        if self._waiting.poll(0):
            for _ in range(_CHUNKS_IN_A_PIPE):  # and no more, as a background writer may never stop
                if self._read(0) < _CHUNK:
                    break

    def mute(self) -> None:
        """Keeps what comes from now on out of the running call's live output."""
        self._on_head = lambda text: False

    def close(self) -> None:
        """Closes the pipe. What has been read can still be taken."""
        self._waiting.unregister(self._read_fd)
        self._loop.close(self._read_fd)
        os.close(self.write_fd)

    def _read(self, events: int) -> int:
        try:
            data = os.read(self._read_fd, _CHUNK)
        except BlockingIOError:
            return 0
        self._receive(data)
        return len(data)

    def _receive(self, data: bytes) -> None:
        self._add(self._decoder.decode(data))

    def _add(self, text: str) -> None:
        if not self._folding and "\r" in text and text.count("\r") > text.count("\r\n"):
            self._folding = self._start_folding()
        if self._folding:
            self._folding[0].write(text)
        self._exact.add(text)
        head = self._exact.head
        if self._heard < len(head) and self._on_head(head[self._heard :]):
            self._heard = len(head)
        if self._exact.tail and not self._is_cut_told:
            self._is_cut_told = self._on_head("")

    def _start_folding(self) -> tuple["RedrawnLines", _HeadAndTail]:
        from .redrawing import RedrawnLines

        exact = self._exact
        folded = _HeadAndTail(self._limit)
        lines = RedrawnLines(folded.add, self._limit)
        if omitted := exact.total - len(exact.head) - len(exact.tail):
            folded.add(exact.head)
            folded.total += omitted
        lines.write(exact.tail if omitted else exact.head + exact.tail)
        return lines, folded


class WholeCapture(Capture):
    """A pipe of which every byte is kept, up to `limit` of them. `take` drains it, and gives no text."""

    def __init__(self, loop: Loop, limit: int) -> None:
        super().__init__(loop, limit, lambda text: False)
        self._data = bytearray()
        self._keeps_bytes = True

    @property
    def size(self) -> int:
        return len(self._data)

    @property
    def has_overflowed(self) -> bool:
        return len(self._data) > self._limit

    def data(self, size: int) -> bytes:
        return bytes(memoryview(self._data)[:size])

    def go_on_as_text(self, limit: int) -> None:
        """Drops the bytes, and keeps what comes from now on as a `Capture` of that limit does."""
        self._data = bytearray()
        self._keeps_bytes = False
        self._limit = limit
        self._exact = _HeadAndTail(limit)

    def _receive(self, data: bytes) -> None:
        if not self._keeps_bytes:
            super()._receive(data)
        elif not self.has_overflowed:
            self._data += data
