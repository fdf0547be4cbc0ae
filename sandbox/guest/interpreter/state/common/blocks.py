"""Moves a saved session's streams to and from the host, a block at a time."""

import contextlib
import io
import os
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from .....wire.blocking import exchange, receive, send
from .....wire.frames import FrameReader
from .....wire.messages import (
    BLOCK_SIZE,
    LEAST_MAPPED,
    WANTS_SNAPSHOT,
    Done,
    GetBlock,
    MappedStream,
    PutBlock,
    SaveVariables,
)
from ...questions import ask_for_descriptor, new_question_socket
from . import memory
from .fingerprints import fingerprint

SMALL = 1 << 16  # less than this is not worth a block of its own
_LONGEST_SOUGHT = 4096  # a path


class BlockWriter:
    """A file that sends what is written to it, but for the blocks that the host has from the last save."""

    def __init__(self, line: int, request: SaveVariables) -> None:
        self._line = line
        self._key = bytes.fromhex(request.key)
        self._known = {each: number for number, each in enumerate(request.known)}
        self._next_number = len(request.known)
        self._numbers: list[int] = []
        self._pending = bytearray()
        self._is_mappable = False

    def send_buffer(self, buffer: memoryview) -> list[int]:
        """Sends a buffer as a stream of its own, and returns the numbers of its blocks."""
        self._is_mappable = len(buffer) >= LEAST_MAPPED
        self.write(buffer)
        return self.end_stream()

    def write(self, data: memoryview) -> None:
        while len(self._pending) + len(data) >= BLOCK_SIZE:
            room = BLOCK_SIZE - len(self._pending)
            self._send(b"".join([self._pending, data[:room]]) if self._pending else data[:room])
            data = data[room:]
        self._pending += data

    def cut(self, least: int) -> None:
        """Ends the block, if it has that many bytes."""
        if len(self._pending) >= least:
            self._send(bytes(self._pending))

    def end_stream(self) -> list[int]:
        """Returns the numbers of its blocks."""
        self.cut(1)
        numbers = self._numbers
        self._numbers = []
        return numbers

    def drop_stream(self) -> None:
        self._pending.clear()
        self._numbers.clear()

    def _send(self, block: Any) -> None:
        number = self._known.get(self._fingerprint(block)) if self._known else None
        if number is None:
            number = self._next_number
            self._next_number += 1
            # A copy, as another process may write to shared memory between the fingerprint and the sending.
            data = bytes(block) if self._key else block
            put = PutBlock(payload=data, number=number, fingerprint=self._fingerprint(data))
            put.is_mappable = self._is_mappable
            if not isinstance(exchange(self._line, put), Done):
                raise SystemExit("The call has ended.")
        self._numbers.append(number)
        self._pending.clear()

    def _fingerprint(self, block: Any) -> str:
        return fingerprint(memoryview(block), self._key) if self._key and len(block) >= SMALL else ""


class SavedStreams:
    """Reads the streams. They are fetched ahead, so it is quickest to ask for them in order."""

    def __init__(self, streams: Sequence[Sequence[int]], mapped: Sequence[MappedStream]) -> None:
        self._streams = streams
        self._mapped = {each.number: each for each in mapped}
        self._snapshot: int | None = None
        self._until_closed = contextlib.ExitStack()
        self._next = -1  # the stream that `_ahead` has come to
        self._ahead: Generator[bytes, None, None] = _fetched(())
        self._file: Generator[bytes, None, None] = _fetched(())
        self.refusal: Exception | None = None  # while there is one, asking for a buffer raises it
        self.sought: set[bytes] = set()  # each moves to `found` once a stream has held it
        self.found: set[bytes] = set()

    def __len__(self) -> int:
        return len(self._streams)

    def file(self, number: int) -> io.BufferedReader:
        self._file.close()
        self._file = self._searched(_fetched(self._streams[number]))
        return io.BufferedReader(_BlockReader(self._file), SMALL)

    def read(self, number: int) -> bytearray:
        if place := self._mapped.get(number):
            self.read_into(number, memoryview(whole := memory.unfilled(place.size)))
            return whole
        whole = bytearray()
        for block in self.blocks(number):
            whole += block
        return whole

    def read_into(self, number: int, target: memoryview) -> None:
        """Fills a buffer that has just been made."""
        if (place := self._mapped.get(number)) and place.size == len(target) and not self.refusal:
            for _ in self.blocks(number) if self.sought else ():
                pass
            if not memory.fill(target, self._open_snapshot(), place.offset):  # the next ones need no copy
                self._until_closed.enter_context(memory.large_allocations_mapped())
            return
        for block in self.blocks(number):
            target[: len(block)] = block
            target = target[len(block) :]
        if len(target):
            raise EOFError("a buffer is shorter than its array")

    def blocks(self, number: int) -> Iterator[bytes]:
        if self.refusal:
            raise self.refusal
        if place := self._mapped.get(number):
            yield from self._searched(_read(self._open_snapshot(), place))
            return
        if self._next < 0 or number < self._next or any(self._streams[self._next : number]):
            self._ahead.close()
            numbers = [block for stream in self._streams[number:] for block in stream]
            self._ahead = self._searched(_fetched(numbers))
        self._next = -1
        for _ in self._streams[number]:
            yield next(self._ahead)
        self._next = number + 1

    def close(self) -> None:
        self._ahead.close()
        self._file.close()
        self._until_closed.close()
        if self._snapshot is not None:
            os.close(self._snapshot)
            self._snapshot = None

    def _open_snapshot(self) -> int:
        if self._snapshot is None:
            self._snapshot = ask_for_descriptor(WANTS_SNAPSHOT)
        return self._snapshot

    def _searched(self, blocks: Generator[bytes, None, None]) -> Generator[bytes, None, None]:
        end = b""  # of the block before
        with contextlib.closing(blocks):
            for block in blocks:
                seam = end + block[:_LONGEST_SOUGHT]
                end = block[-_LONGEST_SOUGHT:]
                self.found.update(each for each in self.sought if each in block or each in seam)
                self.sought -= self.found
                yield block


def _read(snapshot: int, place: MappedStream) -> Generator[bytes, None, None]:
    for start in range(0, place.size, BLOCK_SIZE):
        yield os.pread(snapshot, min(BLOCK_SIZE, place.size - start), place.offset + start)


def _fetched(numbers: Sequence[int]) -> Generator[bytes, None, None]:
    """Yields the blocks. It asks over two sockets, so the host checks one block while another travels."""
    with (
        open(new_question_socket(), "rb", buffering=0) as even,
        open(new_question_socket(), "rb", buffering=0) as odd,
    ):
        lines = even.fileno(), odd.fileno()
        for line, number in zip(lines, numbers, strict=False):
            send(line, GetBlock(number=number))
        for at in range(len(numbers)):
            block = receive(lines[at % 2], FrameReader()).payload
            if at + 2 < len(numbers):
                send(lines[at % 2], GetBlock(number=numbers[at + 2]))
            yield block


class _BlockReader(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size
